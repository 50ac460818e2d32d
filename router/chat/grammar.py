"""The one grammar for a whole answer: its reasoning, its tool calls and its format."""

from collections.abc import Mapping

import msgspec

from router.chat.splitter import ExpectedParts
from router.errors import ApiError
from router.structured.formats import OutputFormat
from router.structured.lark import Grammar, Lark

_MAX_BYTES = 512 << 10  # A grammar of this size fits in a worker's message.


def grammar_for(
    wanted: OutputFormat | None, expected: ExpectedParts, marker_ids: Mapping[str, int]
) -> Grammar | None:
    lark, use = Lark(marker_ids), expected.tool_use
    if use and use.is_required:
        field, answer = "tools", use.format.grammar(lark, use.tools, use.several, after_text=False)
    elif wanted:
        field = wanted.field
        _require_small(msgspec.json.encode(wanted), field)  # Megabytes take seconds to rewrite.
        answer = wanted.expression(lark)
        if use:
            answer += f" | {use.format.grammar(lark, use.tools, use.several, after_text=False)}"
    elif use and any(tool.is_strict for tool in use.tools):
        field, answer = "tools", use.format.grammar(lark, use.tools, use.several, after_text=True)
    else:
        return None
    if thinking := expected.thinking:
        reasoning = rf"{lark.through(thinking.format.closing)} /\n\n?/?"
        if not thinking.is_open:
            reasoning = rf'("\n"? {lark.marker(thinking.format.opening)} {reasoning})?'
        answer = f"{reasoning} ({answer})"
    _require_small((text := lark.finish(answer)).encode(), field)
    return Grammar(text, field)


def _require_small(data: bytes, field: str) -> None:
    if len(data) > _MAX_BYTES:
        raise ApiError(400, f"`{field}` is larger than {_MAX_BYTES >> 10} KiB.", field)
