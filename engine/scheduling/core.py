"""What both workers decide, as a state machine: their dealings with the router, and their turn.

A `Process` carries it out: the real worker with sockets, threads and a model, or the simulator.
"""

import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from msgspec.structs import replace

from engine.config import WorkerSettings
from engine.protocol.messages import (
    AttemptId,
    Cancel,
    Counters,
    Decode,
    Message,
    Poll,
    Prefill,
    Report,
    ResumeRecord,
    Returned,
    Token,
    Tokens,
)
from engine.scheduling.block_pool import BlockPool
from engine.scheduling.output import GrammarMatcher, SchedulerOutput, StepResult
from engine.scheduling.scheduler import Scheduler, Sequence

log = logging.getLogger(__name__)

_REPORTED_STEPS = 16  # Of each kind: a sample is enough.

SchedulerT = TypeVar("SchedulerT", bound=Scheduler)


class Process(Protocol):
    """No method blocks, or calls back before it returns."""

    settings: WorkerSettings
    epoch: str
    counters: Counters
    scrub: Callable[[int], None] | None  # See BlockPool.

    def send(self, peer: bytes, message: Message) -> None:
        """To a peer that has connected to this worker. One that has gone misses the message."""

    def run(self, plan: SchedulerOutput, then: Callable[[StepResult], None]) -> None:
        """Steps run in order, and `then` gets each one's result."""

    def compile(self, record: ResumeRecord, then: Callable[[GrammarMatcher | str], None]) -> None:
        """Makes the guide for a record's grammar beside the steps, or says why it cannot."""


class EngineCore(ABC, Generic[SchedulerT]):
    def __init__(self, process: Process, scheduler: type[SchedulerT]) -> None:
        self._process = process
        self._settings, self.counters = process.settings, process.counters
        engine = self._settings.engine
        self.pool = BlockPool(engine.capacity.blocks, process.scrub)
        self.scheduler = scheduler(engine, self.pool, self.counters)
        self._router: bytes | None = None
        self._router_losses = 0
        self._router_heard_at: float | None = None
        self._session = 0
        self._owes_contents = False
        self._prefill_steps: deque[tuple[int, float]] = deque(maxlen=_REPORTED_STEPS)
        self._decode_steps: deque[tuple[int, float]] = deque(maxlen=_REPORTED_STEPS)

    @abstractmethod
    def _handle(self, peer: bytes, message: Message, now: float) -> None:
        """Takes one of this role's own messages."""

    @abstractmethod
    def _cancel(self, key: AttemptId, now: float) -> None: ...

    @abstractmethod
    def _hand_off(self, now: float) -> None:
        """Carries out what this role's end of the handoff wants done."""

    @abstractmethod
    def _told(self, news: Token | Returned, now: float) -> None:
        """Passes on to the handoff what the scheduler has told the router."""

    def report(self) -> Report:
        engine = self._settings.engine
        return Report(
            *(self._process.epoch, engine.capacity, self.counters, self.pool.held),
            session=self._session,
            chunk_tokens=engine.max_num_batched_tokens,
        )

    def timed(self, plan: SchedulerOutput, elapsed_s: float) -> None:
        is_first, self.counters.step_s = not self.counters.step_s, self.counters.step_s + elapsed_s
        if is_first:  # It touches the weights for the first time, so it says nothing of the others.
            return
        if plan.decode_only:
            self._decode_steps.append((len(plan.rows), elapsed_s))
        else:
            self._prefill_steps.append((plan.tokens, elapsed_s))

    def take(self, peer: bytes, message: Message, now: float) -> None:
        if isinstance(message, Poll):
            if (peer, message.losses) != (self._router, self._router_losses):
                self._drop_requests("the router has started afresh", now)
            self._router, self._router_losses = peer, message.losses
            self._router_heard_at = now
            self._process.send(peer, self._report_with_news())
        elif isinstance(message, Cancel):
            self._cancel(message.key, now)
        elif not isinstance(message, Prefill | Decode):
            self._handle(peer, message, now)
        # Any other router learns from its next report that its requests are gone.
        elif peer == self._router and not self.scheduler.has(message.key):
            self._router_heard_at = now
            self._handle(peer, message, now)

    def reject(self, peer: bytes | None, now: float) -> None:
        """Bytes came that were no message. From the router, they may have been an order."""
        self.counters.rejected_messages += 1
        if peer is not None and peer == self._router:
            self._drop_requests("a message from the router was damaged", now)

    def turn(self, now: float) -> None:
        """Follows every batch of events, and comes several times a second without any."""
        limit_s, heard_at = self._settings.router_timeout_s, self._router_heard_at
        if limit_s and heard_at is not None and now - heard_at > limit_s:
            self._router_heard_at = None
            self._drop_requests(f"the router has been silent for {limit_s:g} s", now)
        self._tell_router(now)
        self._hand_off(now)
        depth = 2 if self._settings.engine.async_scheduling else 1
        while self.scheduler.steps_in_flight < depth and (plan := self.scheduler.schedule()):
            self._process.run(plan, self.scheduler.record)
        self._tell_router(now)

    def _report_with_news(self) -> Report:
        report = replace(
            self.report(),
            cache=self.pool.contents() if self._owes_contents else self.pool.changes(),
            prefill_steps=list(self._prefill_steps),
            decode_steps=list(self._decode_steps),
        )
        self._owes_contents = False
        self._prefill_steps.clear()
        self._decode_steps.clear()
        return report

    def _add(self, key: AttemptId, record: ResumeRecord, remote_kv: bool) -> Sequence:
        sequence = self.scheduler.add(key, record, remote_kv)

        def compiled(matcher: GrammarMatcher | str) -> None:
            if not isinstance(matcher, str):
                sequence.matcher = matcher
            elif self.scheduler.has(key):
                self.scheduler.abort(Returned(key, "grammar", matcher))

        if record.params.grammar:
            self._process.compile(record, compiled)
        return sequence

    def _drop_requests(self, reason: str, now: float) -> None:
        """Starts a new session, in which the router knows that this worker holds nothing."""
        self._session += 1
        engine = self._settings.engine
        self._owes_contents = engine.enable_prefix_caching and not engine.model.state_bytes
        if keys := [*self.scheduler.waiting, *self.scheduler.running]:
            log.warning("dropped %d requests: %s", len(keys), reason)
        for key in keys:
            self._cancel(key, now)

    def _handoff_failed(self, key: AttemptId, reason: str) -> None:
        log.warning("%s handoff failed: %s", key, reason)
        self.counters.transfer_failures += 1
        self.scheduler.abort(Returned(key, "handoff", reason))

    def _tell_router(self, now: float) -> None:
        if not (news := self.scheduler.drain()):
            return
        tokens = [item for item in news if isinstance(item, Token)]
        returned = [item for item in news if isinstance(item, Message)]
        # Tokens first: a returned attempt resumes after the last one that the router has.
        for message in [Tokens(tokens, self.pool.changes()), *returned] if tokens else returned:
            if self._router:
                self._process.send(self._router, message)
        for item in news:
            self._told(item, now)
