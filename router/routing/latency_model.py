"""Learns the step time of a cluster, and the slowdown of each worker, from the workers' reports."""

from engine.protocol.messages import Report
from engine.scheduling.step_time import LeastSquaresFit
from router.routing.worker_state import WorkerState

_MEMORY_STEPS = 400
_UNMEASURED_TOKEN_S = 0.001
# Each report scales a worker's history by this factor, which halves it in 35 s. So a worker that
# was slow once, and has had no prompt since, comes to count as average again.
_FADING = 0.995
# Until a worker has spent this long in steps, its own timings count for less than half.
_PRIOR_S = 1.0


class LatencyModel:
    """All workers share one fit for each kind of step, so that it has more steps to learn from."""

    def __init__(self) -> None:
        self.prefill = LeastSquaresFit(_MEMORY_STEPS, _UNMEASURED_TOKEN_S, is_mostly_fixed=False)
        self.decode = LeastSquaresFit(_MEMORY_STEPS, 0.0, is_mostly_fixed=True)

    @property
    def is_measured(self) -> bool:
        return self.prefill.steps > 0 and self.decode.steps > 0

    def learn(self, worker: WorkerState, report: Report) -> None:
        worker.measured_s *= _FADING
        worker.predicted_s *= _FADING
        worker.recent_prefill_tokens *= _FADING
        for tokens, elapsed_s in report.prefill_steps:
            self.prefill.add(tokens, elapsed_s)
            worker.measured_s += elapsed_s
            worker.predicted_s += self.prefill.model.at(tokens)
        worker.slowdown = (worker.measured_s + _PRIOR_S) / (worker.predicted_s + _PRIOR_S)
        for rows, elapsed_s in report.decode_steps:
            self.decode.add(rows, elapsed_s)
