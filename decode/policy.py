"""How a decode worker fills a step: every decoding sequence gets a token, and prompts the rest.

When blocks run out, the youngest sequence goes back to the router, and those of bulk requests go
first. Its resume record is prefilled again by a prefill worker, so the recompute does not stall the
others.
"""

from decode.speculation.budget import Speculation
from decode.turns import Turns
from engine.config import EngineSettings
from engine.protocol.messages import AttemptId, Returned
from engine.scheduling.policy import chunk_budget
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence


class DecodePolicy:
    decodes = True

    def __init__(self, settings: EngineSettings) -> None:
        self._max_tokens = settings.max_num_batched_tokens
        self._block_size = settings.capacity.block_size
        self._turns = Turns(settings)
        self.speculation = Speculation(settings) if settings.speculative_tokens else None

    def admit(self, scheduler: Scheduler) -> None:
        """Reserves blocks at once, so that a KV cache has somewhere to land."""
        for sequence in list(scheduler.waiting.values()):
            is_admitted = scheduler.allocate(sequence, sequence.prefill_end + 1)
            if not is_admitted and not scheduler.expects_blocks():
                _preempt(scheduler, sequence)

    def choose(self, scheduler: Scheduler) -> list[tuple[Sequence, int]]:
        decoding, is_short_of_blocks = [], bool(scheduler.waiting)
        for sequence in list(scheduler.running.values()):
            # An older sequence may just have preempted this one.
            if sequence.key in scheduler.running and self._wants_token(sequence):
                has_slot = sequence.num_computed_tokens < len(sequence.blocks) * self._block_size
                if has_slot or _grow(scheduler, sequence):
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
                _add_drafts(scheduler, self.speculation, decoding)
        return [(sequence, 1) for sequence in decoding] + chunks

    def forget(self, key: AttemptId) -> None:
        if self.speculation:
            self.speculation.forget(key)

    def _wants_token(self, sequence: Sequence) -> bool:
        return (
            sequence.num_computed_tokens >= sequence.prefill_end
            and not sequence.awaits_grammar
            and sequence.output_position(sequence.num_computed_tokens + 1)
            < sequence.record.params.max_tokens
            and not (self.speculation and self.speculation.expects_rejection(sequence))
        )

    def _chunks(self, scheduler: Scheduler, decoding: list[Sequence]) -> list[tuple[Sequence, int]]:
        chunks, scheduled = [], len(decoding)
        bulk_left = self._turns.bulk_prompt_tokens(decoding)
        local = (sequence for sequence in scheduler.running.values() if not sequence.remote_kv)
        for sequence in scheduler.short_first(local):
            budget = chunk_budget(self._max_tokens, scheduled, self.decodes)
            count = min(sequence.prefill_end - sequence.num_computed_tokens, budget)
            if sequence.record.is_bulk:
                count = int(min(count, bulk_left))
                bulk_left -= count
            if count > 0:
                chunks.append((sequence, count))
                scheduled += count
        return chunks


def _grow(scheduler: Scheduler, sequence: Sequence) -> bool:
    """Finds a slot for one more token. Returns False if the sequence must sit this step out."""
    while not scheduler.extend(sequence, sequence.num_computed_tokens + 1):
        if scheduler.expects_blocks():
            return False
        # The oldest sequence goes last even if it is bulk, so that one always gets to its end.
        oldest, *others = scheduler.running.values()
        victim = max(reversed(others), key=lambda other: other.record.is_bulk, default=oldest)
        _preempt(scheduler, victim)
        if victim is sequence:
            return False
    return True


def _preempt(scheduler: Scheduler, sequence: Sequence) -> None:
    scheduler.counters.preemptions += 1
    scheduler.abort(Returned(sequence.key, "preempted"))


def _add_drafts(scheduler: Scheduler, speculation: Speculation, sequences: list[Sequence]) -> None:
    # Drafts borrow a block only while each sequence could still have one more of its own.
    spare = scheduler.pool.size - scheduler.pool.held - len(scheduler.running)
    may_borrow = spare >= len(sequences) * scheduler.capacity.blocks_for(speculation.longest)
    for sequence, draft in speculation.drafts(sequences, may_borrow):
        sequence.draft = draft
        scheduler.counters.spec_draft_tokens += len(draft)
        has_blocks = scheduler.extend(sequence, sequence.num_computed_tokens + 1 + len(draft))
        assert has_blocks
