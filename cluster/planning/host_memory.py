"""The memory plan: each worker's KV pool, and whether the whole cluster fits."""

import math

from cluster.config.schema import RoleConfig
from cluster.config.values import format_bytes
from engine.config import WorkerSettings
from engine.errors import ConfigError
from engine.models.spec import ModelSpec
from engine.protocol.messages import Capacity, Role
from engine.runner.kv_sizing import cache_bytes
from kvtransfer.handoff.layout import slot_shape

# Resident sizes, rounded up: Python with torch and Ray's client; and Ray, router and launcher.
_WORKER_PROCESS_BYTES = 350 << 20
_SHARED_PROCESS_BYTES = 870 << 20
_GPU_PROCESS_BYTES = 3 << 29  # An allowance: CUDA's libraries and Triton's compiler come on top.
_COURIER_BYTES = 100 << 20  # A prefill rank's process for the shared pool, with their buffers.


def pool_capacity(
    role: Role, section: RoleConfig, model: ModelSpec, max_model_len: int, max_num_seqs: int
) -> Capacity:
    """`model` is one rank's shard."""
    block_bytes = section.block_size * model.kv_token_bytes
    longest = -(-max_model_len // section.block_size)
    if not block_bytes:  # No layer attends, so blocks only count tokens.
        blocks = longest * max_num_seqs
    elif section.kv_cache_memory_bytes is None:
        budget = (512 << 20 if role == "decode" else 192 << 20) // block_bytes
        blocks = max(longest, min(budget, longest * max_num_seqs))
    else:
        blocks = section.kv_cache_memory_bytes // block_bytes
    capacity = Capacity(blocks, section.block_size, max_num_seqs)
    if capacity.tokens < 3:  # The trial request at the start needs that many.
        raise ConfigError(
            f"{role}.kv_cache_memory_bytes: {format_bytes(section.kv_cache_memory_bytes or 0)} is"
            f" too little: a block takes {format_bytes(block_bytes)}. Give a unit, as in 512MiB"
        )
    return capacity


def pool_bytes(worker: WorkerSettings) -> int:
    """Of one rank, with its states."""
    return cache_bytes(worker.engine.own_model, worker.engine.capacity)


def worker_bytes(worker: WorkerSettings) -> int:
    return sum(_rank_bytes(worker.for_rank(rank, "")) for rank in range(worker.engine.shard.ranks))


def _rank_bytes(rank: WorkerSettings) -> int:
    engine, model = rank.engine, rank.engine.own_model
    buffers = model.activation_bytes(engine.max_step_tokens, engine.max_samples)
    buffers += math.prod(slot_shape(rank)) + 4 * engine.max_model_len * model.head_size
    processes = _WORKER_PROCESS_BYTES + _courier_bytes(rank)
    return model.weight_bytes + pool_bytes(rank) + buffers + processes


def _courier_bytes(worker: WorkerSettings) -> int:
    return _COURIER_BYTES if worker.kv_pool else 0


def require_host_fit(workers: list[WorkerSettings], available_bytes: int) -> int:
    """For workers on GPUs, whose weights and pools are not in the host's memory."""
    needed = sum(
        w.engine.shard.ranks * (math.prod(slot_shape(w)) + _GPU_PROCESS_BYTES + _courier_bytes(w))
        for w in workers
    )
    if (needed := needed + _SHARED_PROCESS_BYTES) > available_bytes:
        raise ConfigError(
            f"replicas: {len(workers)} workers need {format_bytes(needed)} of the host's memory,"
            f" but {format_bytes(available_bytes)} is available. Use fewer"
        )
    return needed


def require_fit(workers: list[WorkerSettings], available_bytes: int) -> int:
    """Returns what the cluster needs once its pools are full."""
    needed = sum(map(worker_bytes, workers)) + _SHARED_PROCESS_BYTES
    if needed <= available_bytes:
        return needed
    pools = sum(worker.engine.shard.ranks * pool_bytes(worker) for worker in workers)
    weights = workers[0].engine.model.weight_bytes
    if needed - pools < available_bytes:
        key = f"{max(workers, key=pool_bytes).role}.kv_cache_memory_bytes"
        fix = "Lower it, or max_model_len"
        if workers[0].engine.model.state_bytes:
            fix += ", or max_num_seqs: each sequence has a state"
    else:
        key, fix = "model", "Use a smaller model or dtype, fewer replicas or smaller batches"
    raise ConfigError(
        f"{key}: the plan needs {format_bytes(needed)} of memory, but"
        f" {format_bytes(available_bytes)} is available ({len(workers)} workers with"
        f" {format_bytes(weights)} of weights each, and {format_bytes(pools)} of KV cache). {fix}"
    )


def small_pool_warnings(workers: list[WorkerSettings]) -> list[str]:
    engines = {worker.role: worker.engine for worker in workers}
    return [
        f"{role}.kv_cache_memory_bytes: the pool holds {engine.capacity.tokens} tokens, fewer than"
        f" max_model_len ({engine.max_model_len}). Longer requests are refused"
        for role, engine in engines.items()
        if engine.capacity.tokens < engine.max_model_len
    ]
