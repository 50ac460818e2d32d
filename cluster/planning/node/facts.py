"""All that planning knows of a node. The node finds it out once, and placement only reads it."""

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.config.values import PortRange
from cluster.host.machine import Core, Machine, ephemeral_ports
from cluster.planning.node.backend import BackendChoice, choose_backend
from engine.errors import ConfigError
from kvtransfer.transports.registry import transport_info

# Placement's id for the node of `cluster up`, which is planned before Ray has given it an id.
LOCAL_NODE = "local"


class NodeFacts(msgspec.Struct, frozen=True):
    host: str  # Its workers listen on this address.
    cores: tuple[Core, ...]
    memory_bytes: int
    ephemeral_ports: PortRange
    backend: BackendChoice
    store_bytes: int  # The KV store takes this much memory, if it is on this node.
    # It keeps a checkpoint in this folder, if `cluster up` found it in the key's.
    folders: dict[str, str] = {}


def find_facts(
    config: ClusterConfig,
    backend: str | None,
    transport: str,
    machine: Machine,
    host: str,
    store_bytes: int,
    folders: dict[str, str] | None = None,
) -> NodeFacts:
    """Runs on the node. It raises ConfigError if the node cannot run the backend or transport."""
    choice, transfer = choose_backend(config, backend, machine), config.kv_transfer
    info = transport_info(transport)
    if problem := info.setup_problem(transfer.protocol, transfer.device, bool(choice.gpus)):
        raise ConfigError(problem)
    ports = ephemeral_ports()
    return NodeFacts(
        host, machine.cores, machine.memory_bytes, ports, choice, store_bytes, folders or {}
    )
