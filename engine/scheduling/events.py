"""What goes into the engine core and what comes out: events and actions.

A real worker carries the actions out with sockets, threads and a model. The simulator does it on
virtual time.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import msgspec

from engine.models.spec.cache import Group
from engine.protocol.address import Address
from engine.protocol.messages import Adapter, Message, PromptImage
from engine.scheduling.output import ImageFeatures, SchedulerOutput, StepResult

# A peer that has connected to this worker has a name. One that this worker dials has an address.
Peer = bytes | Address
# It is given an operation's result, and the time.
Then = Callable[[Any, float], None]


class Op(msgspec.Struct, frozen=True, tag=True):
    """An operation that one rank carries out. Each rank takes its operations in order."""

    result_type: ClassVar[Any] = None


class PoisonBlock(Op, frozen=True):
    """Fills a free block with NaN, so that a test notices if anything reads it."""

    block: int
    group: Group = "kv"


class CompileGrammar(Op, frozen=True):
    """Gives a matcher, or the reason why there is none. Only the rank that samples takes it."""

    grammar: str
    output_ids: tuple[int, ...]
    is_slow: bool


class LoadAdapter(Op, frozen=True):
    """Puts an adapter into a LoRA slot. It gives the reason why it could not, or no text."""

    result_type: ClassVar[Any] = str
    slot: int
    adapter: Adapter


class EncodeImage(Op, frozen=True):
    """Gives an ImageEncoded, or the reason why there is none. Only the first rank takes it."""

    image: PromptImage


class ImageEncoded(msgspec.Struct, frozen=True):
    features: ImageFeatures
    elapsed_s: float


class Send(msgspec.Struct, frozen=True):
    """Sends a message. A peer that has gone misses it."""

    peer: Peer
    message: Message
    payload: Any = None  # A frame's bytes, which the core never opens.


class RunStep(msgspec.Struct, frozen=True):
    """Runs a step on every rank. Steps run in order, and each ends in a StepEnded."""

    output: SchedulerOutput
    watched_layers: frozenset[int]


class Call(msgspec.Struct, frozen=True):
    """Has one rank carry out an operation. With `then`, a CallEnded always follows."""

    rank: int
    op: Op
    then: Then | None = None


class Received(msgspec.Struct, frozen=True):
    peer: Peer
    message: Message | None  # None stands for bytes that were no message of this cluster.
    payload: Any = None


class LayerCached(msgspec.Struct, frozen=True):
    output: SchedulerOutput
    layer: int


class StepEnded(msgspec.Struct, frozen=True):
    output: SchedulerOutput
    result: StepResult
    elapsed_s: float


class CallEnded(msgspec.Struct, frozen=True):
    then: Then
    result: Any


Action = Send | RunStep | Call
Event = Received | LayerCached | StepEnded | CallEnded
# The core and its connectors share one list, since the order of their actions matters.
Outbox = list[Action]
