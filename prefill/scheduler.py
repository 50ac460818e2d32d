"""Prefill in chunks, short prompts first. A sequence keeps its blocks until its handoff ends."""

from engine.protocol.messages import Token
from engine.scheduling.scheduler import Scheduler, Sequence


class PrefillScheduler(Scheduler):
    def _choose(self) -> list[tuple[Sequence, int]]:
        chosen: list[tuple[Sequence, int]] = []
        budget = room = self._settings.max_num_batched_tokens
        admitting = True
        for sequence in self._short_first([*self.running.values(), *self.waiting.values()]):
            if self._is_paused(sequence):
                continue
            # As late as possible: a prompt may start with what the one before is about to cache.
            if sequence.key in self.waiting:
                # None passes one that lacks blocks, or small prompts could keep it out forever.
                admitting = admitting and self._admit(sequence, sequence.prefill_end)
                if not admitting or self._is_paused(sequence):
                    continue
            count = min(sequence.prefill_end - sequence.planned, room)
            chosen.append((sequence, count))
            # A first token now waits for this step, so more is added only while the step is too
            # small to be worth its reading of the weights.
            room = budget // 4 - sum(count for _, count in chosen)
            if room <= 0:
                break
        return chosen

    def _is_paused(self, sequence: Sequence) -> bool:
        """Whether the steps must pass it by for now."""
        return False

    def _append(self, sequence: Sequence, token: Token) -> None:
        super()._append(sequence, token)
        if not sequence.remote_kv:
            self.end(sequence.key)
