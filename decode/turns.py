"""Lets costly sequences take turns, so that one client's requests do not slow every step."""

import math

from engine.backends.registry import backend_info
from engine.config import EngineSettings
from engine.protocol.messages import AttemptId
from engine.scheduling.sequence import Sequence

_MASKS_A_STEP_S = 0.03
# Beside other requests, the choices of bulk requests may make a step this many times as long.
_BULK_SLOWDOWN = 4


class Turns:
    def __init__(self, settings: EngineSettings) -> None:
        costs = backend_info(settings.backend).step_costs
        self._bulk_rows = _BULK_SLOWDOWN * costs.free_tokens
        self._masks, self._bulk = _Budget(), _Budget()

    def choose(self, sequences: list[Sequence]) -> list[Sequence]:
        """Returns those that join the next step. A mask is taken to cost what the last one did."""
        bulk = {s.key: 1.0 for s in sequences if s.record.is_bulk}
        if others := len(sequences) - len(bulk):
            sequences = self._bulk.choose(sequences, bulk, max(self._bulk_rows, others))
        masks_s = {s.key: s.matcher.mask_s for s in sequences if s.matcher}
        return self._masks.choose(sequences, masks_s, _MASKS_A_STEP_S)

    def bulk_prompt_tokens(self, decoding: list[Sequence]) -> float:
        """Returns how many tokens of bulk requests' prompts may join these sequences' step."""
        return math.inf if all(s.record.is_bulk for s in decoding) else self._bulk_rows


class _Budget:
    def __init__(self) -> None:
        self._steps_missed: dict[AttemptId, int] = {}

    def choose(
        self, sequences: list[Sequence], costs: dict[AttemptId, float], budget: float
    ) -> list[Sequence]:
        """The cheapest go first, and one counts as cheaper for each step that it has missed."""
        missed, self._steps_missed, spent = self._steps_missed, {}, 0.0
        for key in sorted(costs, key=lambda key: costs[key] / (1 + missed.get(key, 0))):
            if spent < budget:
                spent += costs[key]
            else:
                self._steps_missed[key] = 1 + missed.get(key, 0)
        if not self._steps_missed:
            return sequences
        return [sequence for sequence in sequences if sequence.key not in self._steps_missed]
