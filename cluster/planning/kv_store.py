"""What the KV store, the file's `kv_pool`, needs of the cluster, of its node and of the model."""

from cluster.config.schema import ClusterConfig
from cluster.config.values import format_bytes
from engine.errors import ConfigError
from engine.models.spec import ModelSpec
from kvtransfer.store.layout import ValueSizes, pool_blocks
from kvtransfer.store.master import master_program
from kvtransfer.transports import mooncake_setup

_LEAST_BYTES = 16 << 20  # Mooncake allocates no smaller segment.
# The master and the segment server take this much beside the store's own bytes, rounded up.
_PROCESS_BYTES = 160 << 20
_OR_REMOVE = "remove `kv_pool.size`"


def memory_bytes(config: ClusterConfig) -> int:
    """Returns what the KV store takes on the node of `cluster up`."""
    return 0 if config.kv_pool.size is None else config.kv_pool.size + _PROCESS_BYTES


def require_usable(config: ClusterConfig, available_bytes: int) -> None:
    """Refuses all that can be told without the model."""
    if (size := config.kv_pool.size) is None:
        return
    if not config.prefill.replicas:
        raise ConfigError(
            "kv_pool: only prefill workers use the KV store, and prefill.replicas is 0."
            f" Add one, or {_OR_REMOVE}"
        )
    if not config.enable_prefix_caching:
        raise ConfigError(
            "kv_pool: the KV store extends the prefix cache, and enable_prefix_caching is false."
            f" Set it to true, or {_OR_REMOVE}"
        )
    if size < _LEAST_BYTES:
        raise ConfigError(
            f"kv_pool.size: {format_bytes(size)} is too little: Mooncake needs"
            f" {format_bytes(_LEAST_BYTES)}. Give a unit, as in 1GiB, or remove the key"
        )
    if memory_bytes(config) > available_bytes:
        raise ConfigError(
            f"kv_pool.size: {format_bytes(size)} does not fit in this host's memory, of which"
            f" {format_bytes(available_bytes)} is available. Lower it"
        )
    if reason := mooncake_setup.missing_reason():
        raise ConfigError(f"kv_pool: {reason}. Or {_OR_REMOVE}")
    if not master_program():
        raise ConfigError(
            f"kv_pool: this Mooncake has no mooncake_master. Install its wheel, or {_OR_REMOVE}"
        )


def check_model(config: ClusterConfig, model: ModelSpec, max_model_len: int) -> list[str]:
    """Refuses a model that the KV store cannot serve, and returns any warnings."""
    if (size := config.kv_pool.size) is None:
        return []
    sizes = ValueSizes.of(model, config.prefill.block_size, max_model_len)
    if size < (least := sizes.least_pool_bytes):
        unit = "a checkpoint" if sizes.checkpoint_bytes else "a block"
        raise ConfigError(
            f"kv_pool.size: {format_bytes(size)} is too little: {unit} takes"
            f" {format_bytes(sizes.checkpoint_bytes or sizes.block_bytes)}."
            f" Write `size: {-(-least // 2**20)}MiB` or more"
        )
    if not sizes.has_kv or (tokens := capacity_tokens(config, model)) >= max_model_len:
        return []
    return [
        f"kv_pool.size: the KV store holds about {tokens} tokens, fewer than max_model_len"
        f" ({max_model_len}). Of a longer prompt it keeps the start"
    ]


def capacity_tokens(config: ClusterConfig, model: ModelSpec) -> int:
    """Counts only the layers that keep every token. Checkpoints take their room from these."""
    size = config.prefill.block_size
    block_bytes = ValueSizes.of(model, size, model.max_positions).block_bytes
    return size * pool_blocks(config.kv_pool.size or 0, block_bytes)
