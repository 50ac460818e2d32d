"""How long steps take, learnt from the times that workers report."""

from engine.protocol.messages import Report
from router.routing.worker_state import WorkerState

_MEMORY_STEPS = 400
_UNMEASURED_TOKEN_S = 0.001
# With each report, so by half in 35 s. A worker that was slow once, and has had no prompt since,
# comes to count as average again.
_FADING = 0.995
_CONVINCING_S = 1.0  # Of steps. With less, a worker's own pace counts for less than half.


class Line:
    """A step's time as a fixed part and a part for each token: least squares over recent steps."""

    def __init__(self, is_mostly_fixed: bool) -> None:
        """The argument says which part to blame while all steps have had one size."""
        self._is_mostly_fixed = is_mostly_fixed
        self._steps = 0
        self._size = self._time_s = self._variance = self._covariance = 0.0
        self.fixed_s, self.token_s = 0.0, 0.0 if is_mostly_fixed else _UNMEASURED_TOKEN_S

    @property
    def is_measured(self) -> bool:
        return self._steps > 0

    def __call__(self, size: int) -> float:
        return self.fixed_s + self.token_s * size

    def add(self, size: int, elapsed_s: float) -> None:
        self._steps += 1
        weight = 1 / min(self._steps, _MEMORY_STEPS)
        size_off, time_off_s = size - self._size, elapsed_s - self._time_s
        self._size += weight * size_off
        self._time_s += weight * time_off_s
        self._variance = (1 - weight) * (self._variance + weight * size_off * size_off)
        self._covariance = (1 - weight) * (self._covariance + weight * size_off * time_off_s)
        steepest_s = self._time_s / self._size
        if self._variance > (0.1 * self._size) ** 2:
            self.token_s = min(max(self._covariance / self._variance, 0), steepest_s)
        elif not self._is_mostly_fixed:
            self.token_s = steepest_s
        self.token_s = min(self.token_s, steepest_s)
        self.fixed_s = self._time_s - self.token_s * self._size


class LatencyModel:
    """One line for all workers, which gives it more steps to learn from, and a factor for each."""

    def __init__(self) -> None:
        self.prefill = Line(is_mostly_fixed=False)
        self.decode = Line(is_mostly_fixed=True)  # By rows.

    def learn(self, load: WorkerState, report: Report) -> None:
        load.taken_s *= _FADING
        load.usual_s *= _FADING
        load.given_tokens *= _FADING
        for tokens, elapsed_s in report.prefill_steps:
            self.prefill.add(tokens, elapsed_s)
            load.taken_s += elapsed_s
            load.usual_s += self.prefill(tokens)
        load.slowness = (load.taken_s + _CONVINCING_S) / (load.usual_s + _CONVINCING_S)
        for rows, elapsed_s in report.decode_steps:
            self.decode.add(rows, elapsed_s)

    def prefill_s(self, load: WorkerState, tokens: int) -> float:
        line, steps = self.prefill, -(-tokens // load.chunk_tokens)
        return load.slowness * (line.fixed_s * steps + line.token_s * tokens)

    def most_tokens(self, load: WorkerState, seconds: float) -> float:
        """It prefills no more in that time."""
        line = self.prefill
        return seconds / (
            load.slowness * (line.fixed_s / load.chunk_tokens + line.token_s) or 1e-12
        )
