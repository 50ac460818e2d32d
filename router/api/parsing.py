"""From a request's bytes to its typed body, refusing by name the fields that we cannot honour."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from router.client_json import Json, parse_object
from router.errors import ApiError, unsupported

BodyT = TypeVar("BodyT", bound=msgspec.Struct)
# Ignoring one of these fields would give a wrong answer. Each has the values that ask for nothing.
Refused = Mapping[str, tuple[Any, ...]]


def parse_body(data: bytes, body_type: type[BodyT], refused: Refused) -> BodyT:
    return convert(parse_object(data), body_type, refused)


def convert(fields: Json, body_type: type[BodyT], refused: Refused) -> BodyT:
    """A null counts as absent. A body that has a refused name as its own field honours it."""
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in sorted(fields.keys() & refused.keys() - set(body_type.__struct_fields__)):
        # `logprobs: 0` asks for something, and `logprobs: false` does not.
        given = (value := fields[name], isinstance(value, bool))
        if given not in [(idle, isinstance(idle, bool)) for idle in refused[name]]:
            raise unsupported(f"`{name}`", name)
    try:
        # As in vLLM, `40.0` and `"40"` are also the number 40.
        return msgspec.convert(fields, body_type, strict=False)
    except msgspec.ValidationError as error:
        text = str(error)
        named = re.findall(r"(?:at|in) `\$\.(\w+)", text) or re.findall(r"field `(\w+)`", text)
        text = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
        raise ApiError(400, text.replace("`$.", "`"), named[-1] if named else None) from error
