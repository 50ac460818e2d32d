"""Runs a pooling model's steps. It takes the model runner's place, and has no cache."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch

from engine.backends.base import BackendOptions
from engine.backends.loader import create_backend
from engine.backends.registry import backend_info
from engine.config import EngineSettings
from engine.models.pooling.batch import PoolingInput
from engine.models.pooling.model import PoolingModel
from engine.runner.model_runner import PendingResult
from engine.runner.pooling_threads import Forward, PoolingThreads
from engine.runner.recorded_steps import OnLayerCached, ignore_layer
from engine.scheduling.output import Row, SchedulerOutput, StepResult


class PoolingRunner:
    def __init__(self, settings: EngineSettings) -> None:
        dtype = getattr(torch, settings.model.dtype)
        options = BackendOptions(dtype, settings.threads, settings.weights_file)
        backend = create_backend(settings.backend, options)
        self.runtime = backend.runtime
        threads = None
        if settings.threads > 1 and backend_info(settings.backend).shares_weights():
            threads = PoolingThreads(settings.backend, backend)
            backend = threads.backend
        self.loaded = PoolingModel(settings.model, backend, settings.max_model_len)
        forward: Forward = self.loaded.forward
        self._forward = functools.partial(threads.run, forward) if threads else forward
        self.yields_between_kernels = False
        if self.runtime.memory():  # A GPU that is too small should fail now, and not on a request.
            length = settings.max_model_len
            fullest = [PoolingInput([0] * length, length)] * (settings.max_step_tokens // length)
            self.loaded.forward(fullest)

    def start(
        self, output: SchedulerOutput, layer_cached: OnLayerCached = ignore_layer
    ) -> PendingResult:
        """Queues one step."""
        by_row = [list(_inputs(row)) for row in output.rows]
        inputs = list(itertools.chain.from_iterable(by_row))
        order = np.argsort([len(each.token_ids) for each in inputs], kind="stable")
        host = self.runtime.download(self._forward([inputs[index] for index in order]))
        wait = self.runtime.record_event()

        def result() -> StepResult:
            wait()
            values = host.numpy()[np.argsort(order)].astype("<f4", copy=False)
            rows = np.split(values, np.cumsum([len(each) for each in by_row[:-1]], dtype=int))
            # The scheduler takes a negative token for a failure, as it does from the sampler.
            token_ids = [0 if np.isfinite(row).all() else -1 for row in rows]
            return StepResult(token_ids, pooled=[row.tobytes() for row in rows])

        return result


def _inputs(row: Row) -> Iterator[PoolingInput]:
    params, start = row.params.pooling, 0
    assert params
    for length, second in zip(params.lengths, params.second_starts, strict=True):
        yield PoolingInput(row.token_ids[start : start + length], second, params.skipped_tokens)
        start += length
