"""The one grammar for a whole answer: its reasoning, its tool calls and its format."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from router.api.parsing import parse_object
from router.api.requests import GenerationBody, StructuredOutputs
from router.chat.splitter import Expected
from router.errors import ApiError, unsupported
from router.structured.lark import Lark

_MAX_BYTES = 512 << 10  # A worker's messages have room for it.


class Grammar(msgspec.Struct, frozen=True):
    text: str
    field: str  # The one to blame.

    def unforced(self) -> "Grammar":
        """Where only one text can follow, llguidance allows only the tokenizer's tokens for it.

        If that text spells a special token, the grammar then refuses it. This allows any spelling.
        """
        return Grammar(f'%llguidance {{"no_forcing": true}}\n{self.text}', self.field)


def grammar_for(
    body: GenerationBody, expected: Expected, marker_ids: Mapping[str, int]
) -> Grammar | None:
    lark, use = Lark(marker_ids), expected.tool_use
    field, wanted = _wanted(body)
    if use and use.is_required:
        field, answer = "tools", use.format.grammar(lark, use.tools, use.several, after_text=False)
    elif wanted:
        _require_small(msgspec.json.encode(wanted), field)  # Megabytes take seconds to rewrite.
        answer = _expression(lark, wanted, field)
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


def _wanted(body: GenerationBody) -> tuple[str, StructuredOutputs | None]:
    """The format, whichever of the fields gives it."""
    given = {
        "structured_outputs": body.structured_outputs,
        "guided_json": StructuredOutputs(json=body.guided_json),
        "guided_regex": StructuredOutputs(regex=body.guided_regex),
        "guided_choice": StructuredOutputs(choice=body.guided_choice),
        "response_format": body.response_format and body.response_format.as_structured(),
    }
    asked = [(field, value) for field, value in given.items() if value and value.kinds()]
    if len(asked) > 1:
        message = f"`{asked[0][0]}` and `{asked[1][0]}` both set the format. Give one."
        raise ApiError(400, message, asked[1][0])
    return asked[0] if asked else ("", None)


def _expression(lark: Lark, wanted: StructuredOutputs, field: str) -> str:
    kinds = wanted.kinds()
    if refused := [
        kind for kind in kinds if kind not in ("json", "regex", "choice", "json_object")
    ]:
        raise unsupported(f"`{field}.{refused[0]}`", field)
    if len(kinds) > 1:
        raise ApiError(400, f"`{field}` has both `{kinds[0]}` and `{kinds[1]}`. Give one.", field)
    if wanted.choice is not None:
        return lark.one_of(wanted.choice)
    if wanted.regex is not None:
        if re.search(r"(?<!\\)(\\\\)*\\\Z", wanted.regex[-1024:]):  # llguidance would drop it.
            raise ApiError(400, f"The pattern in `{field}` ends in a lone backslash.", field)
        return lark.regex(wanted.regex)
    schema: Any = {"type": "object"} if wanted.json is None else wanted.json
    return lark.json(parse_object(schema.encode(), field) if isinstance(schema, str) else schema)
