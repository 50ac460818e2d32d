"""The table of tool-call formats. A format is a row, which gives one of the classes its markers."""

import re
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

import msgspec

from router.chat.tools.base import ToolFormat
from router.chat.tools.formats.framed_calls import Frame
from router.chat.tools.formats.harmony_calls import HarmonyCalls
from router.chat.tools.formats.json_calls import JsonCalls
from router.chat.tools.formats.json_list_calls import JsonListCalls
from router.chat.tools.formats.literals.calls import LiteralCalls
from router.chat.tools.formats.literals.notation import Notation
from router.chat.tools.formats.named_calls import NamedCalls
from router.chat.tools.formats.pairs.calls import PairCalls
from router.chat.tools.formats.pairs.syntax import PairSyntax

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
DSML = f"{_BAR}DSML{_BAR}"


def deepseek_marker(words: str) -> str:
    words = words.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")
    return f"<{_BAR}{words}{_BAR}>"


_HERMES = JsonCalls("arguments", "\n", "<tool_call>", "</tool_call>")
_DEEPSEEK_V31 = NamedCalls(
    frame=Frame(
        opening=(deepseek_marker("tool calls begin"),),
        call_opening=deepseek_marker("tool call begin"),
        closing=(deepseek_marker("tool calls end"),),
    ),
    before_arguments=(deepseek_marker("tool sep"),),
    call_closing=deepseek_marker("tool call end"),
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    frame=msgspec.structs.replace(_DEEPSEEK_V31.frame, separator="\n"),
    before_name=("function", deepseek_marker("tool sep")),
    before_arguments=("\n```json\n",),
    after_arguments=("\n```",),
)
_KIMI_K2 = NamedCalls(
    frame=Frame(
        opening=("<|tool_calls_section_begin|>",),
        call_opening="<|tool_call_begin|>",
        closing=("<|tool_calls_section_end|>",),
    ),
    namespace="functions.",
    call_ids="functions.{name}:{number}",
    before_arguments=("<|tool_call_argument_begin|>",),
    call_closing="<|tool_call_end|>",
)
_MISTRAL_IDS = "call{number:05}"  # Mistral's templates insist on nine letters or digits.
_MISTRAL_V13 = NamedCalls(
    frame=Frame(call_opening="[TOOL_CALLS]"),
    id_marker="[CALL_ID]",
    call_ids=_MISTRAL_IDS,
    before_arguments=("[ARGS]",),
)
_GLM47 = PairSyntax(
    frame=Frame(call_opening="<tool_call>"),
    key_opening="<arg_key>",
    key_closing="</arg_key>",
    before_value=("<arg_value>",),
    value_closing="</arg_value>",
    closing=("</tool_call>",),
)
_GLM45 = msgspec.structs.replace(
    _GLM47,
    frame=Frame(call_opening="<tool_call>", separator="\n"),
    after_name=("\n",),
    before_value=("\n", "<arg_value>"),
    line_end="\n",
)
_QWEN3_CODER = PairSyntax(
    frame=_GLM45.frame,
    before_name=("\n", "<function="),
    after_name=(">", "\n"),
    key_opening="<parameter=",
    key_closing=">",
    padding="\n",
    value_closing="</parameter>",
    closing=("</function>", "\n", "</tool_call>"),
    line_end="\n",
    is_python=True,
)


def _invocations(section: str, prefix: str, lead: str, string_attribute: str = "") -> PairSyntax:
    """Returns a syntax of XML elements, whose tags begin with `prefix`."""
    return PairSyntax(
        frame=Frame(
            lead=lead,
            opening=(f"<{prefix}{section}>", "\n"),
            call_opening=f"<{prefix}invoke name=",
            separator="\n",
            closing=("\n", f"</{prefix}{section}>"),
        ),
        after_name=(">", "\n"),
        quote='"',
        key_opening=f"<{prefix}parameter name=",
        string_attribute=string_attribute,
        key_closing=">",
        value_closing=f"</{prefix}parameter>",
        line_end="\n",
        closing=(f"</{prefix}invoke>",),
        tokens=(prefix,),
    )


_GEMMA4 = LiteralCalls(
    frame=Frame(call_opening="<|tool_call>"),
    before_name="call:",
    notation=Notation(opening="{", assignment=":", comma=",", raw_quote='<|"|>', sorts_keys=True),
    call_closing="<tool_call|>",
    stop_markers=("<|tool_response>",),
)
_LFM2 = LiteralCalls(
    frame=Frame(
        opening=("<|tool_call_start|>", "["), separator=", ", closing=("]", "<|tool_call_end|>")
    ),
    notation=Notation(opening="(", assignment="=", comma=", "),
    sign=re.compile(r"List of tools: (<\|tool_list_start\|>)?\["),
)
_PHI4_MINI = JsonListCalls(
    (("<|tool_call|>", "<|/tool_call|>"), ("functools[", "")),
    sign=re.compile(r"<\|/tool\|>|functools\["),
)
_GRANITE = JsonListCalls(
    (("<|tool_call|>", ""), ("<tool_call>", "")),
    sign=re.compile(r"<\|tool_call\|>.*<\|end_of_role\|>", re.S),
)

HARMONY_FORMAT = "openai"
# The keys are the values of `tool_call_parser`, which are vLLM's names where it has one. A chat
# template's default is the first format that it writes.
TOOL_FORMATS: Mapping[str, ToolFormat] = MappingProxyType(
    {
        "hermes": _HERMES,
        "llama3_json": JsonCalls("parameters", "; ", "<|python_tag|>"),
        "deepseek_v3": _DEEPSEEK_V3,
        "deepseek_v31": _DEEPSEEK_V31,
        "deepseek_v32": PairCalls(_invocations("function_calls", DSML, "\n\n", " string=")),
        "glm45": PairCalls(_GLM45),
        "glm47": PairCalls(_GLM47),
        "qwen3_coder": PairCalls(_QWEN3_CODER),
        "kimi_k2": _KIMI_K2,
        "minimax_m2": PairCalls(_invocations("minimax:tool_call", "", "\n")),
        HARMONY_FORMAT: HarmonyCalls(),
        "gemma4": _GEMMA4,
        "lfm2": _LFM2,
        "mistral": JsonListCalls((("[TOOL_CALLS]", ""),), _MISTRAL_IDS),
        "mistral_v11": replace(_MISTRAL_V13, writes_id=True),
        "mistral_v13": _MISTRAL_V13,
        "nemotron_json": JsonListCalls((("<TOOLCALL>", "</TOOLCALL>"),)),
        "phi4_mini_json": _PHI4_MINI,
        "granite": _GRANITE,
        "granite4": _HERMES,
    }
)
# vLLM has one name for all of these, so the name yields to a template that writes a later version.
LATER_VERSIONS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {"mistral": ("mistral_v11", "mistral_v13")}
)
# If a template writes none of the formats, the system message asks for this one.
PROMPTED_FORMAT = "hermes"
