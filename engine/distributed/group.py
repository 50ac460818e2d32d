"""Groups of a replica's ranks, as torch.distributed joins them: gloo on a CPU, and NCCL on GPUs.

Ranks on one host meet through a file and talk over loopback. Others meet at a port of the plan.
"""

import contextlib
import os
import socket
import zlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor, distributed

from engine.config import Replica, Shard
from engine.errors import ConfigError
from engine.protocol.address import Address

# One rank may take far longer to load than another. The first rank notices a dead or frozen one.
_TIMEOUT = timedelta(hours=6)


class Group:
    """Every rank must make the same calls in the same order. On a GPU, they are only queued."""

    def __init__(self, rank: int, size: int, device: torch.device, peers: Any = None) -> None:
        self.rank, self.size, self.device, self._peers = rank, size, device, peers

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums in place, on every rank."""
        self._peers.allreduce([tensor]).wait()

    def broadcast(self, tensor: Tensor) -> None:
        """Copies the first rank's tensor to the others."""
        self._peers.broadcast(tensor, 0).wait()

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Fills `out` with every rank's x in turn. All have the same shape."""
        self._peers._allgather_base(out, x).wait()

    def all_to_all(
        self, out: Tensor, x: Tensor, received: Sequence[int] = (), sent: Sequence[int] = ()
    ) -> None:
        """Sends each rank so many of x's rows in turn, and gets so many. By default, all alike."""
        self._peers.alltoall_base(out, x, list(received), list(sent)).wait()

    def all_agree(self, value: object) -> bool:
        """Returns whether every rank has a value with the same `repr`."""
        digest = zlib.crc32(repr(value).encode())
        return self.all_reduce_min(digest) == -self.all_reduce_min(-digest)

    def all_reduce_min(self, number: int) -> int:
        numbers = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        numbers[self.rank] = number
        if self.size > 1:
            self.all_reduce(numbers)
        return int(numbers.min())


def join_groups(shard: Shard, replica: Replica, device: torch.device) -> tuple[Group, Group | None]:
    """Returns the group of a worker's ranks, and that of all which divide the experts, if any."""
    rank, size = replica.group * shard.ranks + shard.rank, replica.groups * shard.ranks
    divides_experts = replica.divides_experts and size > 1
    if shard.ranks == 1 and not divides_experts:
        return Group(0, 1, device), None
    api: Any = distributed
    store = _open_store(shard, replica, rank, size)

    def join(name: str, rank: int, size: int) -> Group:
        own_store = api.PrefixStore(name, store)
        peers = _connect(own_store, rank, size, replica.host, device) if size > 1 else None
        return Group(rank, size, device, peers)

    experts = join("experts", rank, size) if divides_experts else None
    return join(f"group {replica.group}", shard.rank, shard.ranks), experts


def _open_store(shard: Shard, replica: Replica, rank: int, size: int) -> Any:
    # This avoids init_process_group, whose store listens on every interface.
    api: Any = distributed
    if not (address := replica.rendezvous):
        store = api.FileStore(shard.rendezvous_file, size)
        store.set_timeout(_TIMEOUT)
        return store
    return api.TCPStore(
        address.host,
        address.port,
        is_master=rank == 0,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=None if rank else _listen(address).detach(),
    )


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
    try:
        return socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        raise ConfigError(
            f"kv_port: a replica's ranks cannot meet on port {address.port} ({error.strerror})."
            " Free it, or move the range"
        ) from error


def _connect(store: Any, rank: int, size: int, host: str, device: torch.device) -> Any:
    api: Any = distributed
    if device.type == "cuda":
        interfaces = psutil.net_if_addrs().items()
        own = (name for name, addresses in interfaces if any(a.address == host for a in addresses))
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "=" + next(own, "lo"))
        options = api.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        return api.ProcessGroupNCCL(store, rank, size, options)
    options = api.ProcessGroupGloo._Options()
    options._timeout, options._threads = _TIMEOUT, 1
    with _starting_batch_threads():
        options._devices = [api.ProcessGroupGloo.create_device(hostname=host)]
        return api.ProcessGroupGloo(store, rank, size, options)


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
