"""The requests that wait because every decode worker's LoRA slots are held for other adapters.

They step out of the queue, so that no other request waits behind them. To keep them from waiting
for ever, each waiting adapter closes one held slot to later requests, and that slot then drains.
"""

from engine.protocol.messages import Adapter
from router.dispatch.request import ParentRequest, Request
from router.routing.candidates import Routes
from router.routing.worker_state import WorkerState


class SlotWaits:
    def __init__(self) -> None:
        self._waiting: list[ParentRequest] = []
        # A key is a worker and the adapter in its closed slot. The value is the one that waits.
        self._closed: dict[tuple[WorkerState, str], str] = {}

    def with_slot(self, request: Request, routes: Routes) -> Routes:
        """Returns the routes that have a slot for a request. With none, it must be parked."""
        if not (adapter := request.record.adapter):
            return routes
        digest = adapter.digest
        if free := routes.among(lambda worker: self.has_slot(worker, adapter)):
            return free
        request.parent.awaits_slot = True
        self._waiting.append(request.parent)
        # While its own slot drains it closes no other, or all slots would drain at once.
        is_draining = any(digest in worker.held_adapters for worker in routes.targets)
        if not (is_draining or digest in self._closed.values()):
            self._close_slot(adapter, routes.targets)
        return free

    def has_slot(self, worker: WorkerState, adapter: Adapter) -> bool:
        return worker.has_slot(adapter) and (worker, adapter.digest) not in self._closed

    def released(self, request: Request, worker: WorkerState) -> None:
        adapter = request.record.adapter
        if adapter and worker.decodes and adapter.digest not in worker.held_adapters:
            self.reopen()

    def reopen(self) -> None:
        """Lets all try again in the queue's order. The first ones close their slots again."""
        for parent in self._waiting:
            parent.awaits_slot = False
        self._waiting.clear()
        self._closed.clear()

    def _close_slot(self, adapter: Adapter, workers: list[WorkerState]) -> None:
        """The slot with the fewest requests is chosen, and stays so since it gains none."""
        held = ((w, digest) for w in workers for digest in w.held_adapters)
        if still_open := [slot for slot in held if slot not in self._closed]:
            slot = min(still_open, key=lambda slot: slot[0].held_adapters[slot[1]])
            self._closed[slot] = adapter.digest
