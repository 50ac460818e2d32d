"""The scheduler's side of a drafter that has a model. engine/runner/draft_runner.py runs it."""

from engine.scheduling.kv.manager import KVCacheManager
from engine.scheduling.output import Draft, Drafting, Row, SchedulerOutput
from engine.scheduling.sequence import Sequence

Step = list[tuple[Sequence, Row]]


class DraftPlanner:
    """As it stands, this serves prefill: every step writes the drafter's KV, and none drafts."""

    def plan(self, step: Step) -> Drafting | None:
        """Returns what the drafter does after these rows, or None if it sits the step out."""
        next_ids = [
            sequence.tokens[row.end] if row.samples is None else 0 for sequence, row in step
        ]
        return Drafting(next_ids)

    def record(self, kv: KVCacheManager, sequence: Sequence, row: Row, draft: Draft) -> None:
        """Takes the draft that follows a running sequence's row, once that row is recorded."""

    def on_step_timed(
        self, output: SchedulerOutput, other_rows: int, target_s: float, draft_s: float
    ) -> None:
        """Hears how a step's time was divided between the model and the drafter."""
