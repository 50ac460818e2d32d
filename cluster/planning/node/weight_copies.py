"""Says what it costs when workers share a GPU, since each of them loads the weights."""

from collections import defaultdict

from cluster.config.auto_replicas import prefills_beside_decode
from cluster.config.schema import ClusterConfig
from cluster.config.values import format_bytes
from cluster.planning.node.gpu_assignment import GpuAssignment
from cluster.planning.node.gpu_memory import GpuMemory
from cluster.planning.placement import Placement
from cluster.planning.replicas import PartPlan


def weight_copy_warnings(config: ClusterConfig, placement: Placement) -> list[str]:
    """Returns at most one warning, about the GPU that has the most workers."""
    by_gpu: dict[tuple[str, str], list[PartPlan]] = defaultdict(list)
    for replica in placement.replicas.values():
        for node, part in replica.parts.items():
            if on := part.assignment.gpu:
                by_gpu[node, on.gpu.id].append(part)
    (_, gpu_id), sharers = max(
        by_gpu.items(), key=lambda item: len(item[1]), default=(("", ""), [])
    )
    if len(sharers) < 2:
        return []
    worker = min(sharers, key=lambda part: part.role != "decode")
    size = format_bytes(worker.spec.rank_model(0).weight_bytes)
    return [
        f"replicas: {len(sharers)} workers share GPU {gpu_id}, and each loads the weights ({size})."
        f"{_cost(config, worker, len(sharers))} {_fix(config, placement, len(worker.host_gpus))}"
    ]


def _cost(config: ClusterConfig, worker: PartPlan, copies: int) -> str:
    spec, on = worker.spec, worker.assignment.gpu
    assert on
    if not (token_bytes := worker.engine_settings().cache_sizes.token_bytes):
        return ""  # No layer keeps every token, so more memory would hold no more of them.
    if not worker.kv_budget:
        tokens = (copies - 1) * spec.rank_model(0).weight_bytes // token_bytes
        return f" The further copies take the memory of {tokens:,} tokens of KV cache."
    memory = GpuMemory(spec, config.section(spec.role))
    alone, _ = memory.size_cache(worker.engine_id, GpuAssignment(on.gpu, 1.0))
    return (
        f" That leaves {worker.engine_id} about {worker.capacity.tokens:,} tokens of KV cache,"
        f" where it would have {alone.tokens:,} with the GPU to itself."
    )


def _fix(config: ClusterConfig, placement: Placement, gpus: int) -> str:
    if len(placement.layouts) > 1 or config.prefill.gpus or config.decode.gpus:
        return "To load them once, remove the `gpus` keys, and have no more replicas than GPUs"
    if config.decode.replicas * config.decode.replica_ranks > gpus:
        return f"To load them once, write `decode.replicas: {gpus}` and `prefill.replicas: 0`"
    return f"To load them once, write `prefill.replicas: {prefills_beside_decode(config, gpus)}`"
