"""What the handoff's endpoints of both roles have: a copier, transports, and their threads."""

from collections.abc import Callable, Mapping
from typing import Any

from engine.worker.rank import Endpoint, Rank, Reply
from engine.worker.serial_executor import SerialExecutor
from kvtransfer.handoff.copiers import Pending, make_copier
from kvtransfer.handoff.links import SlotShape
from kvtransfer.handoff.protocol import Fingerprint
from kvtransfer.transports.interface import open_transport


class HandoffEndpoint(Endpoint):
    def __init__(self, rank: Rank, shapes: Mapping[str, SlotShape]) -> None:
        """`shapes` has the slots of each transport to open."""
        settings, runtime = rank.settings, rank.runner.runtime
        self._messenger, self._copies = rank.messenger, rank.copies
        self._loop_queue, self._is_async = rank.loop_queue, runtime.is_async
        self._copier = make_copier(rank.runner, settings)
        self._transports = {
            name: open_transport(name, settings, runtime, rank.loop_queue, shape)
            for name, shape in shapes.items()
        }
        self._copier.warm_up({each.place for each in self._transports.values()})
        self._waits = SerialExecutor("frames", rank.loop_queue, runtime.is_async)
        self.fingerprint = Fingerprint.of(
            settings, settings.transfer.transport.name, self._copier.checksum_name
        )

    def on_tick(self, now: float) -> None:
        for transport in self._transports.values():
            transport.on_tick()

    def close(self) -> None:
        self._waits.close()
        for transport in self._transports.values():
            transport.close()

    def _submit(self, start_copy: Callable[[], Pending[Any]], then: Reply) -> None:
        if self._is_async:  # One thread queues copies and another waits, so several are in flight.
            self._copies.submit(lambda: self._waits.submit(start_copy(), then))
        else:  # The peer hears of each frame before the next is copied, so both work at once.
            self._loop_queue.defer(lambda: then(start_copy()()))
