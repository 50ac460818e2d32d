"""Prefill in order of arrival, in chunks. A sequence keeps its blocks until its handoff ends."""

from engine.messages import Token
from engine.scheduler import Scheduler, Sequence


class PrefillScheduler(Scheduler):
    def _choose(self) -> list[tuple[Sequence, int]]:
        budget = self._settings.max_num_batched_tokens
        backlog = sum(s.prefill_end - s.planned for s in self.running.values())
        # As late as possible: a prompt may start with what the one before it is about to cache.
        for sequence in list(self.waiting.values()):
            if backlog >= budget or not self._admit(sequence, sequence.prefill_end):
                break
            backlog += sequence.prefill_end - sequence.planned
        return list(self._chunks(list(self.running.values()), budget))

    def _append(self, sequence: Sequence, token_id: int, cached_tokens: int) -> Token:
        token = super()._append(sequence, token_id, cached_tokens)
        if not sequence.hands_over:
            self.end(sequence.key)
        return token
