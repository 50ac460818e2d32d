"""Spreads a pooling step's inputs over a CPU's cores.

A model's matrix products run on the backend's threads, and all else on torch's. Each set spins
while the other works. So wherever it can, a step is cut into parts that run side by side, each on
a thread of its own, with torch kept to that thread.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from engine.backends.base import Backend, BackendOptions, Matmul
from engine.backends.loader import create_backend
from engine.models.pooling.batch import PoolingInput

Forward = Callable[[Sequence[PoolingInput]], Tensor]

_MOST_PARTS = 4  # The parts take turns to run Python. Further cores go to their matrix products.
_LEAST_PART_TOKENS = 32  # Every part reads all of the weights.
_MOST_IMBALANCE = 1.35  # Beyond this, waiting for the largest part takes longer than not cutting.
_LONG_STEP_TOKENS = 512  # From here on, an uncut step gains from torch's own threads.


class _OwnMatmul(threading.local):
    """Stands for the `matmul` of whichever backend the calling thread has been given."""

    def __init__(self, matmul: Matmul) -> None:
        self.matmul = matmul

    def __getattr__(self, name: str) -> Any:
        return getattr(self.matmul, name)


class PoolingThreads:
    """The backend must be one whose instances can read each other's packed weights."""

    def __init__(self, name: str, backend: Backend) -> None:
        self._threads, self._own = backend.options.threads, _OwnMatmul(backend.matmul)
        # The model must be loaded with this backend.
        self.backend = dataclasses.replace(backend, matmul=cast(Matmul, self._own))
        # The parts have equally many threads, which may leave a few of many cores idle.
        counts = range(1, _MOST_PARTS + 1)
        self._parts = parts = max(n for n in counts if self._threads % n <= self._threads // 5)
        options = BackendOptions(backend.options.dtype, self._threads // parts)
        prepare = functools.partial(self._prepare_thread, name, options)
        self._executor = ThreadPoolExecutor(parts, "pooling", prepare)

    def run(self, forward: Forward, inputs: Sequence[PoolingInput]) -> Tensor:
        """Returns what `forward(inputs)` does."""
        lengths = [len(each.token_ids) for each in inputs]
        if not (parts := even_parts(lengths, self._parts)):
            _use_torch_threads(self._threads if sum(lengths) >= _LONG_STEP_TOKENS else 1)
            return forward(inputs)
        results = self._executor.map(forward, ([inputs[at] for at in part] for part in parts))
        return torch.cat(list(results))[np.argsort(np.concatenate(parts))]

    def _prepare_thread(self, name: str, options: BackendOptions) -> None:
        _use_torch_threads(1)
        self._own.matmul = create_backend(name, options).matmul


def even_parts(lengths: Sequence[int], count: int) -> list[list[int]] | None:
    """Deals ascending lengths out. Returns each part's indices in order, if a cut would pay."""
    if count == 1 or len(lengths) < count:
        return None
    parts: list[list[int]] = [[] for _ in range(count)]
    totals = [0] * count
    for index in reversed(range(len(lengths))):
        smallest = totals.index(min(totals))
        parts[smallest].append(index)
        totals[smallest] += lengths[index]
    if min(totals) < _LEAST_PART_TOKENS or count * max(totals) > _MOST_IMBALANCE * sum(totals):
        return None
    return [part[::-1] for part in parts]


def _use_torch_threads(count: int) -> None:
    """Each thread has its own number. Setting it empties some of torch's caches."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
