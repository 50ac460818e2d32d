"""How long a step takes for its size, and the fits that learn this from timed steps.

A model is a frozen value that answers `at(tokens)` for one step and `prompt_s(tokens, chunk)` for a
chunked prefill. `LinearTime` is the form that is learnt while serving, and `StepCurve` is the form
that `cluster bench` measures. Both are stored in bench results, so their fields keep their names.
"""

import bisect
import math
from collections import deque
from typing import Annotated

import msgspec

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
_Point = tuple[Annotated[int, msgspec.Meta(ge=1)], Annotated[float, msgspec.Meta(gt=0, le=1e6)]]

# With a smaller spread of step sizes, relative to their mean, noise would decide the slope.
_LEAST_SPREAD = 0.1


class LinearTime(msgspec.Struct, frozen=True):
    """A fixed time, plus a time for each token."""

    fixed_s: _Seconds
    token_s: _Seconds

    def at(self, tokens: int) -> float:
        return self.fixed_s + self.token_s * tokens

    def prompt_s(self, tokens: int, chunk_tokens: int) -> float:
        return self.fixed_s * -(-tokens // chunk_tokens) + self.token_s * tokens

    def tokens_within(self, budget_s: float, chunk_tokens: int) -> float:
        """Returns an upper bound on the length of a prompt that is prefilled in `budget_s`."""
        token_s = self.fixed_s / chunk_tokens + self.token_s
        return budget_s / token_s if token_s else math.inf


class StepCurve(msgspec.Struct, frozen=True):
    """A step's time at several measured sizes, plus the time that attention adds."""

    steps_s: Annotated[tuple[_Point, ...], msgspec.Meta(min_length=1)]  # (tokens, seconds)
    context_s: _Seconds = 0.0  # Each token pays this for each earlier token that it attends to.

    def __post_init__(self) -> None:
        if (sizes := [size for size, _ in self.steps_s]) != sorted(set(sizes)):
            raise ValueError("the steps' sizes must rise")

    def at(self, tokens: int) -> float:
        """Interpolates between the measured sizes, and grows in proportion past the largest."""
        points = self.steps_s
        index = bisect.bisect_left(points, (tokens,))
        if index == len(points):
            return points[-1][1] * tokens / points[-1][0]
        if index == 0:
            return points[0][1]
        (low, low_s), (high, high_s) = points[index - 1 : index + 1]
        return low_s + (high_s - low_s) * (tokens - low) / (high - low)

    def prompt_s(self, tokens: int, chunk_tokens: int) -> float:
        starts = range(0, tokens, chunk_tokens)
        chunks = ((start, min(chunk_tokens, tokens - start)) for start in starts)
        return sum(self.at(size) + self.context_s * size * start for start, size in chunks)


class LeastSquaresFit:
    """Fits a `LinearTime` to recent steps. Older steps fade, so the fit follows a change."""

    def __init__(self, memory_steps: int, prior_token_s: float, is_mostly_fixed: bool) -> None:
        """`is_mostly_fixed` says which part gets the time while all steps have had one size."""
        self.model = LinearTime(0.0, prior_token_s)
        self.steps = 0
        self._memory_steps = memory_steps
        self._is_mostly_fixed = is_mostly_fixed
        self._mean_tokens = self._mean_s = self._variance = self._covariance = 0.0

    def add(self, tokens: int, elapsed_s: float) -> None:
        self.steps += 1
        weight = 1 / min(self.steps, self._memory_steps)
        tokens_off, time_off_s = tokens - self._mean_tokens, elapsed_s - self._mean_s
        self._mean_tokens += weight * tokens_off
        self._mean_s += weight * time_off_s
        self._variance = (1 - weight) * (self._variance + weight * tokens_off * tokens_off)
        self._covariance = (1 - weight) * (self._covariance + weight * tokens_off * time_off_s)
        # A steeper line would need a negative fixed time.
        steepest_s = self._mean_s / self._mean_tokens
        if self._variance > (_LEAST_SPREAD * self._mean_tokens) ** 2:
            slope_s = max(self._covariance / self._variance, 0)
        else:
            slope_s = self.model.token_s if self._is_mostly_fixed else steepest_s
        token_s = min(slope_s, steepest_s)
        self.model = LinearTime(self._mean_s - token_s * self._mean_tokens, token_s)


class MedianFit:
    """Fits a `LinearTime` with no fixed part to the last few timings.

    The median ignores one slow timing. It is weighted by tokens, so that the overhead of small
    jobs stays out.
    """

    def __init__(self, memory_steps: int) -> None:
        self._timings: deque[tuple[float, int]] = deque(maxlen=memory_steps)

    @property
    def steps(self) -> int:
        return len(self._timings)

    @property
    def model(self) -> LinearTime:
        tokens_left = sum(tokens for _, tokens in self._timings) / 2
        for token_s, tokens in sorted(self._timings):
            tokens_left -= tokens
            if tokens_left <= 0:
                return LinearTime(0.0, token_s)
        return LinearTime(0.0, 0.0)

    def add(self, tokens: int, elapsed_s: float) -> None:
        self._timings.append((elapsed_s / tokens, tokens))

    def clear(self) -> None:
        self._timings.clear()
