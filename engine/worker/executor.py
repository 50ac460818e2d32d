"""Carries out the engine core's steps and calls on a worker's ranks, and turns results into events.

The first rank is this process, and the others are reached over ZMQ. Each takes steps and calls in
the order given, so all of their caches keep step, block for block.
"""

import itertools
import time
from collections import deque
from typing import Any, Protocol

import msgspec

from engine.protocol.address import Address
from engine.scheduling.events import (
    Call,
    CallEnded,
    Event,
    LayerCached,
    Op,
    Received,
    RunStep,
    StepEnded,
)
from engine.scheduling.output import StepResult
from engine.worker.messenger import Messenger
from engine.worker.rank import BaseRank, Endpoint, Reply, ignore
from engine.worker.rpc import Ping, RpcReply, RpcRequest, RunModel

# These hold however short silence_timeout_s is. A rank may still be starting its transport when the
# first rank begins to serve.
_LEAST_PINGS, _LEAST_PINGS_AT_START = 2, 8


class _RankHandle(Protocol):
    def call(self, op: Op, reply: Reply | None) -> None: ...


class _RemoteRank:
    def __init__(self, messenger: Messenger, address: Address) -> None:
        self._messenger, self._address = messenger, address
        self._call_ids = itertools.count()
        self._awaited: dict[int, tuple[Any, Reply]] = {}
        self.unanswered_pings = 0
        self.has_answered = False
        messenger.connect_rank(address)

    def call(self, op: Op, reply: Reply | None) -> None:
        call_id = None
        if reply:
            call_id = next(self._call_ids)
            self._awaited[call_id] = op.result_type, reply
        encoded = msgspec.Raw(msgspec.msgpack.encode(op))
        self._messenger.send(self._address, RpcRequest(encoded, call_id))

    def take(self, message: RpcReply) -> None:
        self.unanswered_pings, self.has_answered = 0, True
        result_type, reply = self._awaited.pop(message.call_id)
        reply(msgspec.msgpack.decode(message.result, type=result_type))


class Executor(Endpoint):
    """It is attached to its own rank as an endpoint, to hear the others' replies and the tick."""

    def __init__(self, local: BaseRank[Any]) -> None:
        self._local, self._settings = local, local.settings
        ranks = range(1, self._settings.engine.shard.ranks)
        addresses = [self._settings.rank_address(rank) for rank in ranks]
        self._remote = {address: _RemoteRank(local.messenger, address) for address in addresses}
        self._ranks: list[_RankHandle] = [local, *self._remote.values()]
        self._events: list[Event] = []
        self._steps_queued_at: deque[float] = deque()
        self._step_ended_at = 0.0
        local.attach(self)

    def next_events(self) -> list[Event]:
        """Waits until something has happened, or for a quarter of a second."""
        messages = self._local.receive(may_wait=not self._events)
        events, self._events = self._events, []
        return [*messages, *events]

    def call(self, call: Call) -> None:
        then = call.then
        reply = (lambda result: self._events.append(CallEnded(then, result))) if then else None
        self._ranks[call.rank].call(call.op, reply)

    def run_step(self, step: RunStep) -> None:
        output = step.output

        def on_layer(layer: int) -> None:
            self._events.append(LayerCached(output, layer))

        def on_result(result: StepResult) -> None:
            started_at = max(self._steps_queued_at.popleft(), self._step_ended_at)
            self._step_ended_at = time.monotonic()
            self._events.append(StepEnded(output, result, self._step_ended_at - started_at))

        # The rank with the output head needs the requests too, and has the only result. Its step
        # cannot end before the others', since it takes part in their all-reduces.
        for rank in self._remote.values():
            rank.call(RunModel(output.model_input), None)
        self._steps_queued_at.append(time.monotonic())
        self._local.run_step(output, step.watched_layers, on_layer, on_result)

    def intercept(self, received: Received) -> bool:
        if not isinstance(received.peer, Address) or received.peer not in self._remote:
            return False
        if not isinstance(received.message, RpcReply):
            raise RuntimeError(f"a reply from its rank at {received.peer} was damaged")
        self._remote[received.peer].take(received.message)
        return True

    def on_tick(self, now: float) -> None:
        # Silence is counted in pings, so that a rank that was itself held up blames no other.
        for number, rank in enumerate(self._remote.values(), 1):
            least = _LEAST_PINGS if rank.has_answered else _LEAST_PINGS_AT_START
            if (count := rank.unanswered_pings) >= max(self._settings.silence_timeout_s, least):
                raise TimeoutError(f"its rank {number} froze: it was silent for {count} s")
            rank.unanswered_pings += 1
            rank.call(Ping(), ignore)
        limit_s, queued_at = self._settings.step_timeout_s, self._steps_queued_at
        if limit_s and queued_at and now - max(queued_at[0], self._step_ended_at) > limit_s:
            raise TimeoutError(f"a step has not ended in {limit_s:g} s (step_timeout_s)")
