"""Parses JSON that a client wrote, with a limit on its depth."""

from typing import Any

import msgspec

from router.errors import ApiError

Json = dict[str, Any]

_MAX_DEPTH = 64


def parse_object(data: bytes, field: str | None = None) -> Json:
    """`field` names the field that holds this JSON as text. Without one, it is the body."""
    subject = f"`{field}`" if field else "The body"
    too_deep = ApiError(400, f"{subject} is nested more than {_MAX_DEPTH} levels deep.", field)
    try:
        fields = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=Json)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"{subject} is not a JSON object: {error}", field) from error
    if data.count(b"[") + data.count(b"{") > _MAX_DEPTH and not _is_shallow(fields):
        raise too_deep
    return fields


def _is_shallow(fields: Json) -> bool:
    """A template could otherwise run out of stack on what the parser had just room for."""
    level: list[Any] = [fields]
    for _ in range(_MAX_DEPTH):
        items = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for values in items for item in values if type(item) in (dict, list)]
        if not level:
            return True
    return False
