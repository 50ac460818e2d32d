"""Learns the step time of a cluster, and the slowdown of each worker, from the workers' reports."""

from engine.protocol.messages import Counters, Report
from engine.scheduling.step_time import LeastSquaresFit
from router.routing.worker_state import WorkerState

_MEMORY_STEPS = 400
_UNMEASURED_TOKEN_S = 0.001
# Each report scales a worker's history by this factor, which halves it in 35 s. So a worker that
# was slow once, and has had no prompt since, comes to count as average again.
_FADING = 0.995
# Until a worker has spent this long in steps, its own timings count for less than half.
_PRIOR_S = 1.0
# Each image scales the history of images by this factor, which halves it in 14 of them.
_IMAGE_FADING = 0.95


class ImageTimes:
    """Learns from the workers' counters what their vision towers take."""

    def __init__(self) -> None:
        self._images = self._tokens = self._seconds = 0.0
        self._encoded = self._hits = 0.0  # These fade with hits too, unlike the timings.

    @property
    def token_s(self) -> float:
        """Returns the time to encode an image, for each of its tokens."""
        return self._seconds / self._tokens if self._tokens else _UNMEASURED_TOKEN_S

    @property
    def image_s(self) -> float:
        """Returns the mean time to encode an image, or 0 before the first."""
        return self._seconds / self._images if self._images else 0.0

    @property
    def miss_share(self) -> float:
        """Returns the share of the images needed whose features the worker did not have."""
        return self._encoded / (self._encoded + self._hits) if self._hits else 1.0

    def learn(self, before: Counters, after: Counters) -> None:
        encoded = after.encoded_images - before.encoded_images
        hits = after.image_cache_hits - before.image_cache_hits
        if encoded < 0 or hits < 0:  # The reports have come out of order.
            return
        kept = _IMAGE_FADING ** (encoded + hits)
        self._encoded, self._hits = kept * self._encoded + encoded, kept * self._hits + hits
        if encoded:
            kept = _IMAGE_FADING**encoded
            tokens = after.encoded_image_tokens - before.encoded_image_tokens
            self._images = kept * self._images + encoded
            self._tokens = kept * self._tokens + tokens
            self._seconds = kept * self._seconds + after.image_encode_s - before.image_encode_s


class LatencyModel:
    """All workers share one fit for each kind of step, so that it has more steps to learn from."""

    def __init__(self) -> None:
        self.prefill = LeastSquaresFit(_MEMORY_STEPS, _UNMEASURED_TOKEN_S, is_mostly_fixed=False)
        self.decode = LeastSquaresFit(_MEMORY_STEPS, 0.0, is_mostly_fixed=True)
        self.images = ImageTimes()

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
