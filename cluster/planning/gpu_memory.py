"""The memory plan for a worker on a GPU.

It is an estimate, so that a plan that cannot work is refused before any weights are fetched. Each
worker then sizes its pool from what a profiling run has really taken.
"""

import bisect
import math

from msgspec.structs import replace

from cluster.config.schema import RoleConfig
from cluster.config.values import format_bytes
from cluster.planning.gpu_assignment import GpuAssignment
from decode.buckets import Buckets
from engine.config import KVCacheBudget, WorkerSettings
from engine.errors import ConfigError
from engine.models.spec import item_bytes
from engine.runner.kv_sizing import blocks_within, cache_bytes
from kvtransfer.handoff.layout import slot_shape

_DEFAULT_UTILIZATION = 0.9
# Allowances for what torch does not count: the CUDA context with its libraries' code, and a graph.
_CONTEXT_BYTES = 1 << 30
_GRAPH_BYTES = 4 << 20
_NCCL_BYTES = 1 << 30
_LOGIT_COPIES = 3
# For attention's and cuBLAS's workspaces, and the allocator's rounding.
_WORKSPACE_BYTES = 192 << 20
_FIXES = "raise gpu_memory_utilization or gpus, or lower max_num_batched_tokens or max_num_seqs"


def fit_to_gpu(worker: WorkerSettings, section: RoleConfig, seat: GpuAssignment) -> WorkerSettings:
    """The worker with its pool's budget and estimated size, unless the file gives a size."""
    engine, model, reserved = worker.engine, worker.engine.own_model, _reserved_bytes(worker)
    is_given = section.kv_cache_memory_bytes is not None
    utilization = 1 if is_given else section.gpu_memory_utilization or _DEFAULT_UTILIZATION
    budget = KVCacheBudget(seat.share * utilization, reserved)
    blocks = _estimate_blocks(worker, budget, seat, engine.max_model_len)
    if not _estimate_blocks(worker, budget, seat, 0):
        state_bytes = engine.capacity.max_num_seqs * model.state_bytes
        needed = _held_bytes(worker, 0) + reserved + state_bytes
        states = f" and {format_bytes(state_bytes)} for states" if state_bytes else ""
        raise ConfigError(
            f"{worker.role}.gpus: {worker.engine_id} has"
            f" {format_bytes(int(budget.gpu_share * seat.gpu.memory_bytes))} of its GPU"
            f" ({seat.gpu}), but needs {format_bytes(needed)} before any KV cache,"
            f" {format_bytes(model.weight_bytes)} of it for weights{states}. Use fewer replicas,"
            f" a larger tensor_parallel_size or a smaller model, {_FIXES}"
        )
    if not is_given:
        capacity = replace(engine.capacity, blocks=blocks)
        return replace(worker, engine=replace(engine, capacity=capacity, kv_budget=budget))
    if engine.capacity.blocks > blocks:
        most_bytes = blocks * engine.capacity.block_size * model.kv_token_bytes
        raise ConfigError(
            f"{worker.role}.kv_cache_memory_bytes: {worker.engine_id}'s share of its GPU"
            f" ({seat.gpu}) has room for {most_bytes >> 20}MiB at most. Lower it, or remove it"
        )
    return worker


def least_gpu_bytes(worker: WorkerSettings, section: RoleConfig) -> int:
    """Of each rank's GPU, for a pool that holds the longest sequence or has the file's size."""
    engine, capacity = worker.engine, worker.engine.capacity
    utilization = 1.0
    if section.kv_cache_memory_bytes is None:
        capacity = replace(capacity, blocks=capacity.blocks_for(engine.max_model_len) + 1)
        utilization = section.gpu_memory_utilization or _DEFAULT_UTILIZATION
    needed = _held_bytes(worker, engine.max_model_len) + _reserved_bytes(worker)
    needed += cache_bytes(engine.own_model, capacity)
    return math.ceil(needed / utilization / (section.gpus or 1))


def longest_estimate(worker: WorkerSettings, seat: GpuAssignment) -> int:
    """The largest max_model_len that fits, up to the one asked for. Its tables take memory too."""
    budget, capacity = worker.engine.kv_budget, worker.engine.capacity
    lengths = range(1, worker.engine.max_model_len + 1)
    if budget is None:
        return len(lengths)
    return bisect.bisect(
        lengths,
        False,
        key=lambda n: capacity.blocks_for(n) > _estimate_blocks(worker, budget, seat, n),
    )


def require_length(longest: list[tuple[WorkerSettings, int]]) -> None:
    """Takes the tokens that each worker can hold. A pool whose size the file gives may be small."""
    sized = [(worker, tokens) for worker, tokens in longest if worker.engine.kv_budget]
    worker, tokens = min(sized, key=lambda pair: pair[1], default=(None, math.inf))
    if worker and tokens < worker.engine.max_model_len:
        fix = f"Write `max_model_len: {tokens}`, or" if tokens > 2 else "Use a smaller model, or"
        raise ConfigError(
            f"max_model_len: {worker.engine.max_model_len} tokens do not fit in the KV cache that"
            f" {worker.engine_id}'s GPU has room for. {fix} under `{worker.role}:` {_FIXES}"
        )


def _reserved_bytes(worker: WorkerSettings) -> int:
    engine, (slots, frame_bytes) = worker.engine, slot_shape(worker)
    frames = 1 + (slots if worker.transfer.uses_rdma else 0)
    graphs = len(Buckets(engine, engine.capture_sizes).all)
    reserved = _CONTEXT_BYTES + _GRAPH_BYTES * graphs + frames * frame_bytes
    # Steering and log-probabilities work on copies of the logits, which the profile does not see.
    reserved += _LOGIT_COPIES * 4 * engine.max_samples * engine.model.vocab_size
    return reserved + _NCCL_BYTES * (engine.shard.ranks > 1)


def _estimate_blocks(
    worker: WorkerSettings, budget: KVCacheBudget, seat: GpuAssignment, length: int
) -> int:
    engine, held_bytes = worker.engine, _held_bytes(worker, length)
    return blocks_within(
        budget, engine.own_model, engine.capacity, seat.gpu.memory_bytes, held_bytes
    )


def _held_bytes(worker: WorkerSettings, max_model_len: int) -> int:
    engine = worker.engine
    model, rows = engine.own_model, engine.max_samples
    activations = model.activation_bytes(engine.max_step_tokens, rows, item_bytes(model.dtype))
    sampling = 4 * rows * model.vocab_size
    tables = 4 * (
        max_model_len * model.head_size + rows * engine.capacity.blocks_for(max_model_len)
    )
    # Dummy weights are put together on the GPU, which leaves holes between them.
    weights = model.weight_bytes + (0 if model.folder else model.weight_bytes // 16)
    return weights + activations + sampling + tables + _WORKSPACE_BYTES
