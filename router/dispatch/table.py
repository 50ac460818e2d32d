"""Owns the live requests, and keeps their parents and the queues in step with their states."""

from router.dispatch.fair_queue import FairQueue
from router.dispatch.request import TRANSITIONS, ParentRequest, Request, Trigger


class RequestTable:
    def __init__(self) -> None:
        self.by_id: dict[str, Request] = {}
        self.parents: dict[str, ParentRequest] = {}
        self.queue = FairQueue()
        self.pinned_queue: dict[Request, None] = {}
        self.placed = 0
        # Only these can lose a choice to another: they have several on workers, or are bulk.
        self.preemptible: dict[ParentRequest, None] = {}

    def add(self, request: Request) -> None:
        parent = request.parent
        if not parent.live:
            self.parents[parent.parent_id] = parent
            self.queue.join(parent)
        parent.live += 1
        self.by_id[request.key.request_id] = request
        self._enter(request)

    def move(self, request: Request, trigger: Trigger) -> None:
        state = TRANSITIONS[request.state].get(trigger)
        if state is None:
            raise RuntimeError(f"{request.key} is {request.state}, so it cannot {trigger}")
        self._leave(request)
        request.state = state
        self._enter(request, is_first=True)  # If it is queued again, it has already had its wait.

    def _leave(self, request: Request) -> None:
        if request.state == "queued":
            del (self.pinned_queue if request.pinned_to else request.parent.queued)[request]
        elif request.state == "following" and request.group:
            del request.group.followers[request]
        elif request.is_placed:
            del request.parent.placed[request]
            self.placed -= 1

    def _enter(self, request: Request, is_first: bool = False) -> None:
        parent = request.parent
        if request.state == "queued" and request.pinned_to:
            self.pinned_queue[request] = None
        elif request.state == "queued":
            parent.queued[request] = None
            parent.queued.move_to_end(request, last=not is_first)
        elif request.state == "following" and request.group:
            request.group.followers[request] = None
        elif request.is_placed:
            parent.placed[request] = None
            self.placed += 1
        elif request.state == "ended":
            del self.by_id[request.key.request_id]
            parent.live -= 1
            if not parent.live:
                del self.parents[parent.parent_id]

        if len(parent.placed) > 1 or (parent.is_bulk and parent.placed):
            self.preemptible[parent] = None
        else:
            self.preemptible.pop(parent, None)
        self.queue.update(parent)
