"""The memory plan: each worker's KV pool, and whether the whole cluster fits."""

import math

from cluster.config import RoleConfig
from cluster.units import format_bytes
from engine.errors import ConfigError
from engine.messages import Capacity, Role
from engine.models.spec import ModelSpec
from engine.settings import WorkerSettings
from kvtransfer.layout import slot_shape

# Resident sizes, rounded up: Python with torch and Ray's client; and Ray, router and launcher.
_WORKER_PROCESS_BYTES = 350 << 20
_SHARED_PROCESS_BYTES = 870 << 20
_GPU_PROCESS_BYTES = 3 << 29  # An allowance: CUDA's libraries and Triton's compiler come on top.


def pool_capacity(
    role: Role, section: RoleConfig, model: ModelSpec, max_model_len: int, max_num_seqs: int
) -> Capacity:
    block_bytes = section.block_size * model.kv_token_bytes
    if section.kv_cache_memory_bytes is None:
        longest = -(-max_model_len // section.block_size)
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
    return worker.engine.capacity.tokens * worker.engine.model.kv_token_bytes


def worker_bytes(worker: WorkerSettings) -> int:
    engine = worker.engine
    buffers = engine.model.activation_bytes(engine.max_step_tokens, engine.capacity.max_num_seqs)
    buffers += math.prod(slot_shape(worker)) + 4 * engine.max_model_len * engine.model.head_size
    return engine.model.weight_bytes + pool_bytes(worker) + buffers + _WORKER_PROCESS_BYTES


def require_host_fit(workers: list[WorkerSettings], available_bytes: int) -> int:
    """For workers on GPUs, whose weights and pools are not in the host's memory."""
    needed = sum(math.prod(slot_shape(worker)) + _GPU_PROCESS_BYTES for worker in workers)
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
    pools = sum(map(pool_bytes, workers))
    weights = workers[0].engine.model.weight_bytes
    if needed - pools < available_bytes:
        key = f"{max(workers, key=pool_bytes).role}.kv_cache_memory_bytes"
        fix = "Lower it, or max_model_len"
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
