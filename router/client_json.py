"""Parses JSON that a client wrote, after checking that parsing it will be cheap.

The parser holds the GIL until it is done, and a value costs up to a hundred times its bytes. So the
values are counted first, in pieces, between which other threads can run.
"""

import itertools
import re
from typing import Any, NamedTuple

import msgspec

from router.errors import ApiError, over_limit

Json = dict[str, Any]

MAX_DEPTH = 64
MAX_VALUES = 5 << 18  # A prompt of a million token ids fits.
MAX_NODES = 1 << 18
MAX_DIGITS = 400  # Reading an integer takes quadratic time. The largest float has 309 digits.

_PIECE_BYTES = 64 << 10
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, they are 1 and -1.
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")
# The group has the second half of a surrogate pair.
_SURROGATES = re.compile(rb"\\u[dD](?:[89abAB]\w\w(\\u[dD][c-fC-F]\w\w)|[89a-fA-F][0-9a-fA-F]{2})")


class JsonSize(NamedTuple):
    values: int  # An empty array or object counts twice.
    nodes: int  # These are the arrays, objects and keys, which cost the most.
    depth: int
    has_long_number: bool


def measure(data: bytes) -> JsonSize:
    """Takes any bytes. The counts hold for as much of them as is valid JSON."""
    values, nodes, depth, deepest, has_long_number = 1, 0, 0, 0, False
    escape, in_string, digits = b"", False, b""
    for start in range(0, len(data), _PIECE_BYTES):
        piece = escape + data[start : start + _PIECE_BYTES]
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.split(b'"')
        outside = b"".join(parts[1::2] if in_string else parts[::2])
        in_string ^= len(parts) % 2 == 0

        containers = outside.count(b"[") + outside.count(b"{")
        values += containers + outside.count(b",")
        nodes += containers + outside.count(b":")
        steps = memoryview(outside.translate(_DEPTH_STEPS, _NOT_BRACKETS)).cast("b")
        depths = list(itertools.accumulate(steps, initial=depth))
        depth, deepest = depths[-1], max(deepest, max(depths))
        digits = digits[-MAX_DIGITS:] + outside.translate(_DIGITS_AS_ZEROS)
        has_long_number |= b"0" * (MAX_DIGITS + 1) in digits
        if values > MAX_VALUES or nodes > MAX_NODES or depth < 0:
            break
    return JsonSize(values, nodes, deepest, has_long_number)


def held_bytes(value: Any) -> int:
    """Estimates the memory that a value takes, if it was built from a client's JSON."""
    size = measure(data := msgspec.json.encode(value))
    # One emoji makes Python keep a whole text at four bytes a character.
    return len(data) * (1 if data.isascii() else 4) + 40 * size.values + 100 * size.nodes


def parse_object(data: bytes, field: str | None = None) -> Json:
    """`field` names the field that holds this JSON as text. Without one, it is the body."""
    subject, size = f"`{field}`" if field else "The body", measure(data)
    for is_over, problem, code in (
        (size.depth > MAX_DEPTH, f"is nested more than {MAX_DEPTH} levels deep", "depth"),
        (size.nodes > MAX_NODES, f"has more than {MAX_NODES:,} arrays, objects and keys", "nodes"),
        (size.values > MAX_VALUES, f"has more than {MAX_VALUES:,} values", "values"),
        (size.has_long_number, f"has a number of more than {MAX_DIGITS} digits", "digits"),
    ):
        if is_over:
            raise over_limit(400, f"{subject} {problem}.", f"json_{code}", field)
    try:
        decoder = msgspec.json.Decoder(Json, float_hook=_finite_float)
        data = data.removeprefix(b"\xef\xbb\xbf")
        try:
            return decoder.decode(data)
        except msgspec.DecodeError:
            return decoder.decode(_without_half_characters(data))
    except (msgspec.DecodeError, ValueError) as error:
        raise ApiError(400, f"{subject} is not a JSON object: {error}", field) from error


def _without_half_characters(data: bytes) -> bytearray:
    """JavaScript cuts an emoji in half when it shortens a text. Such a half becomes U+FFFD."""
    mended = bytearray(data)
    for found in _SURROGATES.finditer(data.replace(b"\\\\", b"  ")):
        if not found[1]:
            mended[found.start() : found.end()] = rb"\ufffd"
    return mended


def _finite_float(text: str) -> float:
    """msgspec's own conversion takes 10 µs for some numbers, and lets no other thread run."""
    if abs(value := float(text)) == float("inf"):
        raise ValueError("Number out of range")
    return value
