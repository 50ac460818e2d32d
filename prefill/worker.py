"""The prefill worker's first rank: its steps, and the offering of every rank's frames."""

import functools
import time
from collections import deque
from collections.abc import Callable

from engine.config import WorkerSettings
from engine.protocol.messages import Message, Prefill
from engine.runner.model_runner import Sampled
from engine.scheduling.output import KVLocation, SchedulerOutput
from engine.worker.leader import Worker
from kvtransfer.handoff.protocol import Frame, Read, ToSender
from kvtransfer.handoff.send_endpoint import Packed, PackOrder, SendEndpoint
from kvtransfer.handoff.sender import Pack
from kvtransfer.store.endpoint import StoreEndpoint, StoreOrder, StoreOutcome
from kvtransfer.store.ops import Order, Outcome
from prefill.core import PrefillCore
from prefill.kv_store_core import PoolRole


class PrefillWorker(Worker):
    role: PrefillCore

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, Prefill | ToSender | Read, Packed | StoreOutcome)
        self._endpoint = SendEndpoint(self)
        self._store = StoreEndpoint(self) if settings.kv_pool else None
        self.role = (PoolRole if self._store else PrefillCore)(self, self._endpoint.fingerprint)
        if self._store and self.counters.pool:
            self.counters.pool.is_up = self._store.started_connected
        self._group_ending_at = {g[-1]: index for index, g in enumerate(self.role.layout.groups)}
        # Ranks pack at their own pace, but messages leave in order. Empty: not yet packed.
        self._outbox: deque[list[Callable[[], None]]] = deque()

    def offer(self, pack: Pack, room: KVLocation, packed: Callable[[], None]) -> None:
        self._outbox.append(place := [])

        def ready(result: Packed) -> None:
            packed()
            frame = Frame(
                pack.key,
                self.epoch,
                pack.serial,
                pack.extent,
                result.checksum,
                result.remote,
                pack.slot,
            )
            size_bytes = self.role.layout.size_bytes(pack.extent)
            payload = self._endpoint.bytes_in(pack.slot, size_bytes) if frame.is_inline else None
            place.append(functools.partial(self.send, pack.peer, frame, payload))
            self._flush()

        order = functools.partial(PackOrder, slot=pack.slot, room=room, extent=pack.extent)
        if pack.extent.sender:
            self.followers.ask(pack.extent.sender, order, ready)
        else:
            self._endpoint.pack(order(0), ready)

    def send_after_frames(self, peer: bytes, message: Message) -> None:
        self._outbox.append([functools.partial(self.send, peer, message)])
        self._flush()

    def order_pool(self, order: Order, then: Callable[[Outcome, float], None]) -> None:
        outcomes: list[Outcome] = []

        def gather(outcome: Outcome) -> None:
            outcomes.append(outcome)
            if len(outcomes) > len(self.followers):
                then(Outcome.of_ranks(outcomes), time.monotonic())

        ticketed = functools.partial(StoreOrder, order=order)
        for rank in range(1, self.settings.engine.shard.ranks):
            self.followers.ask(rank, ticketed, lambda answer: gather(answer.outcome))
        assert self._store is not None
        self._store.carry_out(order, gather)

    def close(self) -> None:
        if self._store:
            self._store.close()
        self._endpoint.close()
        super().close()

    def _flush(self) -> None:
        while self._outbox and self._outbox[0]:
            self._outbox.popleft()[0]()

    def _take(self, peer: bytes, message: Message) -> None:
        if isinstance(message, Read):
            self._endpoint.serve(peer, message)
        else:
            super()._take(peer, message)

    def _step(self, plan: SchedulerOutput) -> Sampled:
        def layer_cached(layer: int) -> None:
            if (group := self._group_ending_at.get(layer)) is not None:
                # Only once the device has written it, or a frame could be packed too early.
                announce = functools.partial(self.role.announce, plan, group)
                self.results.after(self.runner.streams.mark(), announce)

        return self.runner.start(plan, layer_cached)
