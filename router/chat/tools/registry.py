"""The table of tool-call formats. To add one, subclass ToolFormat and give it a row."""

from collections.abc import Mapping
from types import MappingProxyType

import msgspec

from router.chat.tools.base import ToolFormat
from router.chat.tools.deepseek_calls import SEP, DeepSeekCalls
from router.chat.tools.json_calls import JsonCalls
from router.chat.tools.pair_calls import PairCalls
from router.chat.tools.pair_syntax import PairSyntax

_GLM47 = PairSyntax(
    opening="<tool_call>",
    key_opening="<arg_key>",
    key_closing="</arg_key>",
    before_value=("<arg_value>",),
    value_closing="</arg_value>",
    closing=("</tool_call>",),
)
_GLM45 = msgspec.structs.replace(
    _GLM47, after_name=("\n",), before_value=("\n", "<arg_value>"), line_end="\n"
)
_QWEN3_CODER = PairSyntax(
    opening="<tool_call>",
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

# The keys are the values of `tool_call_parser`, which are vLLM's names. A chat template's default
# is the first format that it writes.
TOOL_FORMATS: Mapping[str, ToolFormat] = MappingProxyType(
    {
        "hermes": JsonCalls("arguments", "\n", "<tool_call>", "</tool_call>"),
        "llama3_json": JsonCalls("parameters", "; ", "<|python_tag|>"),
        "deepseek_v3": DeepSeekCalls(("function", SEP), ("\n```json\n",), ("\n```",), "\n"),
        "deepseek_v31": DeepSeekCalls((), (SEP,)),
        "glm45": PairCalls(_GLM45),
        "glm47": PairCalls(_GLM47),
        "qwen3_coder": PairCalls(_QWEN3_CODER),
    }
)
# If a template writes none of the formats, the system message asks for this one.
PROMPTED_FORMAT = "hermes"
