"""Moves each request through its states. Messages and the time go in, and actions come out.

A request's life:
1. `submit` queues it.
2. In its turn, `poll` finds or makes room for it, and sends it where the routing policy says.
3. `token` accepts only the next token of the current attempt, and passes it on.
4. If the attempt is lost, `_retry` queues a new one, which starts from the resume record.
5. The last token, a failure or the client ends it with `cancel`.
"""

import logging
import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from engine.protocol.messages import (
    DEFAULT_TENANT,
    AttemptId,
    Cancel,
    Report,
    ResumeRecord,
    Returned,
    Token,
    Tokens,
)
from router.config import RoutingSettings
from router.dispatch.actions import Action, Cause, Failed, Interrupted, Landed, Placed, Send
from router.dispatch.attempt_messages import attempt_messages, placement_tokens
from router.dispatch.link_health import LinkHealth
from router.dispatch.preemption import victims_for
from router.dispatch.quarantine import HARMLESS_TOKENS, Quarantine
from router.dispatch.request import History, ParentRequest, Request
from router.dispatch.route_finder import RouteFinder, handoff_error
from router.dispatch.slot_waits import SlotWaits
from router.dispatch.table import Prompts, RequestTable
from router.dispatch.tenant_queue import SLACK_TOKENS
from router.errors import ApiError
from router.routing.autoscaler import Autoscaler
from router.routing.candidates import Routes
from router.routing.decision import Decision, RoutingContext
from router.routing.policy import POLICIES
from router.routing.prefix_index import BlockHasher, block_hasher, no_block_keys
from router.routing.registry import WorkerRegistry
from router.routing.request import RoutingRequest
from router.routing.role_balancer import RoleBalancer
from router.routing.worker_state import WorkerState
from router.tenants import TenantTable

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        registry: WorkerRegistry,
        max_queued: int,
        failover_timeout_s: float = 0,
        routing: RoutingSettings = RoutingSettings(),
        hasher: BlockHasher | None = None,
        budget_tokens: float = math.inf,
        tenants: TenantTable | None = None,
        slack_tokens: int = SLACK_TOKENS,
    ) -> None:
        """Once it has placed `budget_tokens`, it places no more until `renew_budget`."""
        self.registry = registry
        self.link_health = LinkHealth(registry)
        self.roles = RoleBalancer(registry)
        self.autoscaler = Autoscaler(registry, self.roles, routing.ttft_s)
        self._quarantine = Quarantine(registry)
        self._slot_waits = SlotWaits()
        self._route_finder = RouteFinder(
            registry,
            self.link_health,
            self.roles,
            self.autoscaler,
            self._quarantine,
            self._slot_waits,
            failover_timeout_s,
        )
        self.tenants = tenants or TenantTable()
        self._requests = RequestTable(self.tenants, max_queued, slack_tokens)
        self.accounts = self._requests.accounts
        self._routing = routing
        # The keys are model versions.
        self._hashers = {0: hasher or block_hasher(routing.model_identity)}
        self.closed: frozenset[str] = frozenset()  # A rollout is about to remove these workers.
        self._budget_tokens = self._tokens_left = budget_tokens
        self._unroutable_since: dict[ParentRequest, float] = {}
        self._actions: list[Action] = []
        self._needs_dispatch = False
        self._routes_may_differ = False  # Then the parked requests are worth another look.

    @property
    def running(self) -> int:
        """The number of requests on a worker, without those that it has not begun."""
        unbegun = sum(report.waiting for report in self.registry.alive.values())
        return max(self._requests.placed - unbegun, 0)  # The reports may be a moment old.

    @property
    def queued(self) -> int:
        """The number of other live requests, wherever they wait and whatever for."""
        return len(self._requests.by_id) - self.running

    @property
    def is_out_of_budget(self) -> bool:
        return self._tokens_left <= 0

    def reconfigure(
        self,
        max_queued: int,
        failover_timeout_s: float,
        routing: RoutingSettings,
        identities: Mapping[int, str],
    ) -> None:
        """`identities` has those of the model versions that take new requests."""
        self._requests.max_queued, self.autoscaler.model.ttft_s = max_queued, routing.ttft_s
        self._route_finder.failover_timeout_s, self._routing = failover_timeout_s, routing
        # A version that takes no new requests still resumes its own, while it has workers.
        running = {entry.model_version for entry in self.registry.entries.values()}
        self._hashers = {v: hasher for v, hasher in self._hashers.items() if v in running}
        self._hashers |= {version: block_hasher(each) for version, each in identities.items()}
        self._reconsider()

    # The clients call these methods.

    def require_capacity(self, tenant: str = DEFAULT_TENANT, now: float | None = None) -> None:
        """With the time, it checks the tenant's own limits too."""
        if now is not None:
            self.accounts[tenant].require_within_limits(now)
        self._requests.require_queue_room(tenant)

    def submit(self, request_ids: Sequence[str], record: ResumeRecord) -> None:
        """Queues a client's request that has one prompt."""
        self.submit_prompts([(request_ids, record)])

    def submit_prompts(
        self, prompts: Prompts, model_version: int = 0, history: History = History()
    ) -> None:
        """Queues a client's request. The caller has checked `require_capacity`."""
        self._requests.add_prompts(prompts, model_version, history)
        for _, record in prompts:
            self.roles.demand.count_prompt(len(record.prompt_ids))
            if record.images:
                self.roles.demand.count_images(record)
        # Each arrival pays for one placement, or a rest could fill the queue of an idle cluster.
        self._tokens_left = max(self._tokens_left, 1)
        self._needs_dispatch = True

    def submit_pinned(self, request_id: str, record: ResumeRecord, workers: Sequence[str]) -> None:
        """Queues a request that tests one worker, or a prefill worker's link to a decode worker.

        It goes ahead of the clients' requests, and a failure ends it without a retry.
        """
        parent = ParentRequest(request_id)
        self._requests.add(Request(AttemptId(request_id), record, parent, pinned_to=tuple(workers)))
        self._needs_dispatch = True

    def cancel(self, request_id: str) -> None:
        if not (request := self._requests.by_id.get(request_id)):
            return
        self._quarantine.ended(request)
        self._withdraw(request)
        self._requests.move(request, "end")
        if request.group and request.is_leader:
            # No decode worker has the prompt yet, so the group needs a new leader, unless the
            # output is so short that no decode worker is needed.
            needs_no_decode = len(request.output) == request.record.params.max_tokens
            self._requests.release_followers(request.group, everyone=needs_no_decode)

    def pause(self, parent_id: str) -> None:
        """Keeps all choices of a client's request off the workers until `resume`."""
        if parent := self._requests.parents.get(parent_id):
            parent.is_paused = True
            self._requests.queue.update(parent)
            for request in reversed(list(parent.placed)):
                self._end_attempt(request, "slow_client", "paused: its client is not reading")
                self._requests.move(request, "retry")
            self._needs_dispatch = True

    def resume(self, parent_id: str) -> None:
        if (parent := self._requests.parents.get(parent_id)) and parent.is_paused:
            parent.is_paused = False
            self._requests.queue.join(parent)  # Its own client held it up.
            self._needs_dispatch = True

    def fail_all(self, error: ApiError) -> None:
        for request in list(self._requests.by_id.values()):
            self._fail(request, error)

    # These methods take news of the workers.

    def report(self, engine_id: str, report: Report) -> None:
        if not (last := self.registry.alive.get(engine_id)):
            for request in reversed(self._quarantine.worker_returned(engine_id, report.epoch)):
                self._requests.move(request, "release")
        elif last.epoch != report.epoch:
            self.lose(engine_id, "it restarted")
        elif last.session != report.session:
            self.lose(engine_id, "it dropped its requests", has_died=False)
        if self.registry.is_serving(engine_id):
            self.registry.update(engine_id, report)
            self._quarantine.worker_reported(engine_id)
        self._reconsider()

    def lose(self, engine_id: str, reason: str, has_died: bool = True) -> None:
        if not (last := self.registry.alive.get(engine_id)):
            return
        log.warning("%s was lost: %s", engine_id, reason)
        held = [r for r in self._requests.by_id.values() if engine_id in (r.prefill, r.decode)]
        if has_died:
            self._quarantine.worker_died(engine_id, last.epoch, held)
        cause: Cause = "worker_lost" if has_died else "worker_stopped"
        for request in reversed(held):
            self._retry(request, cause, f"{engine_id} was lost: {reason}")
        self._quarantine.worker_removed(engine_id)
        self.registry.remove(engine_id)
        self._reconsider()

    def tokens(self, engine_id: str, message: Tokens) -> None:
        if message.cache and (worker := self.registry.workers.get(engine_id)):
            worker.update_cache(message.cache)
        requests, actions = self._requests.by_id, self._actions
        for token in message.tokens:
            request = requests.get(token.key.request_id)
            # Most tokens need none of the checks in `token`, and every router's tokens pass here.
            if (
                request
                and token.position == len(request.output) < request.uneventful_output
                and not token.finish_reason
                and token.key == request.key
            ):
                request.output.append(token.token_id)
                actions.append(token)
            else:
                self.token(engine_id, token)

    def token(self, engine_id: str, token: Token) -> None:
        if not (request := self._current(token.key)):
            return
        # The first token comes twice: from its sampler, and again from the decode worker.
        is_next = token.position == len(request.output)
        if is_next:
            request.output.append(token.token_id)
            self._actions.append(token)
            if token.position == 0 and token.key.choice == 0 and not request.pinned_to:
                self.roles.demand.count_cached(token.cached_tokens, request.record)
            if token.position == request.resumed_at:
                for worker in self._workers_of(request):
                    worker.backlog.remove(token.key.request_id)
        if engine_id == request.decode:
            if request.state == "handing_off":
                self._land(request)
            if request.group and request.group.leader is request:
                self._requests.release_followers(request.group, everyone=True)
                self._needs_dispatch = True
        if is_next and token.finish_reason:
            self._mark_harmless(request)
            self.cancel(token.key.request_id)
        elif is_next:
            if token.position >= request.held_output:
                self._hold_blocks(request)
                self.accounts[request.parent.tenant].charge(request)
            harmless_at = request.resumed_at + HARMLESS_TOKENS - 1
            if token.position == harmless_at:
                self._mark_harmless(request)
            if engine_id == request.decode:
                next_mark = harmless_at if token.position < harmless_at else request.held_output
                request.uneventful_output = min(request.held_output, next_mark)

    def returned(self, engine_id: str, returned: Returned) -> None:
        if not (request := self._current(returned.key)):
            return
        if engine_id not in (request.prefill, request.decode):
            return  # A prefill worker missed the acknowledgement of a finished handoff.
        if returned.cause == "error":
            self._fail(request, ApiError(500, f"{engine_id} failed: {returned.detail}."))
        elif returned.cause == "grammar":
            message = f"The output's grammar could not be followed: {returned.detail}."
            self._fail(request, ApiError(400, message, code="invalid_grammar"))
        elif returned.cause == "preempted":
            self._end_attempt(request, "preempted", f"preempted on {engine_id}")
            self._requests.move(request, "retry")
        elif returned.cause == "gap_limit":
            request.was_given_back = True
            self._end_attempt(request, "gap_limit", f"{engine_id}'s steps had no room for it")
            self._requests.move(request, "retry")
        else:
            request.failed_handoffs += 1
            if request.prefill and request.decode:
                self.link_health.handoff_failed(request.prefill, request.decode)
            failure = f"{engine_id} reports a failed handoff: {returned.detail}"
            if error := handoff_error(request, failure):
                self._fail(request, error)
            else:
                self._retry(request, "handoff_failed", failure)

    # The event loop calls these methods.

    def review(self) -> None:
        """Follows a change to the registry's entries, and makes `poll` check the deadlines."""
        self._slot_waits.reopen()
        self._reconsider()
        for engine_id in list(self.registry.alive):
            if not self.registry.is_serving(engine_id):
                self.lose(engine_id, "it is being stopped", has_died=False)

    def review_links(self, now: float) -> None:
        """Starts the canaries that are due. Until the first call, every link counts as healthy."""
        self.review()
        for request_id, workers in self.link_health.review(now).items():
            self.submit_pinned(request_id, self.link_health.canary, workers)
        self.review_roles(now)

    def review_roles(self, now: float) -> None:
        self.review()
        self.roles.review(now, self._requests.queue.unserved, bool(self.autoscaler.leaving))
        self.autoscaler.review(now, self.link_health.unchecked_workers)

    def renew_budget(self) -> None:
        self._tokens_left = self._budget_tokens

    def poll(self, now: float = 0) -> list[Action]:
        """Places the requests that can be placed, and returns the actions since the last poll."""
        if self._quarantine.detained:
            for request, error in self._quarantine.expired(now):
                self._fail(request, error)
        if self._needs_dispatch and not self.is_out_of_budget:
            self._dispatch_pinned()
            self._dispatch(now)
            self._needs_dispatch = self.is_out_of_budget
        actions, self._actions = self._actions, []
        return actions

    # These methods start an attempt.

    def _reconsider(self) -> None:
        self._needs_dispatch = self._routes_may_differ = True

    def _dispatch_pinned(self) -> None:
        for request in list(self._requests.pinned_queue):
            if absent := [name for name in request.pinned_to if name not in self.registry.workers]:
                self._fail(request, ApiError(503, f"{absent[0]} does not answer."))
                continue
            workers = [self.registry.workers[name] for name in request.pinned_to]
            if all(worker.has_capacity(request.tokens) for worker in workers):
                self._place(request, Decision(tuple(workers)))

    def _dispatch(self, now: float) -> None:
        """Serves the queue until none of its candidates can be placed."""
        queue, finder = self._requests.queue, self._route_finder
        unroutable_since: dict[ParentRequest, float] = {}
        if self._routes_may_differ:
            # The dict is rebuilt, so that a wait ends even for a request that is not reached.
            unroutable_since, self._unroutable_since = self._unroutable_since, {}
            self._routes_may_differ = False
            queue.unpark()
        while not self.is_out_of_budget:
            for request in queue.candidates():
                if not (routes := finder.routes(request, self.closed)):
                    self._await_workers(request, unroutable_since.get(request.parent, now), now)
                elif not (routes := finder.allowed_now(request, routes)):
                    queue.park(request.parent)
                elif free := self._find_room(request, routes):
                    self._place(request, self._decide(request, free, now))
                else:
                    continue
                break
            else:
                queue.note_full()
                return

    def _await_workers(self, request: Request, since: float, now: float) -> None:
        self._unroutable_since[request.parent] = since
        if error := self._route_finder.failover_error(request, now - since):
            self._fail(request, error)
        else:
            self._requests.queue.park(request.parent)

    def _find_room(self, request: Request, routes: Routes) -> Routes | None:
        """Returns the routes that can take a request now, after any preemption that it is due.

        A choice waits for its leader's prefill worker. It does not wait for the decode worker,
        whose capacity may be minutes away, since doing without that one costs only a transfer.
        """
        tokens, table = request.tokens, self._requests
        group = None if request.output else request.group
        if group:
            routes = routes.preferring(group.prefill)
        if free := routes.among(lambda worker: worker.has_capacity(tokens)):
            if not table.queue.claim_free_room(request):
                return None
        else:
            if not (victims := victims_for(request, routes, table)):
                return None
            for victim in victims:
                is_outranked = request.parent.outranks(victim.parent)
                cause: Cause = "priority" if is_outranked else "fair_share"
                self._end_attempt(victim, cause, f"it made room for {request.key}")
                table.move(victim, "retry")
            free = routes.among(lambda worker: worker.has_capacity(tokens))
        return free.preferring(group.decode) if group else free

    def _decide(self, request: Request, routes: Routes, now: float) -> Decision:
        request_id = request.key.request_id
        keys = request.group.block_keys if request.group and not request.output else {}
        must_hand_off = request.is_leader or request.was_given_back
        view = RoutingRequest(request_id, request.record, request.output, must_hand_off, keys)
        # A new dispatcher may not know a model that is closed.
        hasher = self._hashers.get(request.parent.model_version, no_block_keys)
        context = RoutingContext(self._routing, self.registry.latency, hasher, now)
        decision = POLICIES[self._routing.policy](view, routes, context)
        self.registry.record(view, decision, now)
        return decision

    def _place(self, request: Request, decision: Decision) -> None:
        workers, weight = decision.workers, self.accounts[request.parent.tenant].weight
        self._requests.move(request, "place_pair" if len(workers) == 2 else "place")
        self._actions += attempt_messages(request, decision, self.registry, weight)
        for worker in workers:
            if adapter := request.record.adapter:
                worker.hold_adapter(request.key.request_id, adapter)
            if worker.decodes:
                request.decode = worker.engine_id
            else:
                request.prefill = worker.engine_id
        names = tuple(worker.engine_id for worker in workers)
        log.info("%s sent to %s", request.key, " and ".join(names))
        request.resumed_at, request.overtaken_tokens = len(request.output), 0
        self._tokens_left -= placement_tokens(request)
        self._hold_blocks(request)
        self._quarantine.placed(request)
        if request.group and request.is_leader:
            request.group.prefill, request.group.decode = request.prefill, request.decode
        self._actions.append(Placed(request.key.request_id, names))

    # These methods follow an attempt.

    def _current(self, key: AttemptId) -> Request | None:
        request = self._requests.by_id.get(key.request_id)
        return request if request and request.key == key else None

    def _workers_of(self, request: Request) -> list[WorkerState]:
        return [self.registry.workers[name] for name in (request.prefill, request.decode) if name]

    def _hold_blocks(self, request: Request) -> None:
        request_id, tokens = request.key.request_id, request.tokens
        spare_tokens = [worker.hold(request_id, tokens) for worker in self._workers_of(request)]
        request.held_output = len(request.output) + min(spare_tokens, default=0)

    def _land(self, request: Request) -> None:
        """Frees the prefill worker, since the decode worker now has the KV cache."""
        prefill, _ = self._workers_of(request)
        prefill.release(request.key.request_id)
        request.prefill = None
        self._requests.move(request, "land")
        self._actions.append(Landed(request.key.request_id))
        self._reconsider()

    def _mark_harmless(self, request: Request) -> None:
        request.failed_handoffs = 0
        if self._quarantine.clear(request):
            self._reconsider()

    # These methods end an attempt.

    def _retry(self, request: Request, cause: Cause, failure: str) -> None:
        if request.pinned_to:
            self._fail(request, ApiError(503, f"{failure}."))
            return
        self._end_attempt(request, cause, failure)
        is_detained = self._quarantine.detain(request, failure)
        self._requests.move(request, "quarantine" if is_detained else "retry")

    def _end_attempt(self, request: Request, cause: Cause, reason: str) -> None:
        log.info("%s stopped after %d tokens: %s", request.key, len(request.output), reason)
        self._quarantine.interrupted(request)
        self._withdraw(request)
        request.key = replace(request.key, attempt=request.key.attempt + 1)
        self._actions.append(Interrupted(request.key.request_id, cause))

    def _fail(self, request: Request, error: ApiError) -> None:
        """The waiting choices of the same prompt fail too, since they would repeat the failure."""
        followers = list(request.group.followers) if request.group else []
        for failed in [*followers, request]:
            if failed.state != "ended":
                log.info("%s failed: %s", failed.key, error)
                self.cancel(failed.key.request_id)
                self._actions.append(Failed(failed.key.request_id, error))

    def _withdraw(self, request: Request) -> None:
        for worker in self._workers_of(request):
            worker.release(request.key.request_id)
            self._slot_waits.released(request, worker)
            self._actions.append(Send(worker.engine_id, Cancel(request.key)))
            self._reconsider()
        request.prefill = request.decode = None
        request.uneventful_output = 0
        self._needs_dispatch = True
