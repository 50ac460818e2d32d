"""Reads the file out of a data URL or a base64 text, in pieces between which other threads run.

The media type is ignored, since clients often name the wrong one.
"""

import binascii
import re
import string
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from engine.errors import ImageError
from router.chat.conversation import ChatImage
from router.executor import Checkpoint

_HEAD = re.compile(r"\s{0,256}data:([^,]{0,1024})(,?)", re.IGNORECASE)
_PIECE_CHARACTERS = 128 << 10
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_IGNORED = f"{string.whitespace}=".encode()


def is_inline(image: ChatImage) -> bool:
    return image.is_base64 or bool(_HEAD.match(image.source))


def read_inline(image: ChatImage, checkpoint: Checkpoint) -> list[bytes]:
    """Returns the file in pieces."""
    head = _HEAD.match(image.source)
    if head and not head[2]:
        raise ImageError("its data URL has no comma before the data")
    pieces = _unquoted(image.source, head.end() if head else 0, checkpoint)
    if head and not head[1].strip().lower().endswith("base64"):
        return list(pieces)
    try:
        return list(_from_base64(pieces))
    except binascii.Error:
        raise ImageError("its data is not valid base64") from None


def _unquoted(text: str, start: int, checkpoint: Checkpoint) -> Iterator[bytes]:
    while start < len(text):
        checkpoint()
        end = start + _PIECE_CHARACTERS
        if (escape := text.find("%", end - 2, end)) >= 0:
            end = escape
        piece, start = text[start:end], end
        yield unquote_to_bytes(piece) if "%" in piece else piece.encode()


def _from_base64(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """It takes either alphabet, with any white space, and with or without padding."""
    rest = b""
    for piece in pieces:
        digits = rest + piece.translate(_STANDARD_ALPHABET, _IGNORED)
        whole = len(digits) - len(digits) % 4
        yield binascii.a2b_base64(digits[:whole], strict_mode=True)
        rest = digits[whole:]
    yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)
