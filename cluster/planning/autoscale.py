"""What `autoscale` allows: its limits, whether one host can hold them, and what Ray is asked for.

The ports for the most workers are planned in ports.py.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from cluster.config.schema import AutoscaleConfig, ClusterConfig
from cluster.planning.model.checkpoint import Checkpoint
from cluster.planning.node.layout import NodeLayout, lay_out
from cluster.planning.node.slots import ROLES, Slots
from cluster.planning.offers import rank_needs
from cluster.planning.replicas import plan_parts
from engine.errors import ConfigError
from engine.protocol.messages import Role
from router.config import ScalingLimits


def scaling_limits(
    config: ClusterConfig, layout: NodeLayout | None, start_s: float
) -> ScalingLimits | None:
    """`layout` is that of the cluster's only host, if it cannot have others."""
    keys = config.autoscale
    if not keys.max_workers:
        return None
    for_speed = _most_for_speed(config, layout) if layout else None
    least = keys.min_workers or sum(min(config.section(role).replicas, 1) for role in ROLES)
    return ScalingLimits(least, keys.max_workers, start_s, for_speed, keys.scale_down_delay_s)


def require_valid_limits(config: ClusterConfig) -> None:
    keys, total = config.autoscale, config.prefill.replicas + config.decode.replicas
    if keys == AutoscaleConfig():
        return
    if not keys.max_workers:
        raise ConfigError(
            "autoscale.max_workers: it is missing. Write the most workers that both roles may have"
            " together, as in `autoscale: {min_workers: 2, max_workers: 8}`"
        )
    least = keys.min_workers or 1
    if least > keys.max_workers:
        raise ConfigError(
            f"autoscale.min_workers: {least} is more than max_workers ({keys.max_workers})."
            " Lower it, or raise max_workers"
        )
    start = f"the cluster starts with {total} (prefill.replicas and decode.replicas together)"
    if total > keys.max_workers:
        raise ConfigError(
            f"autoscale.max_workers: it is {keys.max_workers}, but {start}."
            " Raise it, or lower `replicas`"
        )
    if total < least:
        raise ConfigError(
            f"autoscale.min_workers: it is {least}, but {start}. Lower it, or raise `replicas`"
        )


def require_room_for_most(config: ClusterConfig, transport: str, layout: NodeLayout) -> None:
    """Some split of `max_workers` must fit on the GPUs of a cluster's only host."""
    if not ((most := config.autoscale.max_workers) and layout.facts.backend.gpus):
        return
    refusals = []
    for replicas in _splits(config, most):
        try:
            lay_out(config, transport, layout.facts, _slots(config, replicas), layout)
        except ConfigError as error:
            refusals.append(error)
        else:
            return
    key = str(refusals[0]).partition(":")[0]
    raise ConfigError(
        f"autoscale.max_workers: this host has no room for {most} workers, since each keeps the"
        f" share of a GPU that it starts with. Lower it or `{key}`, or allow more hosts with"
        " `ray.host` or `ray.address`"
    )


def host_warnings(
    config: ClusterConfig, transport: str, checkpoint: Checkpoint, layout: NodeLayout
) -> list[str]:
    """Says what will stop a cluster on one host before `max_workers` does."""
    if not (most := config.autoscale.max_workers):
        return []
    warnings, splits = [], _splits(config, most)
    if (for_speed := _most_for_speed(config, layout)) < most:
        units = "GPUs" if layout.facts.backend.gpus else "cores"
        warnings.append(
            f"autoscale.max_workers: more than {for_speed} workers would only share this host's"
            f" {units}, so those are added only when decode runs out of rows or KV blocks"
        )
    for replicas in (splits[0], splits[-1]):
        try:
            grown = lay_out(config, transport, layout.facts, _slots(config, replicas), layout)
            plan_parts(config, transport, checkpoint, grown, replicas)
        except ConfigError as error:
            split = " and ".join(f"{count} {role}" for role, count in replicas.items() if count)
            return [*warnings, f"autoscale.max_workers: {split} workers would not fit. {error}"]
    return warnings


def spreading_warnings(config: ClusterConfig) -> list[str]:
    """These are for a cluster that may span hosts, and is not known to have GPUs."""
    return [
        f"{role}.resources: without GPUs or these, a host never counts as full of {role} workers,"
        " so `autoscale` crowds the hosts that it has before it asks Ray for another"
        for role in ROLES
        if config.autoscale.max_workers
        and config.section(role).replicas
        and not config.section(role).resources
    ]


def replica_bundles(config: ClusterConfig, role: Role, on_gpu: bool) -> list[dict[str, float]]:
    """Returns the Ray resources of each rank of one more replica."""
    section = config.section(role)
    gpu = {"GPU": section.gpus or 1.0} if on_gpu else {}
    return [rank_needs(config, role) | gpu] * section.replica_ranks


def _most_for_speed(config: ClusterConfig, layout: NodeLayout) -> int:
    """Returns the number of workers beyond which a further one makes a host no faster.

    With `threads: auto`, the file's workers have all the cores. One more still helps, because a
    worker schedules and samples on one thread, and leaves the other cores idle meanwhile.
    """
    sections = [config.section(role) for role in ROLES if config.section(role).replicas]
    in_file, cores = sum(section.replicas for section in sections), len(layout.facts.cores)
    if gpus := layout.facts.backend.gpus:
        return len(gpus) // min(section.replica_ranks for section in sections)
    if not all(section.threads for section in sections):
        return min(in_file, cores) + 1
    least = min((section.threads or 1) * section.data_parallel_size for section in sections)
    return max(cores // least, len(sections) + 1)


def _splits(config: ClusterConfig, total: int) -> list[dict[Role, int]]:
    if not config.decode.replicas:
        return [{"prefill": total, "decode": 0}]
    prefills = range(1, total) if config.prefill.replicas else [0]
    return [{"prefill": count, "decode": total - count} for count in prefills]


def _slots(config: ClusterConfig, replicas: Mapping[Role, int]) -> Slots:
    prefill = replace(config.prefill, replicas=replicas["prefill"])
    decode = replace(config.decode, replicas=replicas["decode"])
    return Slots.whole(replace(config, prefill=prefill, decode=decode))
