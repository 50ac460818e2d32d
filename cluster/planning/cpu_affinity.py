"""Which cores each process runs on. Decode comes first on its own, so prefill cannot stall it."""

import contextlib
import os
from collections.abc import Sequence

import msgspec
import psutil

from cluster.config.schema import ClusterConfig, RoleConfig
from cluster.host.machine import Core
from engine.errors import ConfigError

# Against a thread of normal priority, it gets about 3% of a core.
_PREFILL_NICENESS = 15


class CpuAffinity(msgspec.Struct, frozen=True):
    threads: int
    cpus: tuple[int, ...]
    # Where its steps may run as well. Its low priority leaves them only what decode does not use.
    spare_cpus: tuple[int, ...] = ()


class CorePlan(msgspec.Struct, frozen=True):
    prefill: list[CpuAffinity]
    decode: list[CpuAffinity]
    shared: tuple[int, ...]  # The CPUs of the router and of Ray.
    warning: str | None


def plan_cores(config: ClusterConfig, cores: Sequence[Core]) -> CorePlan:
    prefill, decode = config.prefill, config.decode
    for role, section in (("prefill", prefill), ("decode", decode)):
        if section.threads and section.threads > len(_cpus(cores)):
            raise ConfigError(
                f"{role}.threads: {section.threads} is more than this machine's"
                f" {len(_cpus(cores))} CPUs. Write `threads: auto`"
            )
    if not decode.replicas:  # On one of several hosts.
        return CorePlan(_seats(prefill, cores, cores), [], _cpus(cores), None)
    if decode.threads:
        wanted = decode.threads * decode.replicas
    elif prefill.threads or not prefill.replicas:
        wanted = len(cores) - (prefill.threads or 0) * prefill.replicas
    else:
        wanted = max(len(cores) // 2, decode.replicas)
    # With `auto`, decode leaves prefill at least one core.
    most = len(cores) - 1 if prefill.replicas and not decode.threads else len(cores)
    count = max(1, min(wanted, most))
    own, rest = cores[-count:], cores[:-count] or cores
    plan = CorePlan(_seats(prefill, rest, cores), _seats(decode, own, cores), _cpus(rest), None)
    if any(set(seat.cpus) & set(other.cpus) for seat in plan.prefill for other in plan.decode):
        warning = "threads: prefill and decode have to share CPUs, so prefill will slow decode"
        return msgspec.structs.replace(plan, warning=warning)
    if not prefill.threads and prefill.replicas > len(rest):
        lent = [msgspec.structs.replace(seat, spare_cpus=_cpus(own)) for seat in plan.prefill]
        return msgspec.structs.replace(plan, prefill=lent)
    return plan


def _seats(
    role: RoleConfig, cores: Sequence[Core], everything: Sequence[Core]
) -> list[CpuAffinity]:
    threads = role.threads or max(1, len(cores) // max(1, role.replicas))
    if threads * role.replicas <= len(cores):
        return [
            CpuAffinity(threads, _cpus(cores[i * threads :][:threads]))
            for i in range(role.replicas)
        ]
    return [
        CpuAffinity(threads, _cpus(cores if threads <= len(cores) else everything))
    ] * role.replicas


def _cpus(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core))


def pin(pid: int, cpus: Sequence[int]) -> None:
    """Pins every thread of a process, on systems that can. Later threads inherit it."""
    if not hasattr(os, "sched_setaffinity"):
        return
    with contextlib.suppress(psutil.Error):
        for thread in psutil.Process(pid).threads():
            with contextlib.suppress(OSError):  # It has ended meanwhile.
                os.sched_setaffinity(thread.id, cpus)


def give_way(pid: int, compute_threads: Sequence[int], seat: CpuAffinity) -> None:
    """Has a pinned prefill worker's steps yield to the router, to decode and to every handoff.

    Its other threads keep their priority and their CPUs, so that frames do not wait for a step.
    """
    if not hasattr(os, "sched_setaffinity"):
        return
    for thread_id in compute_threads:
        with contextlib.suppress(OSError):
            niceness = os.getpriority(os.PRIO_PROCESS, pid)
            os.setpriority(os.PRIO_PROCESS, thread_id, niceness + _PREFILL_NICENESS)
            os.sched_setaffinity(thread_id, seat.cpus + seat.spare_cpus)
