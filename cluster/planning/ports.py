"""The port plan: which ports each worker owns, and whether this machine will let it have them."""

import errno
import ipaddress
import socket
from pathlib import Path

import msgspec

from cluster.config.schema import ClusterConfig, RoleConfig
from cluster.config.values import PortRange
from engine.errors import ConfigError
from engine.models.spec import part_of
from engine.protocol.address import Address
from engine.protocol.messages import Role
from kvtransfer.transports.mooncake_setup import IGNORED_PORTS, MIN_PORTS, PORTS_PER_START

PORTS_PER_WORKER = 100
_DEFAULT_BASE, _DEFAULT_PORTS = 28000, 400
_FIRST_UNPRIVILEGED = 1024
_DEFAULT_POOL_BASE = 28800
_IGNORED = f"Mooncake ignores a range with an end in {IGNORED_PORTS[0]}-{IGNORED_PORTS[-1]}"
# A courier listens on two. Nothing dials them, so the next one can have them at once.
_COURIER_PORTS = 2 * PORTS_PER_START


class WorkerPorts(msgspec.Struct, frozen=True):
    engine_id: str
    role: Role
    share: PortRange
    ranks: tuple[int, ...]  # Each rank's kv_port.
    mooncake: PortRange | None
    couriers: PortRange | None = None  # For a prefill worker's ranks, with a shared pool.


class PoolPorts(msgspec.Struct, frozen=True):
    master: int
    admin: int  # The master's HTTP server.
    holder: PortRange


