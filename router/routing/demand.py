"""Measures how many workers the traffic keeps busy in each role, with the step-time model."""

import math
import statistics

from engine.protocol.messages import Headroom, ResumeRecord, uncached_images
from router.routing.registry import WorkerRegistry
from router.routing.worker_state import WorkerState

_MOST_GAP_LOAD = 1.5
# A busy prefill worker needs blocks on the decode workers for this many prompts.
_PROMPTS_IN_FLIGHT = 1.5
_REMEMBERED_PROMPTS = 16


class Demand:
    """Each figure is a recent average. An attention group counts as one worker."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self.prompts_per_s = 0.0
        self.prefill = 0.0  # In a colocated cluster, the decode workers have this work too.
        self.decode = 0.0
        self.decode_room = 0.0  # This counts rows and blocks, but not the length of the steps.
        self.counts_backlog = False  # Whether prompts that arrived long ago still count.
        self._registry = registry
        self._prompts = self._prompt_tokens = 0  # So many have arrived since the last measurement.
        self._image_tokens = 0.0  # These have arrived, and are not yet part of the demand.
        self._typical_tokens = 0.0
        self._measured_at: float | None = None

    def count_prompt(self, tokens: int) -> None:
        self._prompts += 1
        self._prompt_tokens += tokens
        self._typical_tokens += (tokens - self._typical_tokens) / _REMEMBERED_PROMPTS

    def count_images(self, record: ResumeRecord) -> None:
        self._image_tokens += _image_tokens(record, 0)

    def count_cached(self, tokens: int, record: ResumeRecord) -> None:
        """Takes a prompt's cached tokens off the demand, once they are known."""
        self._prompt_tokens -= tokens
        if record.images:
            self._image_tokens -= _image_tokens(record, 0) - _image_tokens(record, tokens)

    def measure(self, now: float, smoothing_s: float, queued: int) -> None:
        """`queued` counts the requests for which no worker has room."""
        elapsed_s = 0.0 if self._measured_at is None else now - self._measured_at
        self._measured_at = now
        if elapsed_s <= 0:
            return
        prefills, decodes = (self._registry.answering(role) for role in ("prefill", "decode"))
        weight, work_s = 1 - math.exp(-elapsed_s / smoothing_s), 0.0
        if (workers := prefills or decodes) and (fit := self._registry.latency.prefill).steps:
            chunk_tokens = workers[0].chunk_tokens
            work_s = self._prompt_tokens * fit.model.at(chunk_tokens) / chunk_tokens
        work_s += self._take_image_work_s(elapsed_s)
        self.prefill += weight * (work_s / elapsed_s - self.prefill)
        if self.counts_backlog and queued and all(len(w.backlog.prompts) > 1 for w in workers):
            self.prefill = max(self.prefill, len(workers))
        self.prompts_per_s += weight * (self._prompts / elapsed_s - self.prompts_per_s)
        self._prompts = self._prompt_tokens = 0
        room, decoding = self._decoding(prefills, decodes, queued) if decodes else (0, 0)
        self.decode_room += weight * (room - self.decode_room)
        self.decode += weight * (decoding - self.decode)

    def _take_image_work_s(self, elapsed_s: float) -> float:
        """Spreads an image's work over about the time that it takes.

        On a CPU that is seconds, and a steady stream of images would otherwise make the demand
        swing so far that no load ever stayed high.
        """
        images = self._registry.latency.images
        share = 1 - math.exp(-elapsed_s / images.image_s) if images.image_s else 1
        tokens = share * self._image_tokens
        self._image_tokens -= tokens
        return tokens * images.miss_share * images.token_s

    def _decoding(
        self, prefills: list[WorkerState], decodes: list[WorkerState], queued: int
    ) -> tuple[float, float]:
        """Returns how many decode workers the answers fill: by rows or blocks, and by gaps too.

        Of the prompts that are not finished, only those count that keep prefill busy. The others
        just show that prefill is behind.
        """
        capacity, count = decodes[0].capacity, len(decodes)
        rows = sum(w.requests - len(w.backlog.prompts) for w in decodes)
        rows -= sum(w.requests for w in prefills)
        tokens = sum(w.blocks * w.capacity.block_size for w in decodes)
        tokens -= sum(w.blocks * w.capacity.block_size for w in prefills)
        filled = max(rows / capacity.max_num_seqs, tokens / capacity.tokens, 0) / count
        each = max(self._typical_tokens / capacity.tokens, 1 / capacity.max_num_seqs)
        coming = _PROMPTS_IN_FLIGHT * max(self.prefill, 0) * each if prefills else 0
        if prefills and self.prefill < len(prefills):  # Otherwise the queue is prefill's.
            coming += queued / capacity.max_num_seqs
        load = _with_step_times(filled, [worker.headroom for worker in decodes])
        return filled * count + coming, load * count + coming


def _image_tokens(record: ResumeRecord, cached_tokens: int) -> int:
    return sum(image.tokens for image in uncached_images(record.images, cached_tokens))


def _with_step_times(filled: float, workers: list[Headroom]) -> float:
    """Turns the share of the decode workers' rows or blocks that is taken into their load."""
    filled = max(filled, statistics.fmean(min(each.gap_load, _MOST_GAP_LOAD) for each in workers))
    if filled >= 1:
        return filled
    # Fuller workers take longer steps, so their answers stay longer. This is the share that they
    # make now of the tokens that they could make when full.
    return 1 - (1 - filled) / statistics.fmean(each.lone_steps for each in workers)
