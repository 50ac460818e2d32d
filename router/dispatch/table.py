"""Owns the live requests, and keeps their parents, tenants and queues in step with them."""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from engine.protocol.messages import AttemptId, ResumeRecord
from router.dispatch.accounts import Accounts
from router.dispatch.fair_queue import MAX_INTERACTIVE_CHOICES
from router.dispatch.request import (
    TRANSITIONS,
    ChoiceGroup,
    History,
    ParentRequest,
    Request,
    State,
    Trigger,
)
from router.dispatch.tenant_queue import TenantQueue
from router.errors import ApiError
from router.tenants import TenantTable

Prompts = Sequence[tuple[Sequence[str], ResumeRecord]]  # Each comes with the ids of its choices.


class RequestTable:
    def __init__(self, tenants: TenantTable, max_queued: int, slack_tokens: int) -> None:
        self._tenants, self.max_queued = tenants, max_queued
        self.by_id: dict[str, Request] = {}
        self.parents: dict[str, ParentRequest] = {}
        self.accounts = Accounts(tenants)
        self.queue = TenantQueue(self.accounts, slack_tokens)
        self.pinned_queue: dict[Request, None] = {}
        self.placed = 0

    def require_queue_room(self, tenant: str) -> None:
        """A full queue refuses only the tenants that have their share of it."""
        account, most = self.accounts[tenant], self.max_queued
        share = most * account.weight / self._tenants.total_weight
        if len(account.queue.unserved) >= min(share, most) and self.queue.unserved >= most:
            raise ApiError(429, "The server's queue is full. Try again shortly.")

    def add_prompts(self, prompts: Prompts, model_version: int, history: History) -> None:
        """Adds a client's request. The first id also names the whole of it."""
        (parent_id, *_), first = prompts[0]
        is_bulk = sum(len(request_ids) for request_ids, _ in prompts) > MAX_INTERACTIVE_CHOICES
        parent = ParentRequest(parent_id, first.tenant, first.priority, is_bulk, model_version)
        parent.is_paused = history.is_paused
        for request_ids, record in prompts:
            if not history.is_admitted:
                self.accounts[parent.tenant].charge_prompt(len(record.prompt_ids))
            self._add_choices(parent, request_ids, replace(record, is_bulk=is_bulk), history)

    def add(self, request: Request) -> None:
        parent = request.parent
        if not parent.live:
            self.parents[parent.parent_id] = parent
            self.accounts[parent.tenant].requests += 1
            self.queue.join(parent)
        parent.live += 1
        self.by_id[request.key.request_id] = request
        self._enter(request)

    def move(self, request: Request, trigger: Trigger) -> None:
        state = TRANSITIONS[request.state].get(trigger)
        if state is None:
            raise RuntimeError(f"{request.key} is {request.state}, so it cannot {trigger}")
        old_state, request.state = request.state, state
        self._leave(request, old_state)
        self._enter(request, is_first=True)  # If it is queued again, it has already had its wait.

    def release_followers(self, group: ChoiceGroup, everyone: bool) -> None:
        """Queues all of a group's waiting choices, or only the next one as the new leader."""
        released = list(itertools.islice(group.followers, None if everyone else 1))
        group.leader = None if everyone or not released else released[0]
        for request in reversed(released):
            self.move(request, "release")

    def _add_choices(
        self,
        parent: ParentRequest,
        request_ids: Sequence[str],
        record: ResumeRecord,
        history: History,
    ) -> None:
        """A choice that has output already goes on by itself, as after any other interruption."""
        group = later = None
        if len(request_ids) > 1:
            group, record = ChoiceGroup(), replace(record, choice_group=request_ids[0])
            # Only the first choice computes the prompt's logprobs.
            later = replace(record, params=replace(record.params, prompt_logprobs=None))
        ended = set(history.ended)
        for choice, request_id in enumerate(request_ids):
            if request_id in ended:
                continue
            key = AttemptId(request_id, 0, choice, history.submission)
            request = Request(key, later if choice and later else record, parent, group=group)
            request.output.extend(history.outputs.get(request_id, ()))
            request.charged_output = len(request.output)
            if group and not request.output:
                request.state = "following" if group.leader else "queued"
                group.leader = group.leader or request
            self.add(request)

    def _leave(self, request: Request, old_state: State) -> None:
        if old_state == "queued":
            del (self.pinned_queue if request.pinned_to else request.parent.queued)[request]
        elif old_state == "following" and request.group:
            del request.group.followers[request]
        elif request in request.parent.placed:
            del request.parent.placed[request]
            self.accounts[request.parent.tenant].remove_placed(request)
            self.placed -= 1

    def _enter(self, request: Request, is_first: bool = False) -> None:
        parent, account = request.parent, self.accounts[request.parent.tenant]
        if request.state == "queued" and request.pinned_to:
            self.pinned_queue[request] = None
        elif request.state == "queued":
            parent.queued[request] = None
            parent.queued.move_to_end(request, last=not is_first)
        elif request.state == "following" and request.group:
            request.group.followers[request] = None
        elif request.is_placed:
            parent.placed[request] = None
            account.add_placed(request)
            self.placed += 1
        elif request.state == "ended":
            del self.by_id[request.key.request_id]
            parent.live -= 1
            if not parent.live:
                del self.parents[parent.parent_id]
                account.requests -= 1

        if len(parent.placed) > 1 or (parent.is_bulk and parent.placed):
            account.preemptible[parent] = None
        else:
            account.preemptible.pop(parent, None)
        self.queue.update(parent)
