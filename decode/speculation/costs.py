"""What a step costs for its tokens, and what a pass of the drafter's model costs beside it.

A step's time is taken to grow as hypot(free tokens, tokens): flat while it waits for the weights,
and in proportion once it waits for arithmetic. Only ratios of times are learnt, so a longer context
or a busier machine does not make earlier measurements wrong.
"""

import math

_LEARNING_RATE = 0.1
_LARGEST_ERROR = 0.2  # A step that something else has held up must not count for much.
_FREE_TOKENS_RANGE = (0.5, 1024.0)
_FIRST_PASS_SHARE = 0.05
_FIRST_PASSES = 3  # The least of so many timings replaces the guess, as the first may be slow.
# Costs that have stopped all drafting are never timed again, so they expire after so many steps.
_STALE_STEPS = 2000
_PROBES = 24  # So many steps may then draft only to be timed.


class SpeculationCosts:
    def __init__(self, free_tokens: float) -> None:
        """`free_tokens` is the backend's hint, which serves until steps have been timed."""
        self.free_tokens = self._hinted_tokens = free_tokens
        self._last_step = (0, 0, 0.0)
        self._guess()

    def step(self, tokens: int) -> float:
        return math.hypot(self.free_tokens, tokens)

    def draft_pass(self, tokens: int) -> float:
        return self.pass_share * self.step(tokens)

    def add_step(self, rows: int, tokens: int, elapsed_s: float) -> None:
        """Two steps in a row, for the same requests, differ only by what their tokens cost."""
        last_rows, last_tokens, last_s = self._last_step
        self._last_step = rows, tokens, elapsed_s
        self._steps_without_pass += 1
        if self._steps_without_pass > _STALE_STEPS:
            self._guess()
        if rows != last_rows or tokens == last_tokens:
            return
        now, before = self.step(tokens), self.step(last_tokens)
        error = _bounded(math.log(elapsed_s / last_s) - math.log(now / before))
        # This is how the logarithm of that ratio changes with the logarithm of the free tokens.
        slope = (self.free_tokens / now) ** 2 - (self.free_tokens / before) ** 2
        change = _LEARNING_RATE * error * slope / (slope**2 + 0.01)
        least, most = _FREE_TOKENS_RANGE
        self.free_tokens = min(max(self.free_tokens * math.exp(change), least), most)

    def add_pass(self, rows: int, pass_s: float) -> None:
        """Takes the time of one pass after the step that was added last."""
        (_, tokens, step_s), self._steps_without_pass = self._last_step, 0
        share = pass_s / step_s * self.step(tokens) / self.step(rows)
        if len(self._first_shares) < _FIRST_PASSES:
            self._first_shares.append(share)
            if len(self._first_shares) == _FIRST_PASSES:
                self.pass_share = min(self._first_shares)
        else:
            self.pass_share *= math.exp(
                _LEARNING_RATE * _bounded(math.log(share / self.pass_share))
            )

    def take_probe(self) -> bool:
        self._probes += 1
        return self._probes <= _PROBES

    def _guess(self) -> None:
        self.free_tokens = max(self.free_tokens, self._hinted_tokens)
        self.pass_share = _FIRST_PASS_SHARE  # A pass costs this share of a step of as many tokens.
        self._first_shares: list[float] = []
        self._steps_without_pass = self._probes = 0


def _bounded(error: float) -> float:
    return min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
