"""What this machine, or the container on it, has to give: cores, memory and GPUs."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from cluster.config.values import PortRange
from cluster.host.gpu_probe import Gpus, find_gpus

_CGROUP = Path("/sys/fs/cgroup")

# A physical core is the tuple of its logical CPUs.
Core = tuple[int, ...]


@dataclass(frozen=True)
class Machine:
    cores: tuple[Core, ...]
    memory_bytes: int  # This much was available when the machine was probed.
    # Starting the driver can take seconds, so GPUs are found on demand, for a backend or for any.
    find_gpus: Callable[[str | None], Gpus] = lambda backend: Gpus()

    @classmethod
    def probe(cls) -> "Machine":
        membership = _read(Path("/proc/self/cgroup"))
        cores = _cores()[: min(cpu_limits(_CGROUP, membership), default=None)]
        memory = min([psutil.virtual_memory().available, *memory_limits(_CGROUP, membership)])
        return cls(cores, memory, functools.cache(find_gpus))


def ephemeral_ports() -> PortRange:
    """Returns the ports that outgoing connections take. macOS and the BSDs use IANA's range."""
    ends = _read(Path("/proc/sys/net/ipv4/ip_local_port_range")) or "49152 65535"
    return PortRange(*map(int, ends.split()))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cores() -> tuple[Core, ...]:
    can_ask = hasattr(os, "sched_getaffinity")
    cpus = sorted(os.sched_getaffinity(0) if can_ask else range(os.cpu_count() or 1))
    by_core: dict[str, Core] = {}
    for cpu in cpus:
        siblings = _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
        by_core[siblings or str(cpu)] = (*by_core.get(siblings, ()), cpu)
    # Two threads of one core still keep the roles apart better than one shared run queue.
    return tuple(by_core.values()) if len(by_core) > 1 else tuple((cpu,) for cpu in cpus)


def _groups(root: Path, membership: str, controller: str) -> Iterator[Path]:
    """Yields this process's cgroups and their ancestors, in both versions' hierarchies."""
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / controllers / level for level in (group, *group.parents))


def cpu_limits(root: Path, membership: str) -> Iterator[int]:
    for group in _groups(root, membership, "cpu"):
        old = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        quota, _, period = (_read(group / "cpu.max") or old).partition(" ")
        if quota.isdigit():
            yield math.ceil(int(quota) / int(period))


def memory_limits(root: Path, membership: str) -> Iterator[int]:
    """Yields what is left under each limit. Cached files do not count as used."""
    for group in _groups(root, membership, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            stat = dict(line.split()[:2] for line in _read(group / "memory.stat").splitlines())
            yield int(limit) - int(stat.get("anon") or stat.get("total_rss") or 0)
