"""Lets sequences with slow grammar masks take turns, so that they do not slow every step."""

from engine.protocol.messages import AttemptId
from engine.scheduling.sequence import Sequence

_MASKS_A_STEP_S = 0.03


class MaskBudget:
    def __init__(self) -> None:
        self._steps_missed: dict[AttemptId, int] = {}

    def choose(self, sequences: list[Sequence]) -> list[Sequence]:
        """Returns those that join the next step. A mask is taken to cost what the last one did.

        The cheapest go first, and a sequence counts as cheaper for each step that it has missed.
        """
        costs_s = {s.key: s.matcher.mask_s for s in sequences if s.matcher}
        missed, self._steps_missed, spent_s = self._steps_missed, {}, 0.0
        for key in sorted(costs_s, key=lambda key: costs_s[key] / (1 + missed.get(key, 0))):
            if spent_s < _MASKS_A_STEP_S:
                spent_s += costs_s[key]
            else:
                self._steps_missed[key] = 1 + missed.get(key, 0)
        if not self._steps_missed:
            return sequences
        return [sequence for sequence in sequences if sequence.key not in self._steps_missed]
