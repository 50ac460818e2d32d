"""The interface of a KV connector: whatever moves a sequence's KV cache in or out of a worker.

A connector is a state machine on a worker's first rank. It touches no tensor or socket: it puts
messages, and calls to its endpoint on each rank, in the outbox. Every method here is optional.
"""

from engine.protocol.messages import AttemptId, Request, Token
from engine.scheduling.events import Received
from engine.scheduling.output import SchedulerOutput
from engine.scheduling.sequence import Sequence


class KVConnector:
    # The engine core calls these.

    @property
    def open_transfers(self) -> int:
        return 0

    @property
    def watched_layers(self) -> frozenset[int]:
        """Names the layers for which `on_layer_cached` is to be called."""
        return frozenset()

    def on_request(self, request: Request, sequence: Sequence, now: float) -> None:
        """Hears that a request has joined the scheduler's queue."""

    def on_message(self, received: Received, now: float) -> None:
        """Hears a message that is not the dispatcher's. It may be meant for another connector."""

    def on_layer_cached(self, output: SchedulerOutput, layer: int) -> None:
        """Hears that every rank has written this layer's KV for a step that is still running."""

    def on_step_timed(self, output: SchedulerOutput, elapsed_s: float) -> None:
        """Hears how long a step took."""

    def poll(self, now: float) -> bool:
        """Does what is due. Returns whether the scheduler may have gained work by it."""
        return False

    # The scheduler calls these while it works, so they must not change it, other than to pin.

    def external_blocks(self, sequence: Sequence) -> int:
        """Returns how many of a waiting sequence's leading blocks it need not compute."""
        return 0

    def holds_back(self, sequence: Sequence) -> bool:
        """Returns whether steps must leave this sequence's prompt alone for now."""
        return False

    def on_admitted(self, sequence: Sequence) -> None:
        """Hears that a sequence has its blocks."""

    def on_chunk_computed(self, sequence: Sequence, end: int) -> None:
        """Hears that a step has computed a prompt as far as `end`."""

    def on_first_token(self, token: Token) -> None:
        """Hears the token that was sampled at the end of a prompt."""

    def on_ended(self, key: AttemptId) -> None:
        """Hears that an attempt is over, even one that was cancelled before it came."""
