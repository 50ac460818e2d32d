"""The interface of a drafter, and the table of them.

These drafters run on the host and see only token ids, as n-gram and suffix matching do. A new one
is one file and one row here. A drafter with a model would also need a place in the model runner.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Protocol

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
DRAFTERS: Mapping[str, Callable[[list[int]], Drafter]] = MappingProxyType({"suffix": SuffixDrafter})
