"""JSON that is encoded as it grows, so that a large reply is never built or copied in one go."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec

PIECE_BYTES = 64 << 10
_PLACEHOLDER = b"\0"  # Encoded JSON never has this byte.


class _Growing:
    def __init__(self, opening: bytes, closing: bytes) -> None:
        self._pieces, self._tail, self._closing = [opening], bytearray(), closing
        self.size_bytes = 0

    def copy(self) -> Self:
        """The copy shares all that has been added so far."""
        self._end_piece()
        other = type(self).__new__(type(self))
        vars(other).update(vars(self), _pieces=self._pieces.copy(), _tail=bytearray())
        return other

    def pieces(self) -> list[bytes]:
        return [*self._pieces, bytes(self._tail), self._closing]

    def _add(self, data: bytes) -> int:
        self._tail += data
        self.size_bytes += len(data)
        if len(self._tail) >= PIECE_BYTES:
            self._end_piece()
        return len(data)

    def _end_piece(self) -> None:
        if self._tail:
            self._pieces.append(bytes(self._tail))
            self._tail.clear()


class JsonArray(_Growing):
    def __init__(self) -> None:
        super().__init__(b"[", b"]")

    def extend(self, values: Sequence[Any]) -> int:
        """Returns the number of bytes that this has added."""
        items = msgspec.json.encode(values)[1:-1]
        return self._add(b"," + items if items and self.size_bytes else items)


class JsonString(_Growing):
    def __init__(self) -> None:
        super().__init__(b'"', b'"')

    def extend(self, text: str) -> int:
        """Returns the number of bytes that this has added."""
        return self._add(msgspec.json.encode(text)[1:-1])


def encode_pieces(value: Any) -> list[bytes]:
    """Encodes a value that may hold a JsonArray or a JsonString in place of a list or a text."""
    growing: list[_Growing] = []

    def leave_out(part: _Growing) -> msgspec.Raw:
        growing.append(part)
        return msgspec.Raw(_PLACEHOLDER)

    first, *others = msgspec.json.encode(value, enc_hook=leave_out).split(_PLACEHOLDER)
    pieces = [first]
    for part, after in zip(growing, others, strict=True):
        pieces += [*part.pieces(), after]
    return pieces
