"""Which transports carry a cluster's handoffs."""

from cluster.config.schema import ClusterConfig
from engine.errors import ConfigError
from kvtransfer.transports.registry import (
    BETWEEN_HOSTS,
    DEFAULT_TRANSPORT,
    TRANSPORTS,
    WITHIN_HOST,
    TransportInfo,
)


def choose_transport(config: ClusterConfig) -> tuple[TransportInfo, str]:
    """Returns the transport that can join any two workers, and the note beside its name."""
    transfer = config.kv_transfer
    named = TRANSPORTS.get(transfer.transport)
    if (transfer.protocol != "tcp" or transfer.device) and not (named and named.takes_protocol):
        owner = next(info for info in TRANSPORTS.values() if info.takes_protocol)
        raise ConfigError(
            f"kv_transfer: `protocol` and `device` are {owner.title}'s."
            f" Add `transport: {owner.name}`"
        )
    if named and named.is_read_in_place and config.ray.spans_hosts:
        raise ConfigError(
            f"kv_transfer.transport: {named.name} works only within a host, and with"
            f" `ray.{'host' if config.ray.host else 'address'}` the cluster may span several."
            " Write `transport: auto`, which takes it wherever two workers share a host"
        )
    if config.runner == "pooling":
        return DEFAULT_TRANSPORT, "unused: a pooling model has no KV cache"
    has_ipc = not (config.ray.spans_hosts or WITHIN_HOST.missing_reason())
    if not config.prefill.replicas:  # `cluster scale` may add some. Mooncake would need ports.
        later = WITHIN_HOST if has_ipc and named in (None, WITHIN_HOST) else DEFAULT_TRANSPORT
        return later, "unused: decode workers prefill for themselves"
    if named:
        protocol = f"over {transfer.protocol}" if named.takes_protocol else ""
        return named, "; ".join(filter(None, (protocol, named.exposure)))
    if not config.ray.spans_hosts:
        return WITHIN_HOST if has_ipc else DEFAULT_TRANSPORT, "the cluster is on one host"
    within = f", and {name} within one" if (name := transport_within_host(config)) else ""
    if missing := BETWEEN_HOSTS.missing_reason():
        return DEFAULT_TRANSPORT, f"between hosts{within}; {missing}"
    return BETWEEN_HOSTS, f"over tcp between hosts{within}; {BETWEEN_HOSTS.exposure}"


def transport_within_host(config: ClusterConfig) -> str:
    """Returns the name of another transport that workers on the same host take, if there is one."""
    has_choice = config.kv_transfer.transport not in TRANSPORTS and config.ray.spans_hosts
    return WITHIN_HOST.name if has_choice and not WITHIN_HOST.missing_reason() else ""
