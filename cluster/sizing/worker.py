"""A simulated worker, which keeps a real block pool but only counts tokens and lets time pass.

It shares the scheduler's rules for prompt order, chunk size and offloaded prompts. The scheduler
itself handles every token of every step, which would take minutes for a trace, so here a run of
equal decode steps is one event.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from cluster.sizing.costs import Costs
from cluster.sizing.hardware import Clock, Device, Job
from decode.gap_budget import GapBudget
from decode.offloaded import OffloadedPrompts
from engine.backends.info import GPU_STEP_COSTS, StepCosts
from engine.config import Slo
from engine.protocol.messages import (
    AttemptId,
    Counters,
    FinishReason,
    Headroom,
    Report,
    ResumeRecord,
    Returned,
    Token,
)
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.policy import (
    PendingPrompt,
    PrefillSpeed,
    chunk_budget,
    prompt_order,
    times_prefill,
)

# The tokens of a run take their blocks, and reach the dispatcher, only when the run ends.
_LONGEST_RUN_STEPS = 32


@dataclass(eq=False, slots=True)
class Attempt:
    key: AttemptId
    record: ResumeRecord
    hashes: list[bytes]
    remote_kv: bool  # Its KV cache is yet to be sent, or yet to arrive.
    tokens: int  # This counts the prompt and the output so far.
    prefill_end: int
    handoff_s: float | None = None  # It is set for an offloaded prompt.
    arrived: int = 0
    admitted_at: float = 0.0
    blocks: list[int] = field(default_factory=list)
    cached: int = 0
    computed: int = 0

    @property
    def prompt_left(self) -> int:
        return self.prefill_end - self.computed

    @property
    def tokens_left(self) -> int:
        return len(self.record.prompt_ids) + self.record.params.max_tokens - self.tokens


class Listener(Protocol):
    def on_tokens(self, worker: "Worker", tokens: list[Token], times_s: Sequence[float]) -> None:
        """Each sequence has one token for each of the times."""

    def on_returned(self, worker: "Worker", returned: Returned) -> None: ...

    def on_prefilled(self, worker: "Worker", attempt: Attempt, first: Token) -> None:
        """A prefill worker has finished a prompt that it hands off."""


class Worker:
    def __init__(
        self,
        name: str,
        decodes: bool,
        costs: Costs,
        block_size: int,
        clock: Clock,
        device: Device,
        listener: Listener,
        slo: Slo,
        borrows_cores: bool,
    ) -> None:
        self.name, self.decodes = name, decodes
        self._slo, self._borrows_cores = slo, borrows_cores
        self._speed, self._offloaded = PrefillSpeed(slo.ttft), OffloadedPrompts()
        hints = StepCosts() if costs.unit == "core" else GPU_STEP_COSTS
        self._gaps, self._fill = GapBudget(slo.itl, hints.free_tokens), hints.prefill_fill
        self._gaps.add_step(1, 0, costs.decode.curve.at(1))  # This stands for its canary.
        self._own = costs.decode if decodes else costs.prefill
        self._costs, self._clock, self.device, self._listener = costs, clock, device, listener
        self.capacity = self._own.capacity(block_size)
        self.pool = BlockPool(self.capacity.blocks)
        self.counters = Counters()
        self._waiting: dict[AttemptId, Attempt] = {}
        self.running: dict[AttemptId, Attempt] = {}
        self._prefill_steps: list[tuple[int, float]] = []
        self._decode_steps: list[tuple[int, float]] = []
        self._last_tokens_left = 0  # See `prompt_order`.
        self._job: Job | None = None
        self._steps, self._step_s = 0, 0.0  # The job is a run of this many equal steps.

    def report(self, is_first: bool = False) -> Report:
        prefill_steps, self._prefill_steps = self._prefill_steps, []
        decode_steps, self._decode_steps = self._decode_steps, []
        is_whole = is_first and self._costs.reuses_prefixes
        return Report(
            self.name,
            self.capacity,
            self.counters,
            chunk_tokens=self._own.max_num_batched_tokens,
            headroom=self._headroom(),
            cache=self.pool.contents() if is_whole else self.pool.changes(),
            prefill_steps=prefill_steps,
            decode_steps=decode_steps,
        )

    def add(self, attempt: Attempt) -> None:
        attempt.arrived = self.counters.prefill_tokens
        self._waiting[attempt.key] = attempt
        if self.decodes and not self._admit(attempt, attempt.tokens + 1):
            self._preempt(attempt)
        elif attempt.handoff_s is not None:
            self._offloaded.add(attempt.key, attempt.prompt_left, attempt.handoff_s)
        if not (self.decodes and attempt.remote_kv):
            self._wake()

    def end(self, key: AttemptId) -> None:
        self._waiting.pop(key, None)
        self._offloaded.forget(key)
        if attempt := self.running.pop(key, None):
            self.pool.free(attempt.blocks)
            if self._waiting:
                self._wake()

    def join(self, first: Token) -> None:
        """Starts to decode an attempt whose KV cache has arrived."""
        attempt = self.running[first.key]
        attempt.remote_kv = False
        self._computed(attempt, attempt.prefill_end)
        attempt.tokens += 1
        self._listener.on_tokens(self, [first], [self._clock.now])
        self._wake()

    def _has_answers(self) -> bool:
        return any(a.remote_kv or not a.prompt_left for a in self.running.values())

    def _headroom(self) -> Headroom:
        if not self.decodes:
            return Headroom()
        rows = sum(not attempt.prompt_left for attempt in self.running.values())
        return self._gaps.headroom(rows, self._has_answers())

    def _wake(self) -> None:
        if not self._job:
            self._step()
        elif self._steps > 1:
            self._steps -= self.device.cut(self._job, self._step_s)

    def _step(self) -> None:
        rows = [a for a in self.running.values() if self.decodes and a.computed >= a.prefill_end]
        rows = [a for a in rows if a.key in self.running and self._grow(a)]
        chunks = self._chunks(len(rows))
        if not rows and not chunks:
            return
        decode, prefill = self._costs.decode, self._costs.prefill
        step_s = decode.curve.at(len(rows)) if rows else 0
        size, self._steps = len(rows) + sum(count for _, count in chunks), 1
        if chunks:
            self._last_tokens_left = chunks[0][0].prefill_end - chunks[0][0].computed
            slowdown = prefill.units / self._own.units
            pairs = sum(attempt.computed * count for attempt, count in chunks)
            step_s = max(step_s, slowdown * prefill.curve.at(size))
            step_s += slowdown * prefill.curve.context_s * pairs
        else:
            self._steps = min(_LONGEST_RUN_STEPS, *(a.tokens_left for a in rows))
        self._step_s = step_s + decode.curve.context_s * sum(a.tokens for a in rows)
        started_at = self._clock.now

        def ended() -> None:
            elapsed_s = self._clock.now - started_at
            self._note_time(len(rows), size - len(rows), elapsed_s)
            self._record(rows, chunks, started_at)
            self._job = None
            self._step()

        has_priority = self.decodes and self._costs.unit == "core"
        # A decode step waits for memory, and how much further cores help with that is not known.
        may_borrow = self._borrows_cores and not rows
        self._job = Job(
            self._steps * self._step_s, self._own.units, has_priority, ended, may_borrow
        )
        self.device.start(self._job)

    def _note_time(self, rows: int, prompt_tokens: int, elapsed_s: float) -> None:
        size, step_s = rows + prompt_tokens, elapsed_s / self._steps
        if not prompt_tokens:
            self._decode_steps.append((size, step_s))
        elif times_prefill(size, prompt_tokens, self._own.max_num_batched_tokens):
            self._prefill_steps.append((size, step_s))
        self._speed.add_step(prompt_tokens, step_s)
        if self.decodes:
            self._gaps.add_step(rows, prompt_tokens, step_s)
            self._offloaded.add_step(elapsed_s)

    def _chunks(self, rows: int) -> list[tuple[Attempt, int]]:
        def pending(attempt: Attempt) -> PendingPrompt:
            done = attempt.computed
            if attempt.key in self._waiting:
                done = len(self.pool.find(self._reusable(attempt))) * self.capacity.block_size
            is_resumed = bool(attempt.record.output_ids)
            return PendingPrompt(attempt.arrived, attempt.prefill_end - done, 1, is_resumed)

        prompts = [
            attempt
            for attempt in (*self.running.values(), *self._waiting.values())
            if attempt.computed < attempt.prefill_end and not (self.decodes and attempt.remote_kv)
        ]
        if not prompts:
            return []
        prefilled, ttft_tokens = self.counters.prefill_tokens, self._speed.ttft_tokens
        order = prompt_order(
            [*map(pending, prompts)], self._last_tokens_left, prefilled, ttft_tokens
        )
        prompts, within_gap = [prompts[index] for index in order], math.inf
        if self.decodes and (self._offloaded or self._slo.itl) and self._has_answers():
            within_gap, lefts = (
                self._gaps.prompt_tokens(rows),
                [(a.key, a.prompt_left) for a in prompts],
            )
            for key in self._offloaded.to_return(lefts, self._gaps.prompt_tokens_per_s(rows)):
                self.end(key)
                self._listener.on_returned(self, Returned(key, "gap_limit"))
            prompts = [attempt for attempt in prompts if attempt.key in self.running]
        chunks: list[tuple[Attempt, int]] = []
        scheduled, is_admitting = rows, True
        for attempt in prompts:
            budget = chunk_budget(
                self._own.max_num_batched_tokens, scheduled, self.decodes, self._fill
            )
            if budget <= 0:
                break
            if attempt.key in self._waiting:
                # Once a prompt finds no blocks, no later prompt is admitted ahead of it.
                is_admitting = is_admitting and self._admit(attempt, attempt.prefill_end)
                if not is_admitting:
                    continue
            count, is_offloaded = min(attempt.prompt_left, budget), attempt.key in self._offloaded
            if is_offloaded or self._slo.itl:
                count = self._gaps.cut(count, within_gap, rows, scheduled - rows, is_offloaded)
            if count:
                chunks.append((attempt, count))
                scheduled += count
        return chunks

    def _record(
        self, rows: list[Attempt], chunks: list[tuple[Attempt, int]], started_at: float
    ) -> None:
        steps, now = self._steps, self._clock.now
        tokens = [t for a in rows if a.key in self.running for t in self._sample(a, steps)]
        for attempt, count in chunks:
            self.counters.prefill_tokens += count
            if attempt.handoff_s is not None:
                self.counters.offloaded_tokens += count
            if attempt.key in self.running:
                self._computed(attempt, attempt.computed + count)
                if attempt.computed == attempt.prefill_end:
                    tokens += self._sample(attempt, 1)
                    if attempt.remote_kv:
                        self._listener.on_prefilled(self, attempt, tokens[-1])
        if tokens:
            times_s = [now - (now - started_at) * left / steps for left in reversed(range(steps))]
            self._listener.on_tokens(self, tokens, times_s)

    def _sample(self, attempt: Attempt, count: int) -> list[Token]:
        key, first = attempt.key, attempt.tokens - len(attempt.record.prompt_ids)
        attempt.tokens += count
        tokens = [Token(key, position, 0) for position in range(first, first + count - 1)]
        reason: FinishReason | None = None if attempt.tokens_left else "length"
        return [*tokens, Token(key, first + count - 1, 0, reason, attempt.cached)]

    def _reusable(self, attempt: Attempt) -> list[bytes]:
        return attempt.hashes[: (attempt.prefill_end - 1) // self.capacity.block_size]

    def _admit(self, attempt: Attempt, tokens: int) -> bool:
        allocated = self.pool.allocate(self.capacity.blocks_for(tokens), self._reusable(attempt))
        if allocated:
            attempt.blocks, hits = allocated
            attempt.cached = attempt.computed = hits * self.capacity.block_size
            attempt.admitted_at = self._clock.now
            self.running[attempt.key] = self._waiting.pop(attempt.key)
        return bool(allocated)

    def _computed(self, attempt: Attempt, end: int) -> None:
        size = self.capacity.block_size
        for index in range(attempt.computed // size, min(end // size, len(attempt.hashes))):
            self.pool.cache_block(attempt.blocks[index], attempt.hashes[index])
        attempt.computed = end

    def _grow(self, attempt: Attempt) -> bool:
        while len(attempt.blocks) * self.capacity.block_size < attempt.tokens:
            if allocated := self.pool.allocate(1):
                attempt.blocks += allocated[0]
            else:
                self._preempt(youngest := next(reversed(self.running.values())))
                if youngest is attempt:
                    return False
        return True

    def _preempt(self, attempt: Attempt) -> None:
        self.counters.preemptions += 1
        self.end(attempt.key)
        self._listener.on_returned(self, Returned(attempt.key, "preempted"))
