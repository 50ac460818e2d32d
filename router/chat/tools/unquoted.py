"""Values that are written without quotes. Only the schema tells the text 1 from the number."""

import ast
import json
import re
import warnings
from typing import Any

import msgspec

from router.chat.tools.parameters import Schema, listed_values, type_of

_DIGITS = "-0123456789"
_FIRST_CHARS = {
    "null": "nN",
    "boolean": "tTfF",
    "integer": _DIGITS,
    "number": _DIGITS,
    "array": "[",
    "object": "{",
}
_MAX_PYTHON_CHARS = 1 << 16  # Python's parser needs far more memory than the text has.
_PYTHON_START = re.compile(r"True|False|None|[\[{]")


def spell(value: Any, is_python: bool) -> str:
    """With `is_python`, it writes True, False and None, as Jinja's `string` filter does."""
    if isinstance(value, str) or (is_python and type_of(value) in ("boolean", "null")):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def is_quoted(branch: Schema) -> bool:
    """llguidance knows the formats of JSON strings only, so a grammar has these written as such."""
    return branch["type"] == "string" and "format" in branch and listed_values(branch) is None


class UnquotedValue:
    """Turns one value's text into JSON. A string comes out in pieces, and all else at its end."""

    def __init__(self, branches: list[Schema], is_python: bool) -> None:
        self._branches, self._is_python = branches, is_python
        self._types = {branch["type"] for branch in branches}
        self._types |= {"integer"} if "number" in self._types else set()
        self._doubtful = "".join(_FIRST_CHARS.get(name, "") for name in self._types)
        self._doubtful += '"' if any(map(is_quoted, branches)) else ""
        self._held: list[str] = []
        self._is_string: bool | None = None  # The first visible character decides this.

    def add(self, text: str) -> str:
        if self._is_string:
            return _string(text)[1:-1]
        self._held.append(text)
        if self._is_string is None and (start := text.lstrip()):
            self._is_string = start[0] not in self._doubtful
        return _string("".join(self._held))[:-1] if self._is_string else ""

    def finish(self) -> str:
        """What does not fit the schema stays a string, for the client to refuse."""
        if self._is_string:
            return '"'
        text = "".join(self._held)
        if any(text in (listed_values(branch) or ()) for branch in self._branches):
            return _string(text)
        may_be_text = "string" in self._types
        if (written := _as_json(text.strip(), self._is_python or not may_be_text)) is None:
            return _string(text)
        kind = type_of(json.loads(written))
        return written if kind in self._types or not may_be_text else _string(text)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(text: str, may_be_python: bool) -> str | None:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        if not (may_be_python and _PYTHON_START.match(text)) or len(text) > _MAX_PYTHON_CHARS:
            return None
    else:
        return text
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes.
            written = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
        written.encode()  # An escape may have made half of a surrogate pair.
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return written
