"""Decides which draft tokens are worth their place in a step.

A step takes its rows' likeliest draft tokens for as long as they raise the tokens that it can
expect in its time. So doubtful ones go first as a batch grows, and a full batch has none.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator

from decode.buckets import Buckets
from decode.speculation.costs import SpeculationCosts
from decode.speculation.drafter import DRAFTERS, Drafter
from engine.backends.registry import backend_info
from engine.config import EngineSettings
from engine.protocol.messages import AttemptId
from engine.scheduling.sequence import Sequence

# All rows share this limit, so that a long prompt is indexed over many steps and holds none up.
_INDEXED_A_STEP = 1024
# So many rows without a good match are searched. More take turns, to spare the host's time.
_SEARCHED_A_STEP = 8
# The chances and the costs are estimates, so a smaller gain is not worth trying for.
_LEAST_GAIN = 1.02
# No draft token is taken to be surer than this, so a batch that needs more is not searched at all.
_HIGHEST_CHANCE = 0.97

StepTime = Callable[[int], float]  # It estimates a step's time from its tokens, in any unit.


def _free_tokens(settings: EngineSettings) -> float:
    costs = backend_info(settings.backend).step_costs
    # With experts, a further token brings the weights of further experts.
    return costs.free_moe_tokens if settings.model.is_moe else costs.free_tokens


class Speculation:
    """In lockstep, a step's graph must also hold the `other_rows` of the busiest other group."""

    def __init__(self, settings: EngineSettings) -> None:
        self.longest = settings.speculative_tokens
        self._settings = settings
        self._buckets = Buckets(settings, settings.capture_sizes)
        self.costs = SpeculationCosts(_free_tokens(settings))
        # With a drafter's model, no step is planned on the assumption that a draft is accepted.
        self._assumes_drafts = settings.async_scheduling and not settings.model.drafter
        self._skips_padding = backend_info(settings.backend).step_costs.skips_padding
        self._make_drafter = DRAFTERS[settings.speculative_method]
        self._drafters: dict[AttemptId, Drafter] = {}
        self._steps = 0

    def forget(self, key: AttemptId) -> None:
        self._drafters.pop(key, None)

    def drafter(self, sequence: Sequence) -> Drafter:
        if (drafter := self._drafters.get(sequence.key)) is None:
            drafter = self._drafters[sequence.key] = self._make_drafter(sequence.tokens)
        return drafter

    def best_passes(self, rows: int, other_rows: int, chance: float) -> int:
        """Returns how many tokens a drafter's model should draft for each of so many rows."""
        if (plain_cost := self._cost(rows, rows, other_rows, self.costs.step)) is None:
            return 0
        best, best_rate, expected = 0, _LEAST_GAIN / plain_cost, 1.0
        for passes in range(
            1, min(self.longest, self._settings.max_verified_tokens // rows - 1) + 1
        ):
            expected += chance**passes
            if cost := self._cost(rows, rows * (1 + passes), other_rows, self.costs.step):
                rate = expected / (cost + passes * self.costs.draft_pass(rows))
                if rate > best_rate:
                    best, best_rate = passes, rate
        return best

    def paid_tokens(self, rows: int, tokens: int, other_rows: int) -> int | None:
        """Returns None for a step that would miss the graphs, which no draft makes up for."""
        if not self._buckets.all:
            return tokens
        others = [(other_rows, other_rows)] if other_rows else []  # They may have no drafts.
        if (bucket := self._buckets.holding((rows, tokens), *others)) is None:
            return None
        return tokens if self._skips_padding else bucket.tokens

    def expects_rejection(self, sequence: Sequence) -> bool:
        """Returns whether its draft in flight now looks wrong, so a row after it would be void."""
        if not sequence.draft or sequence.num_computed_tokens < len(sequence.tokens):
            return False
        drafter = self._drafters[sequence.key]
        drafter.index(1 + self.longest)
        return not drafter.catch_up() or drafter.propose(len(sequence.draft))[0] != sequence.draft

    def drafts(
        self,
        sequences: list[Sequence],
        other_rows: int,
        may_borrow: bool,
        most_tokens: float,
        step_time: StepTime,
    ) -> list[tuple[Sequence, list[int]]]:
        """Chooses drafts for these decode rows. Without `may_borrow`, they stay in their blocks."""
        rows = len(sequences)
        spare = int(
            min(self._settings.max_verified_tokens - rows, rows * self.longest, most_tokens)
        )
        plain_cost = self._cost(rows, rows, other_rows, step_time)
        if plain_cost is None or spare <= 0:
            return []
        least_chance = rows * (step_time(rows + 1) / step_time(rows) - 1)
        if least_chance >= _HIGHEST_CHANCE / _LEAST_GAIN:
            return []
        proposed, offers = {}, []
        for row, drafter in self._promising(sequences, least_chance):
            proposed[row], chances = self._longest_draft(sequences[row], drafter, may_borrow)
            offers += [(*offer, row) for offer in self._offers(chances, least_chance)]
        # The sort is stable, so a row's draft tokens stay in their order.
        offers.sort(key=operator.itemgetter(0), reverse=True)
        expected, best_rate, taken = float(rows), _LEAST_GAIN * rows / plain_cost, 0
        for count, (_, gain, _) in enumerate(offers[:spare], 1):
            expected += gain
            cost = self._cost(rows, rows + count, other_rows, step_time)
            if cost and expected / cost > best_rate:
                best_rate, taken = expected / cost, count
        lengths = Counter(row for *_, row in offers[:taken])
        return [(sequences[row], proposed[row][:length]) for row, length in lengths.items()]

    def _promising(
        self, sequences: list[Sequence], least_chance: float
    ) -> Iterator[tuple[int, Drafter]]:
        """Yields the rows whose next token can be drafted with more than this chance."""
        self._steps += 1
        period, unindexed = -(-len(sequences) // _SEARCHED_A_STEP), _INDEXED_A_STEP
        for row, sequence in enumerate(sequences):
            drafter = self.drafter(sequence)
            if drafter.chance > least_chance or (row + self._steps) % period == 0:
                # Even with the budget spent, an index keeps pace with its answer.
                unindexed -= drafter.index(max(unindexed, period + self.longest))
                if drafter.catch_up() and drafter.chance > least_chance:
                    yield row, drafter

    def _longest_draft(
        self, sequence: Sequence, drafter: Drafter, may_borrow: bool
    ) -> tuple[list[int], list[float]]:
        """Returns its next row's longest draft, and the chance of reaching each token of that."""
        params, first = sequence.record.params, sequence.num_computed_tokens + 1
        count = min(self.longest, params.max_tokens - 1 - sequence.output_position(first))
        if not may_borrow:
            count = min(count, len(sequence.blocks) * self._settings.capacity.block_size - first)
        if count <= 0 or (sequence.matcher and not sequence.matcher.can_look_ahead):
            return [], []
        in_flight = first - len(sequence.tokens)
        proposed, chances = drafter.propose(in_flight + count)
        draft = [
            *itertools.takewhile(lambda t: t not in params.stop_token_ids, proposed[in_flight:])
        ]
        # The proposals begin with the tokens that steps in flight will decide. If the draft among
        # those is rejected, this row is void whatever we choose, so its chances do not count.
        reached = [*itertools.accumulate(chances[len(sequence.assumes) :], operator.mul)]
        return draft, reached[in_flight - len(sequence.assumes) :][: len(draft)]

    def _offers(self, chances: list[float], least: float) -> list[tuple[float, float]]:
        """Returns each draft token's chance, and what it adds to the step's expected tokens."""
        chances = [chance for chance in chances if chance > least]
        if not self._assumes_drafts:
            return list(zip(chances, chances, strict=True))
        # A rejection also costs the row its next step, which has been planned by then.
        offers = [(now, now - (before - now)) for before, now in itertools.pairwise([1, *chances])]
        return offers if sum(gain for _, gain in offers) > 0 else []

    def _cost(self, rows: int, tokens: int, other_rows: int, step_time: StepTime) -> float | None:
        paid = self.paid_tokens(rows, tokens, other_rows)
        return None if paid is None else step_time(paid)