class _RolePorts:
    def __init__(self, role: Role, config: RoleConfig, has_pool: bool) -> None:
        self.role = role
        self.config = config
        self.key = f"{role}.kv_port"
        given, ranks = config.kv_port, config.tensor_parallel_size
        self.couriers = ranks * _COURIER_PORTS if has_pool and role == "prefill" else 0
        self.needed = ranks * (1 + MIN_PORTS) + self.couriers
        self.wanted = max(PORTS_PER_WORKER, self.needed)  # By each worker.
        if isinstance(given, int):
            given = PortRange(given, min(given + self.wanted * config.replicas - 1, 65535))
        first = _DEFAULT_BASE + (_DEFAULT_PORTS if role == "decode" else 0)
        self.range = given or PortRange(first, first + _DEFAULT_PORTS - 1)
        self.share_size = min(self.wanted, len(self.range.ports) // config.replicas)

    def owner(self, port: int) -> str:
        index = (port - self.range.first) // self.share_size
        name = f"{self.role}-{index}"
        return name if index < self.config.replicas else f"{name}, if there were one"

    def refuse(self, port: int, problem: str, fix: str = "Move the range") -> ConfigError:
        return ConfigError(
            f"{self.key}: port {port} of {self.range} belongs to {self.owner(port)},"
            f" but {problem}. {fix}"
        )

    def first_shared(self, other: PortRange) -> int | None:
        first = max(self.range.first, other.first)
        return first if first <= min(self.range.last, other.last) else None


def worker_host(config: ClusterConfig) -> str:
    """Workers stay on loopback unless told otherwise, in the router's address family."""
    host = config.kv_transfer.host or ("::1" if ":" in config.router.host else "127.0.0.1")
    if ipaddress.ip_address(host).is_unspecified:
        raise ConfigError(
            f"kv_transfer.host: workers give this address to their peers, so it cannot be {host}."
            " Write one address of this machine, such as 127.0.0.1"
        )
    return host


def plan_ports(config: ClusterConfig, mooncake: bool) -> list[WorkerPorts]:
    roles = _roles(config)
    for ports in roles:
        _check_size(ports, mooncake)
    for ports in roles:
        _check_conflicts(ports, config, roles[0])
    return [worker for ports in roles for worker in _divide(ports, mooncake)]


def _roles(config: ClusterConfig) -> list[_RolePorts]:
    sections: dict[Role, RoleConfig] = {"prefill": config.prefill, "decode": config.decode}
    has_pool = config.kv_pool.size is not None
    return [_RolePorts(role, own, has_pool) for role, own in sections.items() if own.replicas]


def pool_ports(config: ClusterConfig) -> PoolPorts | None:
    if config.kv_pool.size is None:
        return None
    given, needed = config.kv_pool.port or _DEFAULT_POOL_BASE, 2 + MIN_PORTS
    if isinstance(given, int):
        given = PortRange(given, min(given + PORTS_PER_WORKER - 1, 65535))

    def refuse(problem: str, fix: str = "Move the range") -> ConfigError:
        return ConfigError(f"kv_pool.port: {given} {problem}. {fix}")

    default = f"Write `port: {_DEFAULT_POOL_BASE}-{_DEFAULT_POOL_BASE + PORTS_PER_WORKER - 1}`"
    if len(given.ports) < needed:
        raise refuse(f"is too small: the master needs 2 ports and the holder {MIN_PORTS}", default)
    ports = PoolPorts(given.first, given.first + 1, PortRange(given.first + 2, given.last))
    if given.first < _FIRST_UNPRIVILEGED:
        raise refuse("has ports below 1024, which are reserved for the system")
    if ports.holder.first in IGNORED_PORTS or ports.holder.last in IGNORED_PORTS:
        raise refuse(f"cannot be used: {_IGNORED}", default)
    taken = [("router.port", PortRange(config.router.port, config.router.port))]
    taken += [("ray.port", PortRange(config.ray.port, config.ray.port))] * bool(config.ray.host)
    taken += [("kv_transfer.reserved_ports", r) for r in config.kv_transfer.reserved_ports]
    taken += [(role.key, role.range) for role in _roles(config)]
    for key, other in taken:
        if max(given.first, other.first) <= min(given.last, other.last):
            raise refuse(f"overlaps {key} ({other})", "Move one of them")
    return ports


def ports_for_more(role: Role, config: RoleConfig, share_size: int, has_pool: bool) -> PortRange:
    """The part of a role's range that gives each worker as many ports as the running ones have."""
    whole = _RolePorts(role, config, has_pool).range
    if (most := len(whole.ports) // share_size) < config.replicas:
        raise ConfigError(
            f"{role}.kv_port: the range {whole} is full with {most} worker{'s' * (most > 1)} of"
            f" {share_size} ports each on a host. Start the cluster with a wider one"
        )
    return PortRange(whole.first, whole.first + share_size * config.replicas - 1)


def _check_size(ports: _RolePorts, mooncake: bool) -> None:
    ranks, replicas = ports.config.tensor_parallel_size, ports.config.replicas
    needed = ports.needed if mooncake else ranks + ports.couriers
    uses = {"its ranks": ranks, "Mooncake": needed - ranks - ports.couriers}
    uses["kv_pool"] = ports.couriers
    if ports.share_size < needed:
        left_out = len(ports.range.ports) // needed
        first = min(ports.range.first, 65536 - ports.wanted * replicas)
        raise ConfigError(
            f"{ports.key}: {ports.range} is too small: {ports.role}-{left_out} does not fit after"
            f" port {ports.range.first + left_out * needed - 1}. Each worker needs {needed}"
            f" ({', '.join(f'{count} for {use}' for use, count in uses.items() if count)})."
            f" Write `kv_port: {first}-{first + ports.wanted * replicas - 1}`"
        )


def _check_conflicts(ports: _RolePorts, config: ClusterConfig, other: _RolePorts) -> None:
    if ports.range.first < _FIRST_UNPRIVILEGED:
        raise ports.refuse(ports.range.first, "ports below 1024 are reserved for the system")
    if other is not ports and (port := ports.first_shared(other.range)):
        problem = (
            f"it overlaps {other.key} ({other.range}), where it belongs to {other.owner(port)}"
        )
        raise ports.refuse(port, problem, "Give each role a range of its own")
    if port := ports.first_shared(PortRange(config.router.port, config.router.port)):
        raise ports.refuse(port, "it is also router.port", "Move one of them")
    if config.ray.host and (
        port := ports.first_shared(PortRange(config.ray.port, config.ray.port))
    ):
        raise ports.refuse(port, "it is also ray.port", "Move one of them")
    for reserved in config.kv_transfer.reserved_ports:
        if port := ports.first_shared(reserved):
            raise ports.refuse(port, f"it is reserved (kv_transfer.reserved_ports has {reserved})")


def _divide(ports: _RolePorts, mooncake: bool) -> list[WorkerPorts]:
    workers = []
    for index in range(ports.config.replicas):
        first = ports.range.first + index * ports.share_size
        share = PortRange(first, first + ports.share_size - 1)
        ranks = tuple(share.ports[: ports.config.tensor_parallel_size])
        last = share.last - ports.couriers
        rest = PortRange(ranks[-1] + 1, last) if mooncake else None
        couriers = PortRange(last + 1, share.last) if ports.couriers else None
        ends = (
            whole.first + part_of(len(whole.ports), rank, len(ranks))[end]
            for whole in filter(None, (rest, couriers))
            for rank in range(len(ranks))
            for end in (0, -1)
        )
        if ignored := [port for port in ends if port in IGNORED_PORTS]:
            base = _DEFAULT_BASE + (_DEFAULT_PORTS if ports.role == "decode" else 0)
            fix = f"Write `kv_port: {base}-{base + _DEFAULT_PORTS - 1}`"
            other_fix = "" if couriers else ", or use `transport: zmq`"
            raise ports.refuse(ignored[0], _IGNORED, fix + other_fix)
        name = f"{ports.role}-{index}"
        workers.append(WorkerPorts(name, ports.role, share, ranks, rest, couriers))
    return workers


def ephemeral_warnings(workers: list[WorkerPorts]) -> list[str]:
    try:
        first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    except OSError:
        first, last = 49152, 65535  # IANA's, which macOS and the BSDs use.
    return [
        f"{worker.role}.kv_port: {worker.engine_id}'s ports {worker.share} reach into this system's"
        f" ephemeral range ({first}-{last}), where any outgoing connection can take one."
        f" Ports below {first} are safer"
        for worker in workers
        if worker.share.first <= last and first <= worker.share.last
    ]


def check_free(router: Address, host: str, workers: list[WorkerPorts]) -> None:
    """An early, friendly test. Each process still binds, and keeps, its own ports."""
    if problem := _bind_problem(router, "router.host"):
        raise ConfigError(
            f"router.port: port {router.port} is {problem}. Free it, or choose another, as in"
            f" `--set router.port={router.port + 1}`"
        )
    check_workers_free(host, workers)


def check_ray_free(head: Address) -> None:
    if problem := _bind_problem(head, "ray.host"):
        raise ConfigError(f"ray.port: port {head.port} is {problem}. Free it, or choose another")


def check_workers_free(host: str, workers: list[WorkerPorts]) -> None:
    for worker in workers:
        key = f"{worker.role}.kv_port"
        for port in worker.ranks:
            if problem := _bind_problem(Address(host, port), "kv_transfer.host"):
                raise ConfigError(
                    f"{key}: {worker.engine_id}'s port {port} is {problem}."
                    " Free it, or move the range"
                )
        for ports in filter(None, (worker.mooncake, worker.couriers)):
            _check_mooncake_free(key, worker.engine_id, host, ports, len(worker.ranks))


def check_pool_free(host: str, ports: PoolPorts) -> None:
    for address in (Address(host, ports.master), Address("127.0.0.1", ports.admin)):
        if problem := _bind_problem(address, "ray.host"):
            raise ConfigError(
                f"kv_pool.port: the master's port {address.port} is {problem}. Free it, or move"
                f" the range, as in `--set kv_pool.port={ports.holder.last + 1}`"
            )
    _check_mooncake_free("kv_pool.port", "the holder", host, ports.holder, 1)


def _check_mooncake_free(key: str, owner: str, host: str, ports: PortRange, engines: int) -> None:
    # As Mooncake binds: on every interface, and not while a port is in TIME_WAIT.
    anywhere = (Address("::" if ":" in host else "0.0.0.0", port) for port in ports.ports)
    if sum(not _bind_problem(at, key, reuse=False) for at in anywhere) < PORTS_PER_START * engines:
        raise ConfigError(
            f"{key}: {owner}'s Mooncake ports {ports} are in use, or were within the last minute."
            " Wait, or widen the range"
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
