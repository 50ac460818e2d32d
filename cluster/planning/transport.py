"""Which transport carries a cluster's handoffs."""

from cluster.config.schema import ClusterConfig
from engine.errors import ConfigError
from kvtransfer.transports.registry import (
    BETWEEN_HOSTS,
    DEFAULT_TRANSPORT,
    TRANSPORTS,
    TransportInfo,
)


def choose_transport(config: ClusterConfig) -> tuple[TransportInfo, str]:
    """Returns the transport, and the note that `cluster up` prints beside its name."""
    transfer = config.kv_transfer
    named = TRANSPORTS.get(transfer.transport)
    if (transfer.protocol != "tcp" or transfer.device) and not (named and named.takes_protocol):
        owner = next(info for info in TRANSPORTS.values() if info.takes_protocol)
        raise ConfigError(
            f"kv_transfer: `protocol` and `device` are {owner.title}'s."
            f" Add `transport: {owner.name}`"
        )
    if not config.prefill.replicas:
        return DEFAULT_TRANSPORT, "unused: decode workers prefill for themselves"
    if named:
        protocol = f"over {transfer.protocol}" if named.takes_protocol else ""
        return named, "; ".join(filter(None, (protocol, named.exposure)))
    if not config.ray.spans_hosts:
        reason = f"{BETWEEN_HOSTS.title} would listen on every interface"
        return DEFAULT_TRANSPORT, f"the cluster is on one host, and {reason}"
    if missing := BETWEEN_HOSTS.missing_reason():
        return DEFAULT_TRANSPORT, missing
    return BETWEEN_HOSTS, f"over tcp, because the cluster spans hosts; {BETWEEN_HOSTS.exposure}"
