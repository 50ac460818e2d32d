"""Which GPU each worker gets, and how much of it.

Ray makes the assignment, since a shared Ray has other users. It gives a fraction the fullest GPU
that has room, and leaves an actor waiting for ever if none has. So the plan plays that rule through
first, largest share first, and the supervisor starts the actors in the same order.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.host.gpu_probe import Gpu
from cluster.planning.node.slots import ROLES, Slots
from engine.errors import ConfigError
from engine.protocol.messages import Role

_WHOLE = 10_000  # Ray counts a resource in this many parts.


class GpuAssignment(msgspec.Struct, frozen=True):
    gpu: Gpu  # For a part of several ranks, this is the smallest of their GPUs.
    share: float


class GpuPlan(msgspec.Struct, frozen=True):
    assignments: dict[str, GpuAssignment]  # The keys are replicas' names.
    warning: str | None


def plan_gpus(
    config: ClusterConfig, slots: Slots, gpus: tuple[Gpu, ...], fixed_shares: Mapping[Role, float]
) -> GpuPlan:
    """A role's entry in `fixed_shares` takes the place of its `gpus` key."""
    asked = {role: fixed_shares.get(role, config.section(role).gpus) for role in ROLES}
    prefill_ranks, decode_ranks = (_owners(config, slots, role) for role in ROLES)
    prefills, decodes, count = len(prefill_ranks), len(decode_ranks), len(gpus)
    prefill, decode = (
        _parts(asked[role], config.section(role).replica_ranks) if slots.of(role) else 0
        for role in ROLES
    )
    if prefill is None and decode is None:
        # Decode comes first, with GPUs of its own, as long as that leaves prefill one.
        decode = _WHOLE if count > decodes else _WHOLE // -(-(prefills + decodes) // count)
    if decode is None:
        decode = _largest_share(decodes, [prefill or 0] * prefills, count)
    if prefill is None:
        prefill = _largest_share(prefills, [decode] * decodes, count)
    shares = [prefill] * prefills + [decode] * decodes
    if not all(shares) or (places := _place(shares, count)) is None:
        raise _shortfall(config, slots, asked, count)
    if shared := [gpus[at] for at in places if gpus[at].is_exclusive and places.count(at) > 1]:
        raise ConfigError(
            f"gpus: GPU {shared[0].id} takes one process at a time, so workers cannot share it."
            " Run `nvidia-smi --compute-mode=DEFAULT`, or give each worker a GPU"
        )
    warning = None
    if set(places[:prefills]) & set(places[prefills:]):
        warning = "gpus: prefill and decode take turns on one GPU, so prefill will slow decode"
    by_worker: dict[str, list[GpuAssignment]] = {}
    for name, at, share in zip(prefill_ranks + decode_ranks, places, shares, strict=True):
        if name:
            by_worker.setdefault(name, []).append(GpuAssignment(gpus[at], share / _WHOLE))
    smallest = {
        name: min(ranks, key=lambda rank: rank.gpu.memory_bytes)
        for name, ranks in by_worker.items()
    }
    return GpuPlan(smallest, warning)


def fit_beside(
    running: Sequence[GpuAssignment], added: Sequence[GpuAssignment], gpus: Sequence[Gpu]
) -> bool:
    """Returns whether Ray will find GPUs for the `added` ranks. Each list has one entry a rank."""
    fractions: Counter[str] = Counter()
    wholes = 0
    for each in running:
        if each.share == 1 or each.gpu.is_exclusive:
            wholes += 1
        else:
            fractions[each.gpu.id] += round(each.share * _WHOLE)
    # Ray may have packed the fractions in another way, so a GPU's sum can exceed the whole.
    wholes += sum(taken // _WHOLE for taken in fractions.values())
    free = [_WHOLE - taken % _WHOLE for taken in fractions.values() if taken % _WHOLE]
    if (empty := len(gpus) - wholes - len(free)) < 0:
        return not added
    shares = [round(each.share * _WHOLE) for each in added]
    return _place_in(shares, free + [_WHOLE] * empty) is not None


def whole_gpus_key(config: ClusterConfig, role: Role) -> str:
    """Names the key that gives a role's replicas several ranks, which take a whole GPU each."""
    has_groups = config.section(role).data_parallel_size > 1
    return f"{role}.{'data' if has_groups else 'tensor'}_parallel_size"


def _owners(config: ClusterConfig, slots: Slots, role: Role) -> list[str | None]:
    """Names each rank's replica. An empty slot keeps its share of a GPU for the next replica."""
    if config.section(role).replica_ranks == 1:
        return [part.replica if part else None for part in slots.of(role)]
    return [part.replica for part in slots.parts(role) for _ in part.ranks]


def _parts(share: float | None, replica_ranks: int) -> int | None:
    if replica_ranks > 1:
        return _WHOLE  # NCCL takes no two ranks on one GPU.
    return None if share is None else int(share * _WHOLE + 1e-6)


def _place(shares: Sequence[int], gpus: int) -> list[int] | None:
    """Returns the GPU of each share, or None if they do not fit."""
    return _place_in(shares, [_WHOLE] * gpus)


def _place_in(shares: Sequence[int], room: Sequence[int]) -> list[int] | None:
    free, places, gpus = list(room), [0] * len(shares), len(room)
    for worker in sorted(range(len(shares)), key=lambda worker: -shares[worker]):
        if not (candidates := [gpu for gpu in range(gpus) if free[gpu] >= shares[worker]]):
            return None
        places[worker] = min(candidates, key=free.__getitem__)
        free[places[worker]] -= shares[worker]
    return places


def _largest_share(workers: int, others: list[int], gpus: int) -> int:
    """Returns the largest share that `workers` can each have beside the equal `others`, or 0."""
    remainders = {_WHOLE - taken for taken in itertools.accumulate(others, initial=0)}
    most = (gpus * _WHOLE - sum(others)) // workers
    shares = {
        left // sharers for left in remainders if left > 0 for sharers in range(1, workers + 1)
    }
    shares = {share for share in shares if share <= most}
    fitting = (s for s in sorted(shares, reverse=True) if _place([s] * workers + others, gpus))
    return next(fitting, 0)


def _shortfall(
    config: ClusterConfig, slots: Slots, asked: Mapping[Role, float | None], gpus: int
) -> ConfigError:
    counts = {role: len(slots.of(role)) for role in ROLES if slots.of(role)}
    sizes = {role: config.section(role).replica_ranks for role in counts}
    if ranked := [role for role in counts if sizes[role] > 1]:
        needs = " and ".join(f"{counts[role]} {role} of {sizes[role]}" for role in counts)
        return ConfigError(
            f"{whole_gpus_key(config, ranked[-1])}: each rank takes a whole GPU, and the replicas"
            f" ({needs}) do not fit on this machine's {gpus}. Lower it or `replicas`, or add hosts"
        )
    needs = " and ".join(
        f"{counts[role]} {role} with {f'{asked[role]:g}' if asked[role] else 'a share'} each"
        for role in counts
    )
    key = max(counts, key=lambda role: counts[role] * (asked[role] or 0))
    return ConfigError(
        f"{key}.gpus: the workers ({needs}) do not fit on this machine's {gpus}"
        f" GPU{'s' if gpus > 1 else ''}, and none can span two. Lower it, or write `gpus: auto`"
    )
