"""What this machine, or the container on it, has to give: cores and memory."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")

# The logical CPUs of one physical core.
Core = tuple[int, ...]


@dataclass(frozen=True)
class Machine:
    cores: tuple[Core, ...]
    memory_bytes: int  # Available now.

    @classmethod
    def probe(cls) -> "Machine":
        return cls(_cores(), _available_memory())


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
    cores = tuple(by_core.values()) if len(by_core) > 1 else tuple((cpu,) for cpu in cpus)
    quota, _, period = _read(_CGROUP / "cpu.max").partition(" ")
    return cores[: math.ceil(int(quota) / int(period))] if quota.isdigit() else cores


def _available_memory() -> int:
    available = int(psutil.virtual_memory().available)
    limit = _read(_CGROUP / "memory.max")
    if limit.isdigit():
        stat = dict(line.split() for line in _read(_CGROUP / "memory.stat").splitlines())
        available = min(available, int(limit) - int(stat.get("anon", 0)))
    return available
