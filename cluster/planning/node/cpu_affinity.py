"""Which cores each process runs on. Decode gets its own first, so that prefill cannot stall it."""

import itertools
from collections.abc import Sequence

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.host.machine import Core
from cluster.planning.node.slots import ROLES, Slots
from engine.errors import ConfigError
from engine.protocol.messages import Role


class CpuAffinity(msgspec.Struct, frozen=True):
    threads: int  # The ranks of a replica on one node divide these.
    cpus: tuple[int, ...]
    # Its steps may run on these too, while the workers that own them are idle.
    spare_cpus: tuple[int, ...] = ()


class CorePlan(msgspec.Struct, frozen=True):
    prefill: list[CpuAffinity]  # Each list has one entry for each of the role's slots.
    decode: list[CpuAffinity]
    shared: tuple[int, ...]  # The router and Ray run on these CPUs.
    warning: str | None

    def of(self, role: Role) -> list[CpuAffinity]:
        return self.prefill if role == "prefill" else self.decode


def plan_cores(config: ClusterConfig, slots: Slots, cores: Sequence[Core]) -> CorePlan:
    for role in ROLES:
        if (threads := config.section(role).threads) and threads > len(_cpus(cores)):
            raise ConfigError(
                f"{role}.threads: {threads} is more than this machine's {len(_cpus(cores))} CPUs."
                " Write `threads: auto`"
            )
    prefill_groups, decode_groups = (_count_groups(config, slots, role) for role in ROLES)
    prefills, prefill_threads = sum(prefill_groups), config.prefill.threads
    decodes, decode_threads = sum(decode_groups), config.decode.threads
    if not decodes:
        prefill = _divide(prefill_groups, prefill_threads, cores, cores)
        return CorePlan(prefill, [], _cpus(cores), None)
    if decode_threads:
        wanted = decode_threads * decodes
    elif prefill_threads or not prefills:
        wanted = len(cores) - (prefill_threads or 0) * prefills
    else:
        wanted = max(len(cores) // 2, decodes)
    # With `auto`, decode leaves prefill at least one core.
    most = len(cores) - 1 if prefills and not decode_threads else len(cores)
    count = max(1, min(wanted, most))
    own, rest = cores[-count:], cores[:-count] or cores
    prefill = _divide(prefill_groups, prefill_threads, rest, cores)
    decode = _divide(decode_groups, decode_threads, own, cores)
    if any(set(one.cpus) & set(other.cpus) for one in prefill for other in decode):
        warning = "threads: prefill and decode have to share CPUs, so prefill will slow decode"
        return CorePlan(prefill, decode, _cpus(rest), warning)
    if config.elastic:
        every = {cpu for each in (*prefill, *decode) for cpu in each.cpus}
        prefill, decode = (
            [CpuAffinity(e.threads, e.cpus, tuple(sorted(every - set(e.cpus)))) for e in role]
            for role in (prefill, decode)
        )
    return CorePlan(prefill, decode, _cpus(rest), None)


def rank_cores(
    cpus: Sequence[int], cores: Sequence[Core], rank: int, ranks: int
) -> tuple[Core, ...]:
    """Deals the cores of these CPUs out evenly, since a replica's ranks wait for each other."""
    dealt = [core for core in cores if core[0] in cpus]
    return tuple(dealt[rank::ranks]) if len(dealt) >= ranks else tuple(dealt)


def _count_groups(config: ClusterConfig, slots: Slots, role: Role) -> list[int]:
    """Returns how many attention groups each slot has ranks of. An empty one keeps one's cores."""
    tp_size = config.section(role).tensor_parallel_size
    return [len({rank // tp_size for rank in part.ranks}) if part else 1 for part in slots.of(role)]


def _divide(
    groups: Sequence[int], threads: int | None, cores: Sequence[Core], all_cores: Sequence[Core]
) -> list[CpuAffinity]:
    """Each group has `threads`. Those that do not fit share the role's cores, or the node's."""
    threads = threads or max(1, len(cores) // max(1, sum(groups)))
    counts = [threads * each for each in groups]
    if sum(counts) > len(cores):
        shared = _cpus(cores if threads <= len(cores) else all_cores)
        return [CpuAffinity(count, shared) for count in counts]
    spans = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [CpuAffinity(end - start, _cpus(cores[start:end])) for start, end in spans]


def _cpus(cores: Sequence[Core]) -> tuple[int, ...]:
    return tuple(sorted(cpu for core in cores for cpu in core))
