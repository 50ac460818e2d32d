"""Continuous batching: every decoding sequence gets a token each step, and prefill gets the rest.

When blocks run out, the youngest sequence goes back to the router. Its resume record is prefilled
again by a prefill worker, so the recompute does not stall the others.
"""

from msgspec.structs import replace

from engine.messages import AttemptId, Returned, Token
from engine.scheduler import Scheduler, Sequence


class DecodeScheduler(Scheduler):
    def admit(self) -> list[Sequence]:
        """Reserves blocks for the waiting sequences, and returns those that got them."""
        admitted = []
        for sequence in list(self.waiting.values()):
            if self._admit(sequence, sequence.prefill_end + 1):
                admitted.append(sequence)
            elif self._leaving:
                break  # Blocks come free when the step or copy in flight ends.
            else:
                self._preempt(sequence)
        return admitted

    def join(self, key: AttemptId, first: Token) -> None:
        """A sequence's whole KV cache has arrived: it decodes from the next step on."""
        sequence = self.running[key]
        sequence.hands_over = False
        sequence.planned = sequence.prefill_end
        self._publish(sequence, sequence.prefill_end)
        position = sequence.output_position(sequence.prefill_end)
        reason = sequence.record.finish_reason(position, first.token_id)
        self._append(sequence, replace(first, key=key, position=position, finish_reason=reason))

    def _computes_prompt(self, sequence: Sequence) -> bool:
        return not sequence.hands_over

    def _choose(self) -> list[tuple[Sequence, int]]:
        chosen = [
            (sequence, 1)
            for sequence in list(self.running.values())
            if self._decodes(sequence) and self._grow(sequence)
        ]
        room = self._settings.max_num_batched_tokens - len(chosen)
        for sequence in self._short_first(s for s in self.running.values() if not s.hands_over):
            if (count := min(sequence.prefill_end - sequence.planned, room)) > 0:
                chosen.append((sequence, count))
                room -= count
        return chosen

    def _decodes(self, sequence: Sequence) -> bool:
        return (
            sequence.key in self.running
            and sequence.planned >= sequence.prefill_end
            and not sequence.lacks_guide
            and sequence.output_position(sequence.planned + 1) < sequence.record.params.max_tokens
        )

    def _grow(self, sequence: Sequence) -> bool:
        """Finds a slot for one more token. False if the sequence must sit this step out."""
        while len(sequence.blocks) * self._capacity.block_size <= sequence.planned:
            if claimed := self._pool.claim(1):
                sequence.blocks += tuple(claimed[0])
            elif self._leaving:
                return False
            else:
                youngest = next(reversed(self.running.values()))
                self._preempt(youngest)
                if youngest is sequence:
                    return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._counters.preemptions += 1
        self.give_back(Returned(sequence.key, "preempted"))
