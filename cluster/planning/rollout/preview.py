"""What `cluster apply` would do, worked out before anything changes."""

import msgspec

from cluster.planning.changes import Comparison
from cluster.planning.rollout.step import Step
from engine.protocol.messages import Role


class Preview(msgspec.Struct, frozen=True):
    comparison: Comparison
    replicas_before: dict[Role, int]
    replicas_after: dict[Role, int]
    steps: tuple[Step, ...] = ()  # There are none unless all workers are replaced.
    obstacle: str = ""  # It says why there is no room for the change.

    @property
    def is_new_model(self) -> bool:
        return self.comparison.needs_new_model_version

    @property
    def pauses(self) -> bool:
        """Whether every old worker stops before a new one starts."""
        return bool(self.steps) and len(self.steps[0].stop) == sum(self.replicas_before.values())

    def lines(self) -> list[str]:
        """Returns what happens to the workers, in sentences. They leave out the obstacle."""
        if self.obstacle:
            return []
        after = describe_replicas(self.replicas_after)
        if not self.steps:
            if self.replicas_after == self.replicas_before:
                return ["No worker is restarted."]
            return [f"The cluster is scaled to {after}. The others keep running."]
        if self.pauses:
            how = "All old workers stop first, and requests wait until the new ones serve."
        elif self.steps[0].stop:
            how = f"That takes {len(self.steps)} steps, and each stops old workers first."
        elif len(self.steps) > 1:
            first = len(self.steps[0].start)
            how = f"There is room for {first} at first, so that takes {len(self.steps)} steps."
        else:
            how = "There is room to start them all before an old one stops."
        answers = "end on the old model" if self.is_new_model else "move to the new workers"
        return [f"All workers are replaced, by {after}. {how}", f"Running answers {answers}."]


def describe_replicas(replicas: dict[Role, int]) -> str:
    prefill, decode = replicas["prefill"], replicas["decode"]
    if not decode:
        return f"{prefill} prefill worker{'s' if prefill > 1 else ''}"
    return f"{prefill} prefill and {decode} decode worker{'s' if decode > 1 else ''}"
