"""The ranks of one worker, as torch.distributed joins them: gloo on a CPU, and NCCL on GPUs.

They are on one host, so they meet through a file and talk over loopback.
"""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from engine.config import Shard

# One rank may take far longer to load than another. The first rank notices a dead or frozen one.
_TIMEOUT = timedelta(hours=6)


class TpGroup:
    def __init__(self, shard: Shard, device: torch.device) -> None:
        self.rank, self.size, self._device = shard.rank, shard.ranks, device
        if self.size > 1:
            self._peers = _join(shard, device)

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums in place, on every rank. On a GPU, the sum is only queued."""
        self._peers.allreduce([tensor]).wait()

    def broadcast(self, tensor: Tensor) -> None:
        """Copies the first rank's tensor to the others."""
        self._peers.broadcast(tensor, 0).wait()

    def all_reduce_min(self, number: int) -> int:
        numbers = torch.zeros(self.size, dtype=torch.int64, device=self._device)
        numbers[self.rank] = number
        if self.size > 1:
            self.all_reduce(numbers)
        return int(numbers.min())


def _join(shard: Shard, device: torch.device) -> Any:
    # This avoids init_process_group, whose store listens on every interface.
    api: Any = distributed
    store = api.FileStore(shard.rendezvous_file, shard.ranks)
    store.set_timeout(_TIMEOUT)
    if device.type == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = api.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        return api.ProcessGroupNCCL(store, shard.rank, shard.ranks, options)
    options = api.ProcessGroupGloo._Options()
    options._timeout, options._threads = _TIMEOUT, 1
    with _starting_batch_threads():
        options._devices = [api.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return api.ProcessGroupGloo(store, shard.rank, shard.ranks, options)


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Threads that start within it do not take a core from another thread when they wake.

    Gloo's socket thread would interrupt the one that holds its lock, and then spin on that lock for
    a whole time slice. That makes a small all-reduce ten times as slow.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):  # It needs Linux, and no sandbox.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
