"""The messages between a worker's first rank and its others."""

import msgspec

from engine.protocol.messages import Message
from engine.scheduling.events import Op
from engine.scheduling.output import ModelInput


class RpcRequest(Message, frozen=True):
    op: msgspec.Raw  # Its type depends on the endpoints that the rank has.
    call_id: int | None = None  # Without one, there is no reply.


class RpcReply(Message, frozen=True):
    call_id: int
    result: msgspec.Raw


class RunModel(Op, frozen=True):
    model_input: ModelInput


class Ping(Op, frozen=True):
    """Is answered at once."""
