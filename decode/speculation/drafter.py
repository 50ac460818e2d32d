"""The interface of a drafter, and the table of them.

Suffix matching runs on the host and sees only token ids. Another of its kind is one file and one
row here. The others have a model in engine/models/drafters, which runs at the end of a step.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Protocol

from decode.speculation.model_drafter import ModelDrafter
from decode.speculation.suffix import SuffixDrafter


class Drafter(Protocol):
    """Proposes draft tokens for one sequence. It is made with that sequence's own list of tokens.

    It only proposes. budget.py decides which proposals a step takes, and the scheduler verifies.
    """

    @property
    def chance(self) -> float:
        """Gives the chance that its next draft token is right."""

    def index(self, most: int) -> int:
        """Reads up to `most` of the tokens that are new to it, and returns how many it read."""

    def catch_up(self) -> bool:
        """Prepares to propose after the last token. Returns False while it has more to read."""

    def propose(self, count: int) -> tuple[list[int], list[float]]:
        """Returns draft tokens, or none, each with its chance if those before it are right."""


# The keys are the values of `speculative_config.method`.
DRAFTERS: Mapping[str, Callable[[list[int]], Drafter]] = MappingProxyType(
    {"suffix": SuffixDrafter, **dict.fromkeys(("mtp", "eagle3", "draft_model"), ModelDrafter)}
)
