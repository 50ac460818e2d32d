"""Messages as bytes: a version, a checksum, then msgpack."""

from typing import Any

import msgspec
import xxhash

from engine.messages import Message

PROTOCOL_VERSION = 1
_HEAD_BYTES = 9


class WireError(Exception):
    """Bytes that are not a message of this protocol."""


def encode(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return bytes([PROTOCOL_VERSION]) + xxhash.xxh3_64_digest(body) + body


class Decoder:
    def __init__(self, accepted: Any) -> None:
        """`accepted` is a union of message types."""
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(accepted)

    def decode(self, data: bytes) -> Message:
        if len(data) <= _HEAD_BYTES:
            raise WireError("the message is cut short")
        if data[0] != PROTOCOL_VERSION:
            raise WireError(f"protocol version {data[0]} is not {PROTOCOL_VERSION}")
        body = memoryview(data)[_HEAD_BYTES:]
        if xxhash.xxh3_64_digest(body) != data[1:_HEAD_BYTES]:
            raise WireError("the message fails its checksum")
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(str(error)) from error
