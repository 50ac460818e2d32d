"""Offers the draft that a drafter's model has made on the device, and learns how good those are."""

import bisect
from collections import Counter

# A model's probability for its own draft token is sorted into the classes that these divide.
_EDGES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97)
_GUESS_TRIALS, _MOST_TRIALS = 3, 40  # A class's first guess counts as so many, and its memory too.
_BEST_CHANCE = 0.97
# Without evidence, a draft token is taken to be this likely, as if so many had shown it.
_PRIOR_RATE, _PRIOR_TRIALS = 0.8, 2.0
_KEPT_A_STEP = 0.99


class Acceptance:
    """How often a worker's draft tokens have been right, where those before them were."""

    def __init__(self) -> None:
        self._hits = self._trials = 0.0
        middles = [(low + high) / 2 for low, high in zip((0, *_EDGES), (*_EDGES, 1), strict=True)]
        # A sampled token is right less often than a greedy one of the same probability.
        self._chances = {is_greedy: middles.copy() for is_greedy in (False, True)}
        self._seen = Counter[tuple[bool, int]]()

    @property
    def rate(self) -> float:
        rate = (self._hits + _PRIOR_RATE * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)
        return min(rate, _BEST_CHANCE)

    def chance(self, probability: float, is_greedy: bool) -> float:
        return min(self._chances[is_greedy][bisect.bisect(_EDGES, probability)], _BEST_CHANCE)

    def add(self, probability: float, is_greedy: bool, is_right: bool) -> None:
        chances, kind = self._chances[is_greedy], bisect.bisect(_EDGES, probability)
        self._seen[is_greedy, kind] += 1
        trials = min(_GUESS_TRIALS + self._seen[is_greedy, kind], _MOST_TRIALS)
        chances[kind] += (float(is_right) - chances[kind]) / trials
        self._trials += 1
        if is_right:
            self._hits += 1

    def fade(self) -> None:
        """Comes once a step, so a worker that has stopped drafting tries again after a while."""
        self._hits *= _KEPT_A_STEP
        self._trials *= _KEPT_A_STEP


class ModelDrafter:
    """Holds one sequence's latest draft, which serves only the row that comes next."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._start = 0  # The draft follows so many tokens.
        self._draft: list[int] = []
        self._probabilities: list[float] = []
        self._chances: list[float] = []  # It is empty once the draft is withdrawn.

    @property
    def chance(self) -> float:
        return self._chances[0] if self._chances else 0.0

    def index(self, most: int) -> int:
        return 0

    def catch_up(self) -> bool:
        return True

    def propose(self, count: int) -> tuple[list[int], list[float]]:
        chances = self._chances[:count]
        return self._draft[: len(chances)], chances

    def withdraw(self) -> None:
        self._chances = []

    def replace(
        self, draft: list[int], probabilities: list[float], acceptance: Acceptance, is_greedy: bool
    ) -> None:
        """The old draft is held against the tokens that came, whether or not a step tried it."""
        came = self._tokens[self._start : self._start + len(self._draft)]
        for drafted, token, probability in zip(
            self._draft, came, self._probabilities, strict=False
        ):
            acceptance.add(probability, is_greedy, drafted == token)
            if drafted != token:
                break
        self._start, self._draft, self._probabilities = len(self._tokens), draft, probabilities
        self._chances = [acceptance.chance(probability, is_greedy) for probability in probabilities]
