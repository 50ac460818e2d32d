"""The shared KV pool's part of the plan: what it needs, and what its workers are told."""

from cluster.config.schema import ClusterConfig
from cluster.config.values import format_bytes
from cluster.planning.ports import WorkerPorts, pool_ports
from engine.errors import ConfigError
from engine.models.spec import ModelSpec
from engine.protocol.address import Address
from engine.protocol.kv_store import StoreAccess
from kvtransfer.store.layout import least_pool_bytes, pool_blocks
from kvtransfer.store.master import master_program
from kvtransfer.transports import mooncake_setup

_LEAST_BYTES = 16 << 20  # Mooncake allocates no less.
# Resident sizes, rounded up: the master, and the holder beside the pool itself.
_PROCESS_BYTES = 160 << 20
_OR_REMOVE = "remove `kv_pool.size`"


def pool_memory_bytes(config: ClusterConfig) -> int:
    """On the host of `cluster up`."""
    return 0 if config.kv_pool.size is None else config.kv_pool.size + _PROCESS_BYTES


def require_usable(config: ClusterConfig, available_bytes: int) -> None:
    """All that can be told without the model."""
    if (size := config.kv_pool.size) is None:
        return
    if not config.prefill.replicas:
        raise ConfigError(
            "kv_pool: only prefill workers use the pool, and prefill.replicas is 0."
            f" Add one, or {_OR_REMOVE}"
        )
    if not config.enable_prefix_caching:
        raise ConfigError(
            "kv_pool: the pool extends the prefix cache, and enable_prefix_caching is false."
            f" Set it to true, or {_OR_REMOVE}"
        )
    if size < _LEAST_BYTES:
        raise ConfigError(
            f"kv_pool.size: {format_bytes(size)} is too little: Mooncake needs"
            f" {format_bytes(_LEAST_BYTES)}. Give a unit, as in 1GiB, or remove the key"
        )
    if pool_memory_bytes(config) > available_bytes:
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
    """Returns warnings."""
    if (size := config.kv_pool.size) is None:
        return []
    if model.state_bytes:
        raise ConfigError(
            f"kv_pool: {model.family} has recurrent layers, whose state cannot be rebuilt from"
            f" blocks, so it has no prefix caching. To serve it, {_OR_REMOVE}"
        )
    block_bytes = config.prefill.block_size * model.kv_token_bytes
    if size < (least := least_pool_bytes(block_bytes)):
        raise ConfigError(
            f"kv_pool.size: {format_bytes(size)} is too little: a block takes"
            f" {format_bytes(block_bytes)}. Write `size: {-(-least // 2**20)}MiB` or more"
        )
    if (tokens := pool_tokens(config, model)) >= max_model_len:
        return []
    return [
        f"kv_pool.size: the pool holds about {tokens} tokens, fewer than max_model_len"
        f" ({max_model_len}). Of a longer prompt it keeps the start"
    ]


def pool_tokens(config: ClusterConfig, model: ModelSpec) -> int:
    size = config.prefill.block_size
    return size * pool_blocks(config.kv_pool.size or 0, size * model.kv_token_bytes)


def pool_access(config: ClusterConfig, ports: WorkerPorts) -> StoreAccess | None:
    """On several hosts, the supervisor puts in its own address."""
    pool, planned = config.kv_pool, pool_ports(config)
    if not (planned and pool.size and ports.couriers):
        return None
    return StoreAccess(
        size_bytes=pool.size,
        master=Address("127.0.0.1", planned.master),
        first_port=ports.couriers.first,
        last_port=ports.couriers.last,
        timeout_s=pool.timeout_s,
        always_fetch=pool.fetch == "always",
    )
