"""Values that are written without quotes. Only the schema tells the text 1 from the number."""

import ast
import json
import re
import warnings
from typing import Any

from router.chat.tools.json_scanner import is_json
from router.chat.tools.parameters import TYPES, Schema, listed_values

_DIGITS = "-0123456789"
_FIRST_CHARS = {
    "null": "nN",
    "boolean": "tTfF",
    "integer": _DIGITS,
    "number": _DIGITS,
    "array": "[",
    "object": "{",
}
_INTEGER = re.compile(r"-?[0-9]+")
# Python's parser holds the event loop for microseconds for each character outside a string.
_MAX_PYTHON_CHARS = 1 << 16
_MAX_PYTHON_SYNTAX_CHARS = 1 << 12
_PYTHON_STRING = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?""", re.S)
_PYTHON_START = re.compile(r"True|False|None|[\[{]")


def spell(value: Any, is_python: bool) -> str:
    """With `is_python`, it writes True, False and None, as Jinja's `string` filter does."""
    if isinstance(value, str) or (is_python and isinstance(value, bool | None)):
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def is_quoted(branch: Schema) -> bool:
    """llguidance knows the formats of JSON strings only, so a grammar has these written as such."""
    return branch["type"] == "string" and "format" in branch and listed_values(branch) is None


class ValueType:
    """What a parameter's schema says of how to read its values."""

    def __init__(self, branches: list[Schema]) -> None:
        self.names = {branch["type"] for branch in branches}
        self.names |= {"integer"} if "number" in self.names else set()
        # A value that begins with one of these characters may not be a bare string.
        self.doubtful = "".join(_FIRST_CHARS.get(name, "") for name in self.names)
        self.doubtful += '"' if any(map(is_quoted, branches)) else ""
        strings = (listed_values(branch) for branch in branches if branch["type"] == "string")
        self.listed_strings: set[str] = set().union(*filter(None, strings))

    def declared(self, is_string: bool) -> "ValueType":
        """Returns the type of a value that the model has marked as a string, or as JSON.

        A mark that the schema contradicts is passed over, since the client goes by the schema.
        """
        if is_string and "string" in self.names:
            return ValueType([{"type": "string"}])
        if not is_string and self.doubtful:
            return ValueType([{"type": name, "format": "json"} for name in TYPES])
        return self


class UnquotedValue:
    """Turns one value's text into JSON. A string comes out in pieces, and all else at its end."""

    def __init__(self, value_type: ValueType, is_python: bool) -> None:
        self._type, self._is_python = value_type, is_python
        self._held: list[str] = []
        self._is_string: bool | None = None  # The first visible character decides this.

    def add(self, text: str) -> str:
        if self._is_string:
            return _string(text)[1:-1]
        self._held.append(text)
        if self._is_string is None and (start := text.lstrip()):
            self._is_string = start[0] not in self._type.doubtful
        return _string("".join(self._held))[:-1] if self._is_string else ""

    def finish(self) -> str:
        """What does not fit the schema stays a string, for the client to refuse."""
        if self._is_string:
            return '"'
        text = "".join(self._held)
        if text in self._type.listed_strings:
            return _string(text)
        may_be_text = "string" in self._type.names
        if (written := _as_json(text.strip(), self._is_python or not may_be_text)) is None:
            return _string(text)
        fits = _json_type(written) in self._type.names
        return written if fits or not may_be_text else _string(text)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_type(text: str) -> str:
    if text[0] in _DIGITS:
        return "integer" if _INTEGER.fullmatch(text) else "number"
    return next((name for name, chars in _FIRST_CHARS.items() if text[0] in chars), "string")


def _is_quick_to_parse(python: str) -> bool:
    if len(python) <= _MAX_PYTHON_SYNTAX_CHARS:
        return True
    if len(python) > _MAX_PYTHON_CHARS:
        return False
    syntax = _PYTHON_STRING.sub("'", python, count=_MAX_PYTHON_SYNTAX_CHARS)
    # A comment, an f-string or triple quotes could make syntax pass for a string.
    return len(syntax) <= _MAX_PYTHON_SYNTAX_CHARS and not re.search(r"#|[\w']'", syntax)


def _as_json(text: str, may_be_python: bool) -> str | None:
    if is_json(text):
        return text
    if not (may_be_python and _PYTHON_START.match(text) and _is_quick_to_parse(text)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes.
            written = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
        written.encode()  # An escape may have made half of a surrogate pair.
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        return None
    return written
