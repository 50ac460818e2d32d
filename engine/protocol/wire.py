"""Messages as bytes: a version, a signature by the cluster's secret, then msgpack."""

import hashlib
import hmac
from typing import Any

import msgspec

from engine.protocol.messages import Message

PROTOCOL_VERSION = 9
_SIGNATURE_BYTES = 16
_HEAD_BYTES = 1 + _SIGNATURE_BYTES


class WireError(Exception):
    """Bytes that are not a message of this protocol and this cluster."""


def _sign(body: bytes | memoryview, secret: str) -> bytes:
    return hashlib.blake2b(body, digest_size=_SIGNATURE_BYTES, key=secret.encode()).digest()


def encode(message: Message, secret: str = "") -> bytes:
    body = msgspec.msgpack.encode(message)
    return bytes([PROTOCOL_VERSION]) + _sign(body, secret) + body


class Decoder:
    def __init__(self, accepted: Any, secret: str = "") -> None:
        """`accepted` is a union of message types."""
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(accepted)
        self._secret = secret

    def decode(self, data: bytes) -> Message:
        if len(data) <= _HEAD_BYTES:
            raise WireError("the message is cut short")
        if data[0] != PROTOCOL_VERSION:
            raise WireError(f"protocol version {data[0]} is not {PROTOCOL_VERSION}")
        body = memoryview(data)[_HEAD_BYTES:]
        if not hmac.compare_digest(_sign(body, self._secret), data[1:_HEAD_BYTES]):
            raise WireError("the message is damaged, or not from this cluster")
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(str(error)) from error
