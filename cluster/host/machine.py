"""What this machine, or the container on it, has to give: cores, memory and GPUs."""

import functools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from cluster.host.gpu_probe import Gpus, find_gpus

_CGROUP = Path("/sys/fs/cgroup")

# The logical CPUs of one physical core.
Core = tuple[int, ...]


@dataclass(frozen=True)
class Machine:
    cores: tuple[Core, ...]
    memory_bytes: int  # Available now.
    find_gpus: Callable[[], Gpus] = Gpus  # Starting the driver can take seconds.

    @classmethod
    def probe(cls) -> "Machine":
        membership = _read(Path("/proc/self/cgroup"))
        cores = _cores()[: min(cpu_limits(_CGROUP, membership), default=None)]
        memory = min([psutil.virtual_memory().available, *memory_limits(_CGROUP, membership)])
        return cls(cores, memory, functools.cache(find_gpus))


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
    """This process's cgroups and their ancestors, in both versions' hierarchies."""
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
    """What is left under each limit. Cached files do not count as used."""
    for group in _groups(root, membership, "memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            stat = dict(line.split()[:2] for line in _read(group / "memory.stat").splitlines())
            yield int(limit) - int(stat.get("anon") or stat.get("total_rss") or 0)
