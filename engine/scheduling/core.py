"""All of a worker's decisions, as a state machine: events and the time in, actions out.

It is the same for every role. A role is the scheduling policy and the connectors that it is given.
"""

import functools
import logging
from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from engine.config import WorkerSettings
from engine.models.spec.cache import Group
from engine.protocol.messages import (
    AttemptId,
    Cancel,
    Counters,
    Decode,
    Poll,
    Report,
    Request,
    Returned,
    Token,
    Tokens,
)
from engine.scheduling.connector import KVConnector
from engine.scheduling.events import (
    Action,
    Call,
    CallEnded,
    CompileGrammar,
    Event,
    ImageEncoded,
    LayerCached,
    LoadAdapter,
    Outbox,
    Peer,
    PoisonBlock,
    Received,
    RunStep,
    Send,
    StepEnded,
)
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.lockstep import Lockstep, Votes
from engine.scheduling.output import GrammarMatcher, SchedulerOutput
from engine.scheduling.policy import times_prefill
from engine.scheduling.scheduler import Policy, Scheduler

log = logging.getLogger(__name__)

_REPORTED_STEPS = 16  # A report has at most this many of each kind, since a sample is enough.


class EngineCore:
    def __init__(
        self,
        settings: WorkerSettings,
        epoch: str,
        blocks: int,
        counters: Counters,
        policy: Policy,
        graphs: int = 0,
    ) -> None:
        """`blocks` is the size of the KV cache, which a worker on a GPU measures as it starts."""
        self.settings, self.epoch, self.counters = settings, epoch, counters
        self.outbox: Outbox = []
        poison = self._poison if settings.engine.poison_free_blocks else None
        self.pool = BlockPool(blocks, poison)
        self.scheduler = Scheduler(settings.engine, self.pool, counters, policy, poison)
        self.connectors = self.scheduler.connectors
        self._graphs, self._lockstep = graphs, None
        if (replica := settings.engine.replica).is_in_lockstep:
            self._lockstep = Lockstep(replica, settings.silence_timeout_s, self.outbox)
        self._watched_layers: frozenset[int] = frozenset()
        self._dispatcher: Peer | None = None
        self._dispatcher_losses = 0
        self._dispatcher_heard_at: float | None = None
        self._session = 0
        self._owes_cache_contents = False
        self._prefill_steps: deque[tuple[int, float]] = deque(maxlen=_REPORTED_STEPS)
        self._decode_steps: deque[tuple[int, float]] = deque(maxlen=_REPORTED_STEPS)

    def add_connector(self, connector: KVConnector) -> None:
        self.connectors.append(connector)
        self._watched_layers |= connector.watched_layers

    def step(self, events: Iterable[Event], now: float) -> list[Action]:
        """One pass of the worker's loop. It also comes several times a second without events."""
        for event in events:
            match event:
                case Received():
                    self._take_message(event, now)
                case LayerCached(output, layer):
                    for connector in self.connectors:
                        connector.on_layer_cached(output, layer)
                case StepEnded(output, result, elapsed_s):
                    self._note_step_time(output, elapsed_s, result.draft_s)
                    self.scheduler.record(result)
                case CallEnded(then, result):
                    then(result, now)
        self._check_dispatcher_silence(now)
        self._send_outputs()

        self.scheduler.admit()
        self._poll_connectors(now)
        self._schedule(now)
        # Scheduling can start a connector's load, and the end of one gives the scheduler work.
        while self._poll_connectors(now):
            self._schedule(now)
        self._start_adapter_loads()
        self._start_image_encode()
        self._send_outputs()

        actions = self.outbox.copy()
        self.outbox.clear()
        return actions

    def report(self) -> Report:
        sequences = (*self.scheduler.waiting.values(), *self.scheduler.running.values())
        return Report(
            epoch=self.epoch,
            capacity=self.scheduler.capacity,
            counters=self.counters,
            blocks_held=self.pool.held,
            transfers_open=sum(connector.open_transfers for connector in self.connectors),
            graphs=self._graphs,
            session=self._session,
            chunk_tokens=self.settings.engine.max_num_batched_tokens,
            lookbacks={group.name: group.lookback for group in self.scheduler.kv.groups},
            waiting=sum(sequence.waiting_since is not None for sequence in sequences),
            headroom=self.scheduler.policy.headroom(self.scheduler),
            adapter_slots=self.scheduler.adapters.digests,
            encodes_images=self.settings.engine.encodes_images,
        )

    def _take_message(self, received: Received, now: float) -> None:
        peer, message = received.peer, received.message
        if message is None:
            if peer == self._dispatcher:  # It may have been a request, or a cancel.
                self._drop_requests("a message from the dispatcher was damaged")
        elif isinstance(message, Poll):
            self._answer_poll(peer, message, now)
        elif isinstance(message, Cancel):
            self.scheduler.end(message.key)
        elif isinstance(message, Votes):
            if self._lockstep:
                self._lockstep.receive(message)
        elif not isinstance(message, Request):
            for connector in self.connectors:
                connector.on_message(received, now)
        # Any other dispatcher learns from its next report that its requests are gone.
        elif peer == self._dispatcher and not self.scheduler.has(message.key):
            self._dispatcher_heard_at = now
            self._add_request(message, now)

    def _add_request(self, request: Request, now: float) -> None:
        key, record = request.key, request.record
        computes_prompt = not (request.remote_kv and self.scheduler.policy.decodes)
        if record.images and computes_prompt and not self.settings.engine.encodes_images:
            return self.scheduler.abort(Returned(key, "error", "it has no vision tower"))
        sequence = self.scheduler.add(key, record, request.remote_kv)
        if computes_prompt:
            sequence.waiting_since = now
        if isinstance(request, Decode):
            sequence.handoff_s = request.handoff_s

        def compiled(matcher: GrammarMatcher | str, now: float) -> None:
            if not isinstance(matcher, str):
                sequence.use_grammar(matcher)
            elif self.scheduler.has(key):
                self.scheduler.abort(Returned(key, "grammar", matcher))

        if grammar := record.params.grammar:
            op = CompileGrammar(grammar, record.output_ids, record.params.is_grammar_slow)
            self.outbox.append(Call(0, op, compiled))
        for connector in self.connectors:
            connector.on_request(request, sequence, now)

    def _start_adapter_loads(self) -> None:
        for load in self.scheduler.adapters.take_loads():
            self.counters.adapter_loads += 1
            then, ranks = functools.partial(self._end_load, load), self.settings.engine.shard.ranks
            self.outbox += [Call(rank, load, then) for rank in range(ranks)]

    def _end_load(self, load: LoadAdapter, failure: str, now: float) -> None:
        for sequence in self.scheduler.adapters.end_load(load, bool(failure)):
            if self.scheduler.has(sequence.key) and (adapter := sequence.record.adapter):
                detail = f"it cannot load the adapter `{adapter.name}`: {failure}"
                self.scheduler.abort(Returned(sequence.key, "error", detail))

    def _start_image_encode(self) -> None:
        if op := self.scheduler.images.take_encode(self.scheduler.awaits_connector):
            self.outbox.append(Call(0, op, self._end_encode))

    def _end_encode(self, result: ImageEncoded | str, now: float) -> None:
        for sequence in self.scheduler.images.end_encode(result):
            detail = f"it cannot encode an image: {result}"
            self.scheduler.abort(Returned(sequence.key, "error", detail))

    def _schedule(self, now: float) -> None:
        while (
            output := self._agreed_step(self._lockstep, now) if self._lockstep else self._plan(now)
        ):
            watched = frozenset() if output.model_input.is_dummy else self._watched_layers
            self.outbox.append(RunStep(output, watched))

    def _agreed_step(self, lockstep: Lockstep, now: float) -> SchedulerOutput | None:
        self.scheduler.other_rows = lockstep.other_rows(now)
        if not lockstep.has_voted and (output := self._plan(now, lockstep.is_awaited)):
            lockstep.vote(output, now)
        return lockstep.take_agreed(now)

    def _plan(self, now: float, must_step: bool = False) -> SchedulerOutput | None:
        # Were a wait for drafts filled with a dummy step, groups would take turns from then on.
        overlaps = self.settings.engine.async_scheduling and not self.scheduler.awaits_drafts
        if self.scheduler.steps_in_flight >= (2 if overlaps else 1):
            return None
        if not (output := self.scheduler.schedule()):
            return self.scheduler.schedule_dummy() if must_step else None
        for row in () if output.decode_only else output.rows:
            sequence = self.scheduler.running[row.key]
            if sequence.waiting_since is not None:
                sequence.waited_s, sequence.waiting_since = now - sequence.waiting_since, None
        return output

    def _poll_connectors(self, now: float) -> bool:
        gained_work = [connector.poll(now) for connector in self.connectors]
        return any(gained_work)

    def _send_outputs(self) -> None:
        outputs = self.scheduler.drain()
        if self._dispatcher is None:
            return
        # Tokens go first, because a returned attempt resumes after the last that has arrived.
        if tokens := [output for output in outputs if isinstance(output, Token)]:
            self.outbox.append(Send(self._dispatcher, Tokens(tokens, self.scheduler.kv.changes())))
        self.outbox += [
            Send(self._dispatcher, item) for item in outputs if isinstance(item, Returned)
        ]

    def _answer_poll(self, peer: Peer, poll: Poll, now: float) -> None:
        if (peer, poll.losses) != (self._dispatcher, self._dispatcher_losses):
            self._drop_requests("the dispatcher has started afresh")
        self._dispatcher, self._dispatcher_losses, self._dispatcher_heard_at = (
            peer,
            poll.losses,
            now,
        )
        kv = self.scheduler.kv
        report = replace(
            self.report(),
            cache=kv.contents() if self._owes_cache_contents else kv.changes(),
            prefill_steps=list(self._prefill_steps),
            decode_steps=list(self._decode_steps),
        )
        self.outbox.append(Send(peer, report))
        self._owes_cache_contents = False
        self._prefill_steps.clear()
        self._decode_steps.clear()

    def _check_dispatcher_silence(self, now: float) -> None:
        limit_s, heard_at = self.settings.dispatcher_timeout_s, self._dispatcher_heard_at
        if limit_s and heard_at is not None and now - heard_at > limit_s:
            self._dispatcher_heard_at = None
            self._drop_requests(f"the dispatcher has been silent for {limit_s:g} s")

    def _drop_requests(self, reason: str) -> None:
        """Starts a new session, in which the dispatcher knows that this worker holds nothing."""
        self._session += 1
        engine = self.settings.engine
        self._owes_cache_contents = engine.enable_prefix_caching and engine.can_cache_prefixes
        keys: list[AttemptId] = [*self.scheduler.waiting, *self.scheduler.running]
        if keys:
            log.warning("dropped %d requests: %s", len(keys), reason)
        for key in keys:
            self.scheduler.end(key)

    def _note_step_time(self, output: SchedulerOutput, elapsed_s: float, draft_s: float) -> None:
        if output.model_input.is_dummy:
            self.counters.dummy_steps += 1
            return
        # The first step touches the weights for the first time, so it says nothing of the others.
        # Nor does a decode step that has waited for another group's prompt.
        was_held = output.decode_only and not all(s.decode_only for s in output.model_input.sizes)
        if self.counters.step_s and not was_held:
            self.scheduler.on_step_timed(output, elapsed_s, draft_s)
            most_tokens = self.settings.engine.max_num_batched_tokens
            if output.decode_only:
                self._decode_steps.append((len(output.rows), elapsed_s))
            elif times_prefill(output.tokens, output.prompt_tokens, most_tokens):
                self._prefill_steps.append((output.tokens, elapsed_s))
        self.counters.step_s += elapsed_s
        for connector in self.connectors:
            connector.on_step_timed(output, elapsed_s)
        if self.settings.log_steps:
            chunks = [len(row.token_ids) for row in output.rows if row.is_prefill]
            log.info(
                "step: %d decode rows, %d prefill tokens in %d rows, %d blocks held, %.2f ms",
                len(output.rows) - len(chunks),
                sum(chunks),
                len(chunks),
                self.pool.held,
                1000 * elapsed_s,
            )

    def _poison(self, block: int, group: Group = "kv") -> None:
        ranks = range(self.settings.engine.shard.ranks)
        self.outbox += [Call(rank, PoisonBlock(block, group)) for rank in ranks]
