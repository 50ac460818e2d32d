"""Which GPU each worker gets, and how much of it.

Ray makes the assignment. It gives a fraction the fullest GPU that has room, and leaves an actor
waiting for ever if none has. So the plan plays that rule through first, largest share first, and
the supervisor starts the actors in the same order.
"""

from collections.abc import Sequence

import msgspec

from cluster.config.schema import ClusterConfig, RoleConfig
from cluster.host.gpu_probe import Gpu
from engine.errors import ConfigError

_WHOLE = 10_000  # Ray counts resources in these parts.


class GpuAssignment(msgspec.Struct, frozen=True):
    gpu: Gpu
    share: float


class GpuPlan(msgspec.Struct, frozen=True):
    gpus: tuple[Gpu, ...]
    seats: list[
        GpuAssignment
    ]  # Prefill's workers, then decode's. Of several ranks, the smallest GPU.
    warning: str | None


def plan_gpus(config: ClusterConfig, gpus: tuple[Gpu, ...]) -> GpuPlan:
    sections, count = (config.prefill, config.decode), len(gpus)
    # From here on, each rank counts as a worker.
    prefills, decodes = (section.replicas * section.tensor_parallel_size for section in sections)
    prefill, decode = map(_asked_share, sections)
    if not prefills:
        prefill = 0
    if not decodes:  # On one of several hosts.
        decode = 0
    if prefill is None and decode is None:
        # Decode comes first, with GPUs of its own, as long as that leaves prefill one.
        decode = _WHOLE if count > decodes else _WHOLE // -(-(prefills + decodes) // count)
    if decode is None:
        decode = _largest_share(decodes, [prefill or 0] * prefills, count)
    if prefill is None:
        prefill = _largest_share(prefills, [decode] * decodes, count)
    shares = [prefill] * prefills + [decode] * decodes
    if not all(shares) or (places := _place(shares, count)) is None:
        raise _shortfall(config, count)
    if shared := [gpus[at] for at in places if gpus[at].is_exclusive and places.count(at) > 1]:
        raise ConfigError(
            f"gpus: GPU {shared[0].id} takes one process at a time, so workers cannot share it."
            " Run `nvidia-smi --compute-mode=DEFAULT`, or give each worker a GPU"
        )
    warning = None
    if set(places[:prefills]) & set(places[prefills:]):
        warning = "gpus: prefill and decode take turns on one GPU, so prefill will slow decode"
    seats = [
        GpuAssignment(gpus[at], share / _WHOLE) for at, share in zip(places, shares, strict=True)
    ]
    ranks = iter(seats)
    groups = (
        [next(ranks) for _ in range(section.tensor_parallel_size)]
        for section in sections
        for _ in range(section.replicas)
    )
    return GpuPlan(gpus, [min(g, key=lambda seat: seat.gpu.memory_bytes) for g in groups], warning)


def _asked_share(section: RoleConfig) -> int | None:
    if section.tensor_parallel_size > 1:
        return _WHOLE  # NCCL takes no two ranks on one GPU.
    return None if section.gpus is None else int(section.gpus * _WHOLE + 1e-6)


def _place(shares: Sequence[int], gpus: int) -> list[int] | None:
    """Each worker's GPU."""
    free, places = [_WHOLE] * gpus, [0] * len(shares)
    for worker in sorted(range(len(shares)), key=lambda worker: -shares[worker]):
        if not (roomy := [gpu for gpu in range(gpus) if free[gpu] >= shares[worker]]):
            return None
        places[worker] = min(roomy, key=free.__getitem__)
        free[places[worker]] -= shares[worker]
    return places


def _largest_share(workers: int, others: list[int], gpus: int) -> int:
    """Of `workers` equal ones that fit beside the others, which are equal too. 0 if none does."""
    rooms = {_WHOLE - sum(others[:beside]) for beside in range(len(others) + 1)}
    shares = {room // sharers for room in rooms if room > 0 for sharers in range(1, workers + 1)}
    fitting = (s for s in sorted(shares, reverse=True) if _place([s] * workers + others, gpus))
    return next(fitting, 0)


def _shortfall(config: ClusterConfig, gpus: int) -> ConfigError:
    sections = {"prefill": config.prefill, "decode": config.decode}
    roles = {role: section for role, section in sections.items() if section.replicas}
    if ranked := [role for role, section in roles.items() if section.tensor_parallel_size > 1]:
        needs = " and ".join(
            f"{section.replicas} {role} of {section.tensor_parallel_size}"
            for role, section in roles.items()
        )
        return ConfigError(
            f"{ranked[-1]}.tensor_parallel_size: each rank takes a whole GPU, and the workers"
            f" ({needs}) do not fit on this machine's {gpus}. Lower it or `replicas`, or add hosts"
        )
    asked = " and ".join(
        f"{section.replicas} {role} with {f'{section.gpus:g}' if section.gpus else 'a share'} each"
        for role, section in roles.items()
    )
    key = max(roles, key=lambda role: roles[role].replicas * (roles[role].gpus or 0))
    return ConfigError(
        f"{key}.gpus: the workers ({asked}) do not fit on this machine's {gpus}"
        f" GPU{'s' if gpus > 1 else ''}, and none can span two. Lower it, or write `gpus: auto`"
    )
