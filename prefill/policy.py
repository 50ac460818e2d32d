"""How a prefill worker fills a step: with chunks of prompts, the short prompts first."""

from engine.backends.registry import backend_info
from engine.config import EngineSettings
from engine.protocol.messages import AttemptId, Headroom
from engine.scheduling.draft_planner import DraftPlanner
from engine.scheduling.output import SchedulerOutput
from engine.scheduling.policy import chunk_budget
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence


class PrefillPolicy:
    decodes = False

    def __init__(self, settings: EngineSettings) -> None:
        self._max_tokens = settings.max_num_batched_tokens
        self._fill = backend_info(settings.backend).step_costs.prefill_fill
        self.draft_planner = DraftPlanner() if settings.model.drafter else None

    def admit(self, scheduler: Scheduler) -> None:
        """Admits nothing early, so that a prompt can reuse what the one before it caches."""

    def choose(self, scheduler: Scheduler) -> list[tuple[Sequence, int]]:
        chosen, scheduled, is_admitting = [], 0, True
        sequences = [*scheduler.running.values(), *scheduler.waiting.values()]
        for sequence in scheduler.short_first(sequences):
            budget = chunk_budget(self._max_tokens, scheduled, self.decodes, self._fill)
            if budget <= 0:
                break
            if scheduler.is_held_back(sequence):
                continue
            if sequence.key in scheduler.waiting:
                # No prompt passes one that lacks blocks, or small ones could keep it out forever.
                is_admitting = is_admitting and scheduler.allocate(sequence, sequence.prefill_end)
                if not is_admitting or scheduler.is_held_back(sequence):
                    continue
            left = sequence.prefill_end - sequence.num_computed_tokens
            count = sequence.fit_chunk(min(left, budget))
            chosen.append((sequence, count))
            scheduled += count
        return chosen

    def forget(self, key: AttemptId) -> None:
        """Does nothing, since this policy keeps nothing for a sequence."""

    def on_step_timed(self, output: SchedulerOutput, elapsed_s: float) -> None:
        """Does nothing, since its chunks have a fixed size."""

    def headroom(self, scheduler: Scheduler) -> Headroom:
        return Headroom()


class PoolingPolicy(PrefillPolicy):
    """An encoder's tokens see those after them, so a step takes only whole prompts."""

    def choose(self, scheduler: Scheduler) -> list[tuple[Sequence, int]]:
        chosen: list[tuple[Sequence, int]] = []
        budget = self._max_tokens
        for sequence in scheduler.short_first(scheduler.waiting.values()):
            count = sequence.prefill_end
            # A prompt that is longer than the limit gets a step of its own.
            if (chosen and count > budget) or not scheduler.allocate(sequence, count):
                break
            chosen.append((sequence, count))
            budget -= count
        return chosen
