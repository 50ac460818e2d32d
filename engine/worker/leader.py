"""A worker's first or only rank. It carries out its role's decisions, and leads any other ranks."""

import contextlib
import logging
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from engine.config import WorkerSettings
from engine.protocol.messages import Cancel, Message, Poll, Report, ResumeRecord
from engine.sampling.grammar import GrammarError, Grammars
from engine.scheduling.core import EngineCore
from engine.scheduling.output import GrammarMatcher, SchedulerOutput, StepResult
from engine.worker.followers import Followers, Poison, Step
from engine.worker.rank import Rank
from engine.worker.serial_executor import SerialExecutor

log = logging.getLogger(__name__)


class Worker(Rank):
    role: EngineCore[Any]  # A subclass makes it last.

    def __init__(self, settings: WorkerSettings, accepted: Any, answers: Any) -> None:
        """The unions of the messages that this role takes on its kv_port, and from followers."""
        super().__init__(settings, accepted | Poll | Cancel, settings.engine.max_model_len)
        self.followers = Followers(self, answers)
        self.scrub: Callable[[int], None] | None = None
        if settings.engine.poison_free_blocks:
            self.scrub = self._scrub
        self._steps_queued_at: deque[float] = deque()
        self._step_ended_at = 0.0
        self._grammars = Grammars(settings.tokenizer)
        if settings.role == "decode":  # Later, it would stall the streams.
            with contextlib.suppress(GrammarError):  # The router refuses grammars then.
                _ = self._grammars.tokenizer
        self._compiling = SerialExecutor("grammars", self.loop_queue, may_wait=True)

    def report(self) -> Report:
        return self.role.report()

    def close(self) -> None:
        self._compiling.close()
        super().close()

    def run(self, plan: SchedulerOutput, then: Callable[[StepResult], None]) -> None:
        def ended(result: StepResult) -> None:
            started_at = max(self._steps_queued_at.popleft(), self._step_ended_at)
            self._step_ended_at = time.monotonic()
            self.role.timed(plan, self._step_ended_at - started_at)
            if self.settings.log_steps:
                self._log_step(plan, self._step_ended_at - started_at)
            then(result)

        if self.followers:
            self.followers.tell_all(Step.of(plan))
        self._steps_queued_at.append(time.monotonic())
        self._steps.put(lambda: self.results.submit(self._step(plan), ended))

    def compile(self, record: ResumeRecord, then: Callable[[GrammarMatcher | str], None]) -> None:
        def make() -> GrammarMatcher | str:
            try:
                return self._grammars.matcher(record.params.grammar, record.output_ids)
            except GrammarError as error:
                return str(error)

        self._compiling.submit(make, then)

    def _take(self, peer: bytes, message: Message) -> None:
        self.role.take(peer, message, time.monotonic())

    def _reject(self, peer: bytes | None) -> None:
        self.role.reject(peer, time.monotonic())

    def _turn(self, now: float) -> None:
        self.role.turn(now)

    def _tend(self, now: float) -> None:
        self.followers.require_alive()
        limit_s, queued_at = self.settings.step_timeout_s, self._steps_queued_at
        if limit_s and queued_at and now - max(queued_at[0], self._step_ended_at) > limit_s:
            raise TimeoutError(f"a step has not ended in {limit_s:g} s (step_timeout_s)")

    def _scrub(self, block: int) -> None:
        self.followers.tell_all(Poison(block))
        self.runner.cache.poison(block)

    def _log_step(self, plan: SchedulerOutput, elapsed_s: float) -> None:
        prefills = [len(row.token_ids) for row in plan.rows if row.is_prefill]
        log.info(
            "step: %d decode rows, %d prefill tokens in %d rows, %d blocks held, %.2f ms",
            *(len(plan.rows) - len(prefills), sum(prefills), len(prefills)),
            *(self.role.pool.held, 1000 * elapsed_s),
        )


def run_as_process(make_rank: Callable[[WorkerSettings], Rank]) -> None:
    """A rank without Ray. The one argument is a file with its WorkerSettings as JSON."""
    if len(sys.argv) != 2:
        sys.exit("usage: python -P -m {prefill,decode} SETTINGS.json")
    logging.basicConfig(level=logging.INFO)
    rank = make_rank(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=WorkerSettings))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: rank.stop())
    try:
        rank.serve()
    except Exception:
        log.exception("failed")
        os._exit(1)
