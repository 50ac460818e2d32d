"""Larger frames and prefill steps, for the workers whose GPUs have room for them."""

from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.planning.node.gpu_assignment import GpuAssignment
from cluster.planning.node.gpu_memory import GpuMemory
from cluster.planning.roles import RoleSpec
from engine.config import MOST_SLOTS_BYTES

_LARGE_PREFILL_TOKENS = 8192  # A step of a mixture of experts reads them all, whatever its size.
_MOST_COST = 0.04  # Together, they may take this share of the KV cache.


def sized_for(spec: RoleSpec, config: ClusterConfig, gpu: GpuAssignment) -> RoleSpec:
    """Never makes a worker too large for its GPU that would fit as `spec` has it."""
    if spec.replica_ranks > 1 and config.ray.spans_hosts:
        # Its ranks must agree, but each host plans its own.
        return replace(spec, slots_bytes=MOST_SLOTS_BYTES)
    section = config.section(spec.role)
    memory = GpuMemory(spec, section)
    least_blocks = max(memory.least_blocks(), (1 - _MOST_COST) * memory.room_blocks(gpu))

    def fits(larger: RoleSpec) -> bool:
        return GpuMemory(larger, section).room_blocks(gpu) >= least_blocks

    halved = (replace(spec, slots_bytes=MOST_SLOTS_BYTES >> times) for times in range(6))
    spec = next(filter(fits, halved), spec)
    # A windowed model's given cache has been divided into pools for the smaller step.
    is_open = not (section.max_num_batched_tokens or section.kv_cache_memory_bytes)
    larger = replace(spec, max_num_batched_tokens=_LARGE_PREFILL_TOKENS)
    return larger if spec.role == "prefill" and is_open and fits(larger) else spec
