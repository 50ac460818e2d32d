"""The requests of a seed. Each client knows its right answer, and judges all that it is told."""

import random

from msgspec.structs import replace

from engine.protocol.messages import DEFAULT_TENANT, ResumeRecord, SamplingParams, Token
from router.dispatch.actions import Failed, Interrupted, Placed, request_id_of
from router.session.messages import Submit
from router.session.submissions import MAX_LOST_DISPATCHERS
from tests.simulator.images import poisoned
from tests.simulator.model import oracle, with_images
from tests.simulator.world import Violation, require

_RETRY_S = 0.2


class Client:
    def __init__(
        self,
        world,
        shape,
        supervisor,
        prompt_ids,
        max_tokens,
        stops_at=None,
        only=(),
        first=None,
        images=(),
    ):
        """With `first`, it is a further choice of that client's request."""
        self._world, self._shape, self._supervisor = world, shape, supervisor
        self.name, self._only = world.name("client"), only
        self._group = first._group if first else []
        params = first and first._record.params
        if not first:
            seed = world.chance.randrange(3)
            grammar = world.chance.choice(["", "any"]) if world.is_elaborate else ""
            params = SamplingParams(max_tokens, seed=seed, grammar=grammar)
        self._group.append(self)
        adapter = first._record.adapter if first else None if only else shape.draw_adapter()
        images = first._record.images if first else images
        self._record = ResumeRecord(tuple(prompt_ids), params, adapter=adapter, images=images)
        self.curse = None
        if stops_at is not None:
            self._expect(0)
            params = replace(params, stop_token_ids=(self.answer[stops_at],))
            self._record = replace(self._record, params=params)
        self._expect(supervisor.model_version)
        self._error = None  # Once it has been judged.
        self._causes = {}  # The dispatcher has had these reasons for its errors, by their texts.
        supervisor.clients[self.name] = self
        self.received = 0
        self.outcome = self.router = self._submission = None
        self.workers = {}  # The attempt that each holds.
        self.lost_epochs = set()  # Of the workers that were lost with it, and never heard again.
        self.failed_handoffs = self._dispatched_tokens = 0
        self._has_started = self._is_placed = self._was_placed = False
        self._backlog = None  # A count while it is not reading.

    @property
    def tenant(self):
        return self._group[0]._record.tenant

    def send_as(self, tenant, priority=0):
        self._record = replace(self._record, tenant=tenant, priority=priority)
        return self

    def poison_an_image(self):
        """Its worker then dies before the prompt's first step, and not in its last."""
        if self._record.images and len(self._group) == 1:
            self._record = replace(self._record, images=poisoned(self._record.images))
            self._expect(self.model_version)

    def _expect(self, model_version):
        params, self.model_version = self._record.params, model_version
        seed = params.seed, self._group.index(self), model_version
        prompt = with_images(self._record.prompt_ids, self._record.images)
        self.answer = oracle(prompt, seed, params.max_tokens, self._shape, self._record.adapter)
        stops = [at for at, token_id in enumerate(self.answer) if token_id in params.stop_token_ids]
        self._reason = "stop" if stops else "length"
        if stops:
            del self.answer[stops[0] + 1 :]
        if not any((self.name, at) in self._supervisor.curses for at in range(len(self.answer))):
            self.curse = None  # This model's answer ends before it.

    # These methods run in its router.

    def submit(self):
        if self is not self._group[0]:
            return
        supervisor, now = self._supervisor, self._world.now
        if self._only:
            self.router = supervisor.dispatcher
            return self.router.post(self._enter_pinned)
        if routers := [r for r in supervisor.routers if r.has_opened and now >= r.frozen_until]:
            router = self._world.chance.choice(routers)
            router.post(self._enter, router)
        # Also if that router dies before it reads the request.
        self._world.after(_RETRY_S, lambda: self.router or self.submit())

    def hang_up(self):
        self.router.post(lambda: self.outcome or self.end("hung up"))

    def stall(self, duration_s):
        if self._backlog is None:
            self._backlog = 0
            self._world.after(duration_s, self.router.post, self._read_on)

    def put(self, event):
        if self.outcome:
            return
        if isinstance(event, Token):
            self._check_token(event)
        elif isinstance(event, Failed):
            self._take_failure(event.error)
        elif isinstance(event, Placed | Interrupted):
            is_placed = isinstance(event, Placed)
            require(is_placed != self._is_placed, f"{self.name} heard {event} twice")
            self._has_started, self._is_placed = True, is_placed
            if not is_placed and event.cause in ("fair_share", "priority"):
                self._world.totals["returned", event.cause] += 1

    def end(self, outcome):
        self._world.note(self.name, "ends:", outcome)
        self._world.totals["outcomes", outcome] += 1
        self.outcome = outcome
        if self._only:
            del self.router.pinned[self.name]
        else:
            del self.router.clients[self.name]
            self._world.after(0, self.router.post, self.router.submissions.cancel, [self.name])

    def _enter(self, router):
        if self.router:
            return
        self._world.note(self.name, "submits", self._record)
        version = self._world.chance.choice(router.models)
        for client in self._group:
            if version != client.model_version:
                client._expect(version)
            client.router, router.clients[client.name] = router, client
        by_name = {client.name: client for client in self._group}
        message = Submit([(list(by_name), self._record)], version)
        self._submission = router.submissions.submit(
            message, lambda event: by_name[request_id_of(event)].put(event), self._world.now
        )

    def _enter_pinned(self):
        self.router.pinned[self.name] = self
        self.router.dispatcher.submit_pinned(self.name, self._record, self._only)
        self.router.act()

    def _take_failure(self, error):
        text, router = str(error), self.router
        if "dispatcher did not come back" in text:
            is_fair = self._world.now - router.lost_at >= self._shape.wait_s
            require(is_fair and not router.submissions.is_open, f"{self.name} got: {text}")
            self.end("503, no dispatcher in time")
        elif "dispatcher died" in text:
            deaths = self._world.totals["faults", "dispatcher crash"]
            require(deaths >= MAX_LOST_DISPATCHERS, f"{self.name} got: {text}")
            self.end("503, lost too many dispatchers")
        else:
            for client in self._group if error.status == 429 else [self]:
                if not client.outcome:
                    client.end(self._causes[text])

    def _read_on(self):
        self._backlog = None
        self._set_paused(False)

    def _set_paused(self, is_paused):
        if (submission := self._group[0]._submission).is_paused != is_paused:
            self.router.submissions.pause(submission, is_paused)

    def _check_token(self, token):
        is_last = self.received + 1 == len(self.answer)
        right = self.received, self.answer[self.received], self._reason if is_last else None
        got = token.position, token.token_id, token.finish_reason
        require(got == right, f"wrong token: {self.name} got {got}, not {right}")
        require(self._has_started, f"{self.name} got a token before it had started")
        self.received += 1
        if is_last:
            self.end("answered")
        elif self._backlog is not None:
            self._backlog += 1
            if self._backlog >= self._shape.max_backlog:
                self._world.totals["returned", "paused"] += 1
                self._set_paused(True)

    # These methods run in the dispatcher, where the reasons for a decision can be seen.

    def begin_afresh(self):
        """The dispatcher knows nothing of an earlier submission."""
        self.workers, self.lost_epochs, self._was_placed = {}, set(), False

    def judge_admission(self, refusal, dispatcher, others):
        if refusal:
            self._causes[str(refusal)] = self._excuse(refusal, dispatcher, others)
        else:
            self._check_within_limits(dispatcher, others)
            dispatcher.admitted.append((self._world.now, self))

    def judge(self, event, dispatcher):
        self._was_placed |= isinstance(event, Placed)
        if isinstance(event, Token):
            self._dispatched_tokens = event.position + 1
        if not isinstance(event, Failed):
            return
        try:
            cause, self._error = self._excuse(event.error, dispatcher), event.error
        except Violation:
            if self._was_placed or len(self._group) == 1:
                raise
            cause = "its leader failed"  # The leader is judged next.
            self._world.after(0, self._check_leader_failed, event.error)
        self._causes[str(event.error)] = cause

    def _check_leader_failed(self, error):
        is_shared = any(other._error is error for other in self._group)
        require(is_shared, f"{self.name} alone got: {error}")

    def _check_within_limits(self, dispatcher, others):
        """Output is charged by the block, so the rate is judged by the requests that have ended."""
        if not (limits := self._shape.tenants.get(self.tenant)):
            return
        if most := limits.max_concurrent_requests:
            live = {c._group[0] for c in others if c.tenant == self.tenant}
            require(len(live) < most, f"{self.name} is admitted beyond its tenant's limit")
        if rate := limits.tokens_per_minute:
            own = [(at, c) for at, c in dispatcher.admitted if c.tenant == self.tenant]
            elapsed_s = self._world.now - own[0][0] if own else 0
            tokens = _tokens({c for _, c in own}, lambda c: c.received * (c not in others))
            has_room = tokens < rate * (1 + elapsed_s / 60) + 1
            require(has_room, f"{self.name} is admitted beyond its tenant's rate")

    def _excuse(self, error, dispatcher, known=()):
        """The cause of an error, if the design allows it."""
        shape, text = self._shape, str(error)
        lost, killed = self.lost_epochs, self.lost_epochs & self._supervisor.poisoned_epochs
        others = {client._group[0] for client in known} - {self._group[0]}
        own, limits = sum(c.tenant == self.tenant for c in others), shape.tenants.get(self.tenant)
        if error.code == "tenant_requests_limit":
            cause, is_fair = "429, tenant's requests", own >= limits.max_concurrent_requests
        elif error.code == "tenant_tokens_limit":
            seen = (*(client for _, client in dispatcher.admitted), *dispatcher.adopted)
            most = _tokens([c for c in seen if c.tenant == self.tenant], lambda c: len(c.answer))
            cause, is_fair = "429, tenant's tokens", most >= limits.tokens_per_minute
        elif error.status == 429:
            cause, is_fair = "429, queue full", own and len(others) >= shape.max_queued
        elif error.code == "worker_killed" and self.curse == "poison":
            # A poison that acts late gets no strike at first, so it may kill more.
            is_prompt = (self.name, 0) in self._supervisor.curses
            cause, is_fair = "500, poison", len(lost) >= 2 and (len(killed) <= 2 or not is_prompt)
        elif error.code == "worker_killed":
            # One poison request must not take another with it, however often it kills.
            cause, is_fair = "500, lost two workers", len(lost) >= 2 and lost != killed
        elif "not finite" in text:
            cause, is_fair = "500, logits not finite", self.curse == "nan"
        elif "encode this request's images" in text:
            cause, is_fair = "503, no vision tower", self._lacks_tower(text, dispatcher)
        elif "came back" in text:
            had_at = dispatcher.had_tower_at if self._record.images else dispatcher.had_decode_at
            cause = "503, no decode worker in time"
            is_fair = self._world.now - had_at[self.model_version] >= shape.wait_s
            is_fair |= bool(self._record.images) and self._has_outgrown_prefill
        else:
            decodes = (e for e in dispatcher.registry.entries.values() if e.role == "decode")
            states = {e.state for e in decodes if e.model_version == self.model_version}
            cause = "503, no decode worker to wait for"
            has_decode = self.model_version in dispatcher.find_versions_with_decode()
            is_fair = "No decode worker" in text and not has_decode
            is_fair &= bool(states) and (not shape.wait_s or states == {"failed"})
        deaths = f"Lost with it: {sorted(lost)}; by poison: {sorted(killed)}"
        require(is_fair, f"unfair error: {self.name} got {error.status}: {text} {deaths}")
        return cause

    def _lacks_tower(self, text, dispatcher):
        shape, version = self._shape, self.model_version
        if not self._record.images or not shape.replicas["prefill"]:
            return False
        if "times in a row" in text:
            return self.failed_handoffs >= 5
        if self._has_outgrown_prefill:
            return True
        if "has waited" in text:
            return self._world.now - dispatcher.had_tower_at[version] >= shape.wait_s
        entries = (e for e in dispatcher.registry.entries.values() if e.model_version == version)
        is_expected = any(e.role == "prefill" and e.state != "failed" for e in entries)
        is_lacking = version not in dispatcher.find_versions_with_tower()
        return is_lacking and not (shape.wait_s and is_expected)

    @property
    def _has_outgrown_prefill(self):
        tokens = len(self._record.prompt_ids) + self._dispatched_tokens
        return tokens > self._shape.pool_tokens("prefill")


