"""Continuous batching: every decoding sequence gets a token each step, and prefill gets the rest.

When blocks run out, the youngest sequence goes back to the router. Its resume record is prefilled
again by a prefill worker, so the recompute does not stall the others.

A row may end in a draft, and then gains a token for each guess that equals the sample before it. A
step that is planned while a draft is in flight assumes that all of it holds. If it does not, the
later row is void: its samples are dropped, and its slots are written again.
"""

from msgspec.structs import replace

from decode.speculation.budget import Speculation
from engine.config import EngineSettings
from engine.protocol.messages import AttemptId, Counters, Returned, Token
from engine.scheduling.block_pool import BlockPool
from engine.scheduling.output import Row, StepResult
from engine.scheduling.scheduler import Scheduler, Sequence


class DecodeScheduler(Scheduler):
    def __init__(self, settings: EngineSettings, pool: BlockPool, counters: Counters) -> None:
        super().__init__(settings, pool, counters)
        self._speculation = Speculation(settings) if settings.speculative_tokens else None

    def end(self, key: AttemptId) -> None:
        super().end(key)
        if self._speculation:
            self._speculation.forget(key)

    def admit(self) -> list[Sequence]:
        """Reserves blocks for the waiting sequences, and returns those that got them."""
        admitted = []
        for sequence in list(self.waiting.values()):
            if self._admit(sequence, sequence.prefill_end + 1):
                admitted.append(sequence)
            elif self._expects_blocks():
                break
            else:
                self._preempt(sequence)
        return admitted

    def join(self, key: AttemptId, first: Token) -> None:
        """A sequence's whole KV cache has arrived: it decodes from the next step on."""
        sequence = self.running[key]
        sequence.remote_kv = False
        sequence.planned = sequence.prefill_end
        self._publish(sequence, sequence.prefill_end)
        position = sequence.output_position(sequence.prefill_end)
        reason = sequence.record.finish_reason(position, first.token_id)
        self._append(sequence, replace(first, key=key, position=position, finish_reason=reason))

    def _computes_prompt(self, sequence: Sequence) -> bool:
        return not sequence.remote_kv

    def _choose(self) -> list[tuple[Sequence, int]]:
        chosen, is_short_of_blocks = [], bool(self.waiting)
        for sequence in list(self.running.values()):
            if self._decodes(sequence):
                if self._grow(sequence):
                    chosen.append((sequence, 1))
                else:
                    is_short_of_blocks = True
        decoding = [sequence for sequence, _ in chosen]
        room = self._settings.max_num_batched_tokens - len(chosen)
        for sequence in self._short_first(s for s in self.running.values() if not s.remote_kv):
            if (count := min(sequence.prefill_end - sequence.planned, room)) > 0:
                chosen.append((sequence, count))
                room -= count
        if self._speculation:
            for sequence in decoding:
                is_fed = sequence.planned >= len(sequence.tokens)
                sequence.assumes, sequence.draft = sequence.draft if is_fed else [], []
            # A step with a prompt in it is full already, and replays no graph.
            if decoding and len(decoding) == len(chosen) and not is_short_of_blocks:
                self._draft(self._speculation, decoding)
        return chosen

    def _draft(self, speculation: Speculation, sequences: list[Sequence]) -> None:
        # Drafts borrow a block only while each sequence could still have one more of its own.
        spare = self._capacity.blocks - self._pool.held - len(self.running)
        may_borrow = spare >= len(sequences) * self._capacity.blocks_for(speculation.longest)
        for sequence, draft in speculation.drafts(sequences, may_borrow):
            sequence.draft = draft
            self._counters.spec_draft_tokens += len(draft)
            needed = self._capacity.blocks_for(sequence.planned + 1 + len(draft))
            if needed > len(sequence.blocks):
                claimed = self._pool.claim(needed - len(sequence.blocks))
                assert claimed
                sequence.blocks += tuple(claimed[0])

    def _take(self, sequence: Sequence, row: Row, result: StepResult, first: int) -> None:
        is_void = row.assumes and len(sequence.tokens) <= row.start
        if not is_void:
            super()._take(sequence, row, result, first)
            if row.drafted:
                self._verify(sequence, row, result, first)
        if (row.drafted or is_void) and sequence.key in self.running:
            self._return_borrowed(sequence)

    def _verify(self, sequence: Sequence, row: Row, result: StepResult, first: int) -> None:
        for sample, guess in enumerate(row.draft, first + 1):
            if sequence.key not in self.running:
                return
            # A sample that failed is drawn again by the next row, which reports the failure.
            if guess != sequence.tokens[-1] or result.token_ids[sample] < 0:
                sequence.planned = len(sequence.tokens) - 1
                return
            self._counters.spec_accepted_tokens += 1
            self._publish(sequence, len(sequence.tokens))
            self._append(sequence, self._token(sequence, row, result, sample))

    def _return_borrowed(self, sequence: Sequence) -> None:
        """Frees the blocks that only rejected guesses needed, unless a step still writes there."""
        ends = [row.end for step in self._in_flight for owner, row in step if owner is sequence]
        kept = self._capacity.blocks_for(max([len(sequence.tokens), *ends]))
        self._pool.release(sequence.blocks[kept:])
        sequence.blocks = sequence.blocks[:kept]

    def _expects_blocks(self) -> bool:
        """Whether some may come free when a step or copy in flight ends."""
        rows = (row for step in self._in_flight for _, row in step)
        return bool(self._leaving) or any(row.drafted or row.assumes for row in rows)

    def _decodes(self, sequence: Sequence) -> bool:
        return (
            sequence.key in self.running
            and sequence.planned >= sequence.prefill_end
            and not sequence.lacks_matcher
            and sequence.output_position(sequence.planned + 1) < sequence.record.params.max_tokens
            and not (self._speculation and self._speculation.doubts(sequence))
        )

    def _grow(self, sequence: Sequence) -> bool:
        """Finds a slot for one more token. False if the sequence must sit this step out."""
        while len(sequence.blocks) * self._capacity.block_size <= sequence.planned:
            if claimed := self._pool.claim(1):
                sequence.blocks += tuple(claimed[0])
            elif self._expects_blocks():
                return False
            else:
                youngest = next(reversed(self.running.values()))
                self._preempt(youngest)
                if youngest is sequence:
                    return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._counters.preemptions += 1
        self.abort(Returned(sequence.key, "preempted"))
