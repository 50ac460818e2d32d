"""The plan of a node's main memory: what each rank takes, and whether they all fit."""

from collections.abc import Sequence

from cluster.config.values import format_bytes
from cluster.planning.node.tower_memory import tower_memory
from cluster.planning.roles import RoleSpec
from engine.config import EngineSettings
from engine.errors import ConfigError
from engine.lora.targets import lora_bytes
from engine.models.divided_experts import dispatch_bytes
from engine.models.spec import ModelSpec
from engine.runner.kv_sizing import cache_bytes

# These are resident sizes, rounded up.
_WORKER_PROCESS_BYTES = 350 << 20  # It covers Python with torch and Ray's client.
# It covers Ray, the first router, the dispatcher, the launcher and the spare processes.
_SHARED_PROCESS_BYTES = 1100 << 20
_ROUTER_PROCESS_BYTES = 300 << 20  # It covers the tokenizer of a large vocabulary.
_IMAGE_HELPER_BYTES = 500 << 20  # A router starts this process when it sees its first image.
_GPU_PROCESS_BYTES = 3 << 29  # It allows for CUDA's libraries and Triton's compiler as well.
_STORE_CLIENT_BYTES = 100 << 20  # It covers a rank's client of the KV store, with its buffers.


def token_counts_bytes(engine: EngineSettings) -> int:
    """The first rank samples, so it alone counts each request's tokens for the penalties."""
    if engine.shard.rank:
        return 0
    return 4 * (engine.capacity.max_num_seqs + 1) * engine.model.vocab_size


def process_bytes(spec: RoleSpec, rank: int, on_gpu: bool) -> int:
    """Returns what one of a replica's ranks takes beside the weights, with a full block pool."""
    beside_model = spec.frame_memory().host_bytes + (_STORE_CLIENT_BYTES if spec.uses_store else 0)
    engine = spec.engine_settings(rank)
    tower = tower_memory(engine)
    if on_gpu:
        return _GPU_PROCESS_BYTES + beside_model + tower.host_bytes
    # Unlike the text model's weights, the tower's are not shared among a node's workers.
    return _model_bytes(engine) + _WORKER_PROCESS_BYTES + beside_model + sum(tower)


def node_bytes(ranks: Sequence[tuple[RoleSpec, int]], on_gpu: bool) -> int:
    """Returns what a node needs beside the KV store. `ranks` has each rank's spec and number."""
    # The same rank of every attention group takes the same.
    kinds = {(id(spec), rank % spec.ranks): (spec, rank) for spec, rank in ranks}
    sizes = {kind: process_bytes(*each, on_gpu) for kind, each in kinds.items()}
    processes = sum(sizes[id(spec), rank % spec.ranks] for spec, rank in ranks)
    return processes + (0 if on_gpu else _weight_bytes(ranks)) + _SHARED_PROCESS_BYTES


def routers_bytes(routers: int, model: ModelSpec) -> int:
    """Returns what the routers take beyond the first one's own process."""
    helpers = routers * _IMAGE_HELPER_BYTES if model.vision else 0
    return (routers - 1) * _ROUTER_PROCESS_BYTES + helpers


def tower_fix(workers: Sequence[RoleSpec]) -> str:
    """Returns the last sentence of an error about memory, if a vision tower takes some of it."""
    if not any(spec.encodes_images for spec in workers):
        return ""
    return ". Or do without images, with `language_model_only: true`"


def require_fit(
    ranks: Sequence[tuple[RoleSpec, int]],
    on_gpu: bool,
    store_bytes: int,
    available_bytes: int,
    routers: int,
    model: ModelSpec,
) -> int:
    """Returns the memory that the node needs. `ranks` has each rank's spec and number."""
    further_routers = routers_bytes(routers, model) - routers_bytes(1, model)
    workers = [spec for spec, _ in ranks]
    needed = node_bytes(ranks, on_gpu) + routers_bytes(routers, model)
    if needed + store_bytes <= available_bytes:
        return needed + store_bytes
    available = format_bytes(available_bytes)
    if needed <= available_bytes:
        raise ConfigError(
            f"kv_pool.size: the KV store needs {format_bytes(store_bytes)} of memory and the rest"
            f" of the cluster {format_bytes(needed)}, but {available} is available. Lower it"
        )
    if needed - further_routers <= available_bytes:
        raise ConfigError(
            f"router.replicas: with {routers} routers the cluster needs {format_bytes(needed)} of"
            f" memory, but {available} is available. Use fewer"
        )
    if on_gpu or not workers:
        raise ConfigError(
            f"replicas: {len(ranks)} ranks need {format_bytes(needed)} of the host's memory,"
            f" but {available} is available. Use fewer{tower_fix(workers)}"
        )
    caches = sum(map(_pool_bytes, workers))
    if needed - caches < available_bytes:
        key = f"{max(workers, key=_pool_bytes).role}.kv_cache_memory_bytes"
        fix = "Lower it, or max_model_len"
        if model.state_bytes:
            fix += ", max_state_checkpoints, or max_num_seqs: each sequence has a state"
    else:
        key, fix = (
            "model",
            "Use a smaller model or dtype, quantization, fewer replicas or smaller batches",
        )
    if model.lora:
        fix += ". Or lower max_loras or max_lora_rank"
    raise ConfigError(
        f"{key}: the plan needs {format_bytes(needed)} of memory, but {available} is available"
        f" ({len(ranks)} ranks with {format_bytes(_weight_bytes(ranks))} of weights, and"
        f" {format_bytes(caches)} of KV cache). {fix}{tower_fix(workers)}"
    )


def _weight_bytes(ranks: Sequence[tuple[RoleSpec, int]]) -> int:
    copies = {spec.weights_name(rank) or at: (spec, rank) for at, (spec, rank) in enumerate(ranks)}
    return sum(spec.rank_model(rank).weight_bytes for spec, rank in copies.values())


def _pool_bytes(spec: RoleSpec) -> int:
    return cache_bytes(spec.engine_settings(), spec.capacity.blocks)


def _model_bytes(engine: EngineSettings) -> int:
    model = engine.own_model
    buffers = model.activation_bytes(engine.max_step_tokens, engine.max_samples)
    buffers += model.rope_bytes(engine.max_model_len) + token_counts_bytes(engine)
    buffers += dispatch_bytes(engine) + lora_bytes(model)
    return cache_bytes(engine, engine.capacity.blocks) + buffers
