"""How a decode worker fills a step: every decoding sequence gets a token, and prompts the rest.

When blocks run out, the youngest sequence goes back to the queue, and those of bulk requests go
first. Its resume record is prefilled again by a prefill worker, so the recompute does not stall the
others.

A prompt that was offloaded from the prefill workers gets only as much of a step as the gap limit
allows. With `slo.itl`, that holds for every prompt.
"""

import math

from decode.gap_budget import GapBudget
from decode.offloaded import OffloadedPrompts
from decode.speculation.budget import Speculation, StepTime
from decode.speculation.planner import DecodeDraftPlanner
from decode.turns import Turns
from engine.backends.registry import backend_info
from engine.config import EngineSettings
from engine.protocol.messages import AttemptId, Headroom, Returned
from engine.scheduling.output import SchedulerOutput
from engine.scheduling.policy import chunk_budget
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence


class DecodePolicy:
    decodes = True

    def __init__(self, settings: EngineSettings) -> None:
        self._max_tokens = settings.max_num_batched_tokens
        self._block_size = settings.capacity.block_size
        self._turns = Turns(settings)
        self._limits_every_prompt = settings.slo.itl is not None
        free_tokens = backend_info(settings.backend).step_costs.free_tokens
        self._gaps, self._offloaded = GapBudget(settings.slo.itl, free_tokens), OffloadedPrompts()
        self.speculation = Speculation(settings) if settings.speculative_tokens else None
        self.draft_planner = None
        if self.speculation and settings.model.drafter:
            self.draft_planner = DecodeDraftPlanner(settings, self.speculation)

    def admit(self, scheduler: Scheduler) -> None:
        """Reserves blocks at once, so that a KV cache has somewhere to land."""
        for sequence in list(scheduler.waiting.values()):
            tokens = sequence.prefill_end + 1
            is_admitted = scheduler.allocate(sequence, tokens) or (
                self._free_look_ahead(scheduler) and scheduler.allocate(sequence, tokens)
            )
            if not is_admitted and not scheduler.expects_blocks():
                _preempt(scheduler, sequence)
            elif is_admitted and sequence.handoff_s is not None:
                self._offloaded.add(sequence.key, _tokens_left(sequence), sequence.handoff_s)

    def choose(self, scheduler: Scheduler) -> list[tuple[Sequence, int]]:
        decoding, is_short_of_blocks = [], bool(scheduler.waiting)
        for sequence in list(scheduler.running.values()):
            # An older sequence may just have preempted this one.
            if sequence.key in scheduler.running and self._wants_token(sequence):
                has_slot = sequence.num_computed_tokens < len(sequence.blocks) * self._block_size
                if has_slot or self._grow(scheduler, sequence):
                    decoding.append(sequence)
                else:
                    is_short_of_blocks = True
        # A bulk sequence may have been preempted by a younger one.
        decoding = [sequence for sequence in decoding if sequence.key in scheduler.running]
        decoding = self._turns.choose(decoding)
        chunks = self._chunks(scheduler, decoding)
        if self.speculation:
            for sequence in decoding:
                is_fed = sequence.num_computed_tokens >= len(sequence.tokens)
                sequence.assumes, sequence.draft = sequence.draft if is_fed else [], []
            # A step with a prompt in it is full already, and replays no graph.
            if decoding and not chunks and not is_short_of_blocks:
                planner = self.draft_planner
                step_time = planner.verification_time if planner else self.speculation.costs.step
                _add_drafts(scheduler, self.speculation, decoding, step_time)
        if self.draft_planner:
            self.draft_planner.choose(scheduler, decoding, bool(chunks), is_short_of_blocks)
        return [(sequence, 1) for sequence in decoding] + chunks

    def forget(self, key: AttemptId) -> None:
        self._offloaded.forget(key)
        if self.speculation:
            self.speculation.forget(key)
        if self.draft_planner:
            self.draft_planner.forget(key)

    def on_step_timed(self, output: SchedulerOutput, elapsed_s: float) -> None:
        prompt_tokens = output.prompt_tokens
        self._gaps.add_step(output.tokens - prompt_tokens, prompt_tokens, elapsed_s)
        self._offloaded.add_step(elapsed_s)

    def headroom(self, scheduler: Scheduler) -> Headroom:
        rows = sum(not _tokens_left(sequence) for sequence in scheduler.running.values())
        return self._gaps.headroom(rows, _has_answers(scheduler))

    def _wants_token(self, sequence: Sequence) -> bool:
        return (
            sequence.num_computed_tokens >= sequence.prefill_end
            and not (sequence.awaits_grammar or sequence.awaits_adapter)
            and sequence.output_position(sequence.num_computed_tokens + 1)
            < sequence.record.params.max_tokens
            and not (self.speculation and self.speculation.expects_rejection(sequence))
        )

    def _grow(self, scheduler: Scheduler, sequence: Sequence) -> bool:
        """Finds a slot for one more token. Returns False if the sequence must sit this step out."""
        while not scheduler.extend(sequence, sequence.num_computed_tokens + 1):
            if scheduler.expects_blocks():
                return False
            if self._free_look_ahead(scheduler):
                continue
            # The oldest sequence goes last even if it is bulk, so that one always gets to its end.
            oldest, *others = scheduler.running.values()
            victim = max(reversed(others), key=lambda other: other.record.is_bulk, default=oldest)
            _preempt(scheduler, victim)
            if victim is sequence:
                return False
        return True

    def _free_look_ahead(self, scheduler: Scheduler) -> bool:
        return bool(self.draft_planner and self.draft_planner.free_look_ahead(scheduler))

    def _chunks(self, scheduler: Scheduler, decoding: list[Sequence]) -> list[tuple[Sequence, int]]:
        chunks, scheduled = [], len(decoding)
        bulk_left = self._turns.bulk_prompt_tokens(decoding)
        local = (sequence for sequence in scheduler.running.values() if not sequence.remote_kv)
        prompts, within_gap = scheduler.short_first(local), math.inf
        if prompts and (self._offloaded or self._limits_every_prompt) and _has_answers(scheduler):
            within_gap = self._gaps.prompt_tokens(len(decoding))
            prompts = self._return_slow_prompts(scheduler, prompts, len(decoding))
        for sequence in prompts:
            budget = chunk_budget(self._max_tokens, scheduled, self.decodes)
            count = min(_tokens_left(sequence), budget)
            is_offloaded = sequence.key in self._offloaded
            if is_offloaded or self._limits_every_prompt:
                rows = len(decoding)
                count = self._gaps.cut(count, within_gap, rows, scheduled - rows, is_offloaded)
            if sequence.record.is_bulk:
                count = int(min(count, bulk_left))
                bulk_left -= count
            if count > 0:
                count = sequence.fit_chunk(count)
                chunks.append((sequence, count))
                scheduled += count
        return chunks

    def _return_slow_prompts(
        self, scheduler: Scheduler, prompts: list[Sequence], rows: int
    ) -> list[Sequence]:
        """Returns the prompts that stay."""
        lefts = ((sequence.key, _tokens_left(sequence)) for sequence in prompts)
        for key in self._offloaded.to_return(lefts, self._gaps.prompt_tokens_per_s(rows)):
            scheduler.abort(Returned(key, "gap_limit"))
        return [sequence for sequence in prompts if sequence.key in scheduler.running]


def _tokens_left(sequence: Sequence) -> int:
    return max(sequence.prefill_end - sequence.num_computed_tokens, 0)


def _has_answers(scheduler: Scheduler) -> bool:
    """An answer whose KV cache is on its way counts too, since it may begin at any moment.

    So do those of the groups in lockstep with this one, which wait for its steps.
    """
    own = scheduler.running.values()
    return bool(scheduler.other_rows) or any(s.remote_kv or not _tokens_left(s) for s in own)


def _preempt(scheduler: Scheduler, sequence: Sequence) -> None:
    scheduler.counters.preemptions += 1
    scheduler.abort(Returned(sequence.key, "preempted"))


def _add_drafts(
    scheduler: Scheduler, speculation: Speculation, sequences: list[Sequence], step_time: StepTime
) -> None:
    may_borrow = scheduler.can_lend(len(sequences), speculation.longest)
    other_rows, room = scheduler.other_rows, scheduler.kv.draft_room
    for sequence, draft in speculation.drafts(sequences, other_rows, may_borrow, room, step_time):
        sequence.draft = draft
        scheduler.counters.spec_draft_tokens += len(draft)
        has_blocks = scheduler.extend(sequence, sequence.num_computed_tokens + 1 + len(draft))
        assert has_blocks
