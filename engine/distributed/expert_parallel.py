"""A rank's part in expert parallelism. The model's layers and its runner share one of these."""

from engine.config import EngineSettings
from engine.distributed.group import Group
from engine.protocol.messages import Counters


class ExpertParallel:
    def __init__(self, settings: EngineSettings, group: Group) -> None:
        self.group, self.eplb = group, settings.replica.eplb
        # Whether every rank's step has the same number of tokens, and is replayed from a graph.
        self.is_bucket = False

    def before_step(self, live_tokens: int, is_bucket: bool) -> None:
        """Comes on the step thread of every rank, before each step and each capture.

        The step's tokens from `live_tokens` on are padding. A dummy step has no live ones.
        """
        self.is_bucket = is_bucket

    def report(self, counters: Counters) -> None:
        """Comes once a second, on the loop's thread."""
