"""The one grammar for a whole answer: its reasoning, its tool calls and its format."""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from engine.sampling.grammar import GrammarError
from router.chat.layout import HarmonyLayout, Layout
from router.chat.splitter import ExpectedParts, ToolUse
from router.chat.tools.base import Tool
from router.errors import ApiError
from router.structured.formats import OutputFormat
from router.structured.lark import Grammar, Lark, grammar_refused
from router.structured.schemas import as_arguments

_MAX_BYTES = 512 << 10  # A grammar of this size fits in a worker's message.
_MAX_TOOLS_BYTES = 2 << 20  # Most of a tool's schema is descriptions, which a grammar leaves out.
_ANY_OBJECT = {"type": "object"}


def grammars_for(
    wanted: OutputFormat | None, expected: ExpectedParts, marker_ids: Mapping[str, int]
) -> list[Grammar]:
    """Returns the grammar, if the answer needs one, and then the one to use if that fails.

    In the second, a tool that is not strict takes any arguments, so its schema fails no request.
    """
    use, grammars = expected.tool_use, []
    has_lenient_tools = use and not all(tool.is_strict for tool in use.tools)
    try:
        if not (grammar := grammar_for(wanted, expected, marker_ids)):
            return []
        grammars.append(grammar)
    except ApiError:
        if not has_lenient_tools:
            raise
    if use and has_lenient_tools:
        tools = tuple(
            tool if tool.is_strict else Tool(tool.name, _ANY_OBJECT) for tool in use.tools
        )
        relaxed = replace(expected, tool_use=replace(use, tools=tools))
        grammars += filter(None, [grammar_for(wanted, relaxed, marker_ids)])
    return grammars


def grammar_for(
    wanted: OutputFormat | None, expected: ExpectedParts, marker_ids: Mapping[str, int]
) -> Grammar | None:
    lark, use, thinking = Lark(marker_ids), expected.tool_use, expected.thinking
    layout = HarmonyLayout(lark, expected.channels) if expected.channels else Layout(lark)
    if use and use.is_required:
        field, answer = "tools", layout.calls(_calls(lark, use, after_text=False))
    elif wanted:
        field, answer = wanted.field, layout.content(_format(lark, wanted))
        if use:
            answer += f" | {layout.calls(_calls(lark, use, after_text=False))}"
    elif use and (use.is_restricted or any(tool.is_strict for tool in use.tools)):
        field, answer = "tools", layout.text_and_calls(_calls(lark, use, after_text=True))
    elif thinking and thinking.budget_tokens is not None:
        field, answer = "thinking_token_budget", layout.any_answer(thinking, may_call=bool(use))
    else:
        return None
    if thinking:
        answer = f"{layout.reasoning(thinking)} ({answer})"
    if len((text := lark.finish(answer)).encode()) > _MAX_BYTES:
        raise grammar_refused(field, f"its grammar is larger than {_MAX_BYTES >> 10} KiB")
    return Grammar(text, field)


def _format(lark: Lark, wanted: OutputFormat) -> str:
    _require_small(wanted, _MAX_BYTES, wanted.field)
    try:
        return wanted.expression(lark)
    except GrammarError as error:
        raise grammar_refused(wanted.field, str(error)) from None


def _calls(lark: Lark, use: ToolUse, after_text: bool) -> str:
    _require_small([(tool.name, tool.parameters) for tool in use.tools], _MAX_TOOLS_BYTES, "tools")
    tools = [replace(t, parameters=as_arguments(t.parameters, not t.is_strict)) for t in use.tools]
    try:
        return use.format.grammar(lark, tools, use.several, after_text)
    except GrammarError as error:
        raise grammar_refused("tools", str(error)) from None


def _require_small(value: object, max_bytes: int, field: str) -> None:
    """Megabytes would take seconds to rewrite."""
    if len(msgspec.json.encode(value)) > max_bytes:
        raise ApiError(400, f"`{field}` is larger than {max_bytes >> 10} KiB.", field)
