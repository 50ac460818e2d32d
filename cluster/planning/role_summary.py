"""What each role of a plan takes, in a few numbers. `cluster check --json` prints them."""

import msgspec

from cluster.planning.deployment import DeploymentPlan
from cluster.planning.node import host_memory
from cluster.planning.node.backend import auto_backend
from cluster.planning.node.gpu_memory import GpuMemory
from cluster.planning.node.tower_memory import tower_memory
from cluster.planning.placement import Placement
from cluster.planning.roles import RoleSpec, resolve_role
from engine.protocol.messages import Role


class RoleSummary(msgspec.Struct, frozen=True):
    replicas: int
    data_parallel_size: int
    tensor_parallel_size: int
    ranks: int  # All of the role's replicas have this many together.
    hosts: int | None  # It is None until the hosts are known.
    # These two describe the first rank, which is the largest.
    weight_bytes_per_rank: int
    device_bytes_per_rank: int
    cache_tokens_per_replica: int
    vision_tower_bytes: int  # These are among the first rank's weights. It is 0 without a tower.


def unplaced_spec(plan: DeploymentPlan, role: Role) -> RoleSpec:
    """Before a role's nodes are known, the backend `auto` is planned as on a CPU."""
    resources = plan.resources
    return resolve_role(
        resources.config,
        role,
        plan.checkpoint.model,
        plan.checkpoint.max_model_len,
        resources.backend or auto_backend(on_gpu=False),
        resources.on_gpu,
        resources.transport,
        resources.replicas,
    )


def summarize(plan: DeploymentPlan, placement: Placement, role: Role) -> RoleSummary:
    """The role must have a replica. Until that has a GPU, its cache is the least that works."""
    section = plan.resources.config.section(role)
    replicas = (each for each in placement.replicas.values() if each.first.role == role)
    parts = [part for replica in replicas for part in replica.parts.values()]
    spec = parts[0].spec if parts else unplaced_spec(plan, role)
    blocks = min((part.capacity.blocks for part in parts), default=spec.capacity.blocks)
    weight_bytes = spec.rank_model(0).weight_bytes
    if parts[0].gpu_share if parts else plan.resources.on_gpu:
        memory = GpuMemory(spec, section)
        blocks = blocks if parts else memory.least_blocks()
        device_bytes = memory.rank_bytes(blocks)
    else:
        device_bytes = weight_bytes + host_memory.process_bytes(spec, 0, on_gpu=False)
    cache_tokens = 0 if spec.model.pooling else spec.groups * blocks * spec.capacity.block_size
    tower_bytes = tower_memory(spec.engine_settings()).weight_bytes
    return RoleSummary(
        replicas=section.replicas,
        data_parallel_size=spec.groups,
        tensor_parallel_size=spec.ranks,
        ranks=section.replicas * spec.replica_ranks,
        hosts=len({part.host for part in parts}) or None,
        weight_bytes_per_rank=weight_bytes + tower_bytes,
        device_bytes_per_rank=device_bytes,
        cache_tokens_per_replica=cache_tokens,
        vision_tower_bytes=tower_bytes,
    )