def _tokens(requests, output_of):
    return sum(len(each._record.prompt_ids) + sum(map(output_of, each._group)) for each in requests)


def draw_clients(world, shape, supervisor):
    """Prompts share prefixes, and sizes reach the limits that the API enforces."""
    chance, clients = world.chance, []
    stems = [[chance.randrange(1, 99) for _ in range(40)] for _ in range(2)]
    limit = shape.pool_tokens("decode")
    # A draw of its own leaves a seed's requests and faults as they are.
    aside = random.Random(hash(chance.getstate()[1])).choice
    for _ in range(chance.randint(6, 20)):
        longest = min(limit - 1, shape.pool_tokens("prefill"), chance.choice([6, 16, 16, 40]))
        prompt = chance.choice(stems)[: chance.randint(1, longest)]
        if chance.random() < 0.5:
            prompt[chance.randrange(len(prompt))] = chance.randrange(100, 999)
        max_tokens = min(chance.choice([1, 2, 3, 6, 10, 16, 24]), limit - len(prompt))
        stops_at = chance.randrange(max_tokens) if chance.random() < 0.2 else None
        images = shape.images.draw(len(prompt)) if shape.images else ()
        first = Client(world, shape, supervisor, prompt, max_tokens, stops_at, images=images)
        clients.append(first)
        first.send_as(aside([*shape.tenants] or [DEFAULT_TENANT]), aside(shape.priorities))
        for _ in range(chance.choice([0] * 16 + [1, 1, 3, 3, 9]) if world.is_elaborate else 0):
            clients.append(Client(world, shape, supervisor, prompt, max_tokens, first=first))
    for curse, client in zip(("poison", "nan"), chance.sample(clients, 2), strict=True):
        if chance.random() < 0.2:
            position = chance.choice([0, chance.randrange(len(client.answer))])
            client.curse = supervisor.curses[client.name, position] = curse
            if curse == "poison" and not position:
                client.poison_an_image()
    return clients
