"""From a request's bytes to its typed body, refusing by name the fields that we cannot honour."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, TypeVar

import msgspec

from router.errors import ApiError, unsupported

BodyT = TypeVar("BodyT", bound=msgspec.Struct)
# Fields that it would give a wrong answer to ignore, with the values that ask for nothing.
Refused = Mapping[str, tuple[Any, ...]]

_MAX_DEPTH = 64

# A body that has one of these as a field of its own honours it.
REFUSED: Refused = MappingProxyType(
    {
        "n": (1,),
        "best_of": (1,),
        "use_beam_search": (False,),
        "echo": (False,),
        "suffix": ("",),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "truncate_prompt_tokens": (),
        "response_format": ({"type": "text"},),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "chat_template": (),
        "kv_transfer_params": ({},),
    }
)


def parse_object(data: bytes, field: str | None = None) -> dict[str, Any]:
    """`field` names the one that holds this JSON as text. None: it is the body."""
    subject = f"`{field}`" if field else "The body"
    too_deep = ApiError(400, f"{subject} is nested more than {_MAX_DEPTH} levels deep.", field)
    try:
        fields = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"{subject} is not a JSON object: {error}", field) from error
    if data.count(b"[") + data.count(b"{") > _MAX_DEPTH and not _is_shallow(fields):
        raise too_deep
    return fields


def convert(fields: dict[str, Any], kind: type[BodyT], refused: Refused = REFUSED) -> BodyT:
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(fields.keys() & refused.keys() - set(kind.__struct_fields__)):
        # By type too: `logprobs: 0` asks for something, and `logprobs: false` does not.
        value = fields[name]
        if not any(type(value) is type(idle) and value == idle for idle in refused[name]):
            raise unsupported(f"`{name}`", name)
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        text = str(error)
        named = re.findall(r"(?:at|in) `\$\.(\w+)", text) or re.findall(r"field `(\w+)`", text)
        text = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
        raise ApiError(400, text.replace("`$.", "`"), named[-1] if named else None) from error


def _is_shallow(fields: dict[str, Any]) -> bool:
    """A template could otherwise run out of stack on what the parser had just room for."""
    level: list[Any] = [fields]
    for _ in range(_MAX_DEPTH):
        items = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for values in items for item in values if type(item) in (dict, list)]
        if not level:
            return True
    return False
