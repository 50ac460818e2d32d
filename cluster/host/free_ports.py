"""Whether this host lets a cluster have its planned ports.

These tests only give an early, clear error. Each process still binds its own ports.
"""

import errno
import socket
import sys
from collections.abc import Iterable, Sequence

from cluster.config.values import PortRange
from cluster.host.router_port import claim_port, port_owners
from cluster.planning.node.ports import STORE_LIBRARY, PartPorts, StorePorts
from engine.errors import ConfigError
from engine.protocol.address import Address
from kvtransfer.transports.registry import TransportInfo, transport_info

_TRIES = 100


def check_router_free(router: Address) -> None:
    if problem := "in use" if port_owners(router) else _bind_problem(router, "router.host"):
        raise _router_port_error(router, problem)


def claim_router_port(router: Address, cluster_id: str) -> socket.socket | None:
    """Only the routers of one cluster may share a port. Keep the result while the router runs."""
    if sys.platform == "linux" and cluster_id not in port_owners(router):
        try:
            check_router_free(router)
        except ConfigError:
            if cluster_id not in port_owners(router):  # Another of ours may just have come.
                raise
    claim = claim_port(router, cluster_id)
    if claim and port_owners(router) - {cluster_id}:  # Two clusters are starting at once.
        claim.close()
        raise _router_port_error(router, "in use")
    return claim


def _router_port_error(router: Address, problem: str) -> ConfigError:
    return ConfigError(
        f"router.port: port {router.port} is {problem}. Free it, or choose another, as in"
        f" `--set router.port={router.port + 1}`"
    )


def check_dispatcher_free(address: Address) -> None:
    if problem := _bind_problem(address, "ray.host"):
        raise ConfigError(
            f"router.dispatcher_port: port {address.port} is {problem}. Free it, or choose another"
        )


def find_dispatcher_port(host: str, taken: Sequence[PortRange]) -> int:
    """Returns a free port outside `taken`, whose owners may bind theirs only later."""
    for _ in range(_TRIES):
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
            port: int = probe.getsockname()[1]
        if not any(port in each.ports for each in taken):
            return port
    raise ConfigError(
        "router.dispatcher_port: the system offers no port outside the cluster's ranges. Choose one"
    )


def check_ray_free(head: Address) -> None:
    if problem := _bind_problem(head, "ray.host"):
        raise ConfigError(f"ray.port: port {head.port} is {problem}. Free it, or choose another")


def check_workers_free(host: str, transport: str, workers: Iterable[PartPorts]) -> None:
    for worker in workers:
        key, name = f"{worker.role}.kv_port", worker.engine_id
        for port in filter(None, (*worker.ranks, worker.rendezvous)):
            if problem := _bind_problem(Address(host, port), "kv_transfer.host"):
                raise ConfigError(
                    f"{key}: {name}'s port {port} is {problem}. Free it, or move the range"
                )
        ranges = (worker.transport, transport_info(transport)), (worker.store, STORE_LIBRARY)
        for ports, library in ranges:
            if ports:
                _check_range_free(key, name, host, ports, library, len(worker.ranks))


def check_store_free(host: str, ports: StorePorts) -> None:
    for address in (Address(host, ports.master), Address("127.0.0.1", ports.admin)):
        if problem := _bind_problem(address, "ray.host"):
            raise ConfigError(
                f"kv_pool.port: the master's port {address.port} is {problem}. Free it, or move"
                f" the range, as in `--set kv_pool.port={ports.segment_server.last + 1}`"
            )
    _check_range_free("kv_pool.port", "pool-holder", host, ports.segment_server, STORE_LIBRARY, 1)


def ports_in_use(host: str, ports: Iterable[int]) -> list[int]:
    return [port for port in ports if _bind_problem(Address(host, port), "kv_transfer.host")]


def _check_range_free(
    key: str, owner: str, host: str, ports: PortRange, library: TransportInfo, processes: int
) -> None:
    # A library may bind every interface, and may not take a port that is in TIME_WAIT.
    anywhere = (Address("::" if ":" in host else "0.0.0.0", port) for port in ports.ports)
    free = sum(not _bind_problem(address, key, reuse=False) for address in anywhere)
    if free < library.ports.per_start * processes:
        raise ConfigError(
            f"{key}: {owner}'s {library.title} ports {ports} are in use, or were within the last"
            " minute. Wait, or widen the range"
        )


def _bind_problem(address: Address, host_key: str, reuse: bool = True) -> str | None:
    try:
        with socket.socket(socket.AF_INET6 if address.is_ipv6 else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse)
            probe.bind((address.host, address.port))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return "in use"
        if error.errno == errno.EACCES:
            return "not permitted to this user"
        raise ConfigError(
            f"{host_key}: cannot listen on {address.host} ({error.strerror})."
            " Write an address of this machine"
        ) from error
    return None
