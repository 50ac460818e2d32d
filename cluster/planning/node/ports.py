"""The port plan: which ports each part of a replica owns on its node, and the KV store's."""

import ipaddress
import itertools
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.config.values import PortRange
from cluster.planning.node.slots import ROLES, Part, Slots
from engine.errors import ConfigError, ConfigErrors
from engine.models.spec import part_of
from engine.protocol.messages import Role
from kvtransfer.transports.registry import (
    TRANSPORTS,
    TransportInfo,
    transport_info,
)

PORTS_PER_WORKER = 100
# The KV store is Mooncake's, so its processes treat their ports as that transport does.
STORE_LIBRARY = transport_info("mooncake")
# Nothing dials a rank's client of the KV store, so the ports of two starts are enough for it.
_STORE_CLIENT_PORTS = 2 * STORE_LIBRARY.ports.per_start
# A worker's share has room for any transport, so that a change of transport moves no kv_port.
_ANY_TRANSPORT_PORTS = max(info.ports.least for info in TRANSPORTS.values())
_DEFAULT_RANGES = MappingProxyType(
    {"prefill": PortRange(28000, 28399), "decode": PortRange(28400, 28799)}
)
_DEFAULT_STORE_RANGE = PortRange(28800, 28899)
_FORESEEN_WORKERS = 16
_FIRST_UNPRIVILEGED = 1024
_FIRST_MOVED = 20_000  # Ray's workers take the ports below it.


class PartPorts(msgspec.Struct, frozen=True):
    engine_id: str  # This is the replica's name.
    role: Role
    share: PortRange  # This much of its role's range is the part's. It holds the ranks' ports.
    ranks: tuple[int, ...]  # Each rank has one kv_port.
    transport: PortRange | None  # The ranks divide these among their transports.
    store: PortRange | None  # The ranks divide these among their clients of the KV store.
    rendezvous: int | None  # A replica that spans hosts meets here, on its first rank's.


class StorePorts(msgspec.Struct, frozen=True):
    master: int
    admin: int  # The master's HTTP server listens here.
    segment_server: PortRange


class _RolePorts:
    """A role's range on one node, and the size of each part's share of it. The largest decides."""

    def __init__(self, config: ClusterConfig, role: Role, slots: Slots, share_size: int) -> None:
        """A `share_size` other than 0 is that of the parts that already run."""
        section, workers = config.section(role), len(slots.of(role))
        # A share keeps its size, so the first ones leave room for all that autoscaling may add.
        self.is_for_autoscale = not share_size and _most_autoscaled(config) > workers
        if self.is_for_autoscale:
            workers = _most_autoscaled(config)
        self.role, self.key, self.workers = role, f"{role}.kv_port", workers
        self._replica_ranks = section.replica_ranks
        self.ranks = max(len(part.ranks) for part in slots.parts(role))
        self.rendezvous_ports = max(map(self.count_rendezvous_ports, slots.parts(role)))
        uses_store = role == "prefill" and config.kv_pool.size is not None
        self.store_ports = self.ranks * _STORE_CLIENT_PORTS if uses_store else 0
        needed = self.ranks * (1 + _ANY_TRANSPORT_PORTS) + self.rendezvous_ports + self.store_ports
        self.wanted_size = max(PORTS_PER_WORKER, needed, share_size)
        whole = _as_range(section.kv_port or _DEFAULT_RANGES[role], self.wanted_size * workers)
        if share_size and (most := len(whole.ports) // share_size) < workers:
            raise ConfigError(
                f"{self.key}: the range {whole} is full with {most}"
                f" worker{'s' if most > 1 else ''} of {share_size} ports each on a host."
                " Widen it, and run `cluster apply`"
            )
        self.range = _as_range(whole.first, share_size * workers) if share_size else whole
        self.share_size = min(self.wanted_size, len(self.range.ports) // workers)

    def count_rendezvous_ports(self, part: Part) -> int:
        return 1 if 0 in part.ranks and len(part.ranks) < self._replica_ranks else 0

    def owner(self, port: int) -> str:
        index = (port - self.range.first) // max(self.share_size, 1)
        name = f"{self.role}-{index}"
        return name if index < self.workers else f"{name}, if there were one"

    def refuse(self, port: int, problem: str, fix: str = "Move the range") -> ConfigError:
        return ConfigError(
            f"{self.key}: port {port} of {self.range} belongs to {self.owner(port)},"
            f" but {problem}. {fix}"
        )


def dispatcher_host(config: ClusterConfig, node_address: str | None) -> str:
    """The dispatcher stays on loopback unless routers on other hosts must reach it."""
    return node_address if config.router.resources and node_address else _loopback_host(config)


def _loopback_host(config: ClusterConfig) -> str:
    """Returns the loopback address of the routers' address family."""
    return "::1" if ":" in config.router.host else "127.0.0.1"


def worker_host(config: ClusterConfig) -> str:
    """Workers stay on loopback unless told otherwise."""
    host = config.kv_transfer.host or _loopback_host(config)
    if ipaddress.ip_address(host).is_unspecified:
        raise ConfigError(
            f"kv_transfer.host: workers give this address to their peers, so it cannot be {host}."
            " Write one address of this machine, such as 127.0.0.1"
        )
    return host


def plan_ports(
    config: ClusterConfig,
    slots: Slots,
    transport: TransportInfo,
    share_sizes: Mapping[Role, int] = MappingProxyType({}),
) -> list[PartPorts]:
    """A role's entry in `share_sizes` fixes the number of ports that each of its parts has."""
    roles = _role_ports(config, slots, share_sizes)
    errors = ConfigErrors()
    for ports in roles:
        with errors.catching():
            _check_size(ports, transport)
            _check_conflicts(ports, config, roles[0])
    errors.raise_any()
    taken = [PortRange(port, port) for port in _single_ports(config).values()]
    taken += [*config.kv_transfer.reserved_ports, *(ports.range for ports in roles)]
    taken.append(_as_range(config.kv_pool.port or _DEFAULT_STORE_RANGE, PORTS_PER_WORKER))
    workers: list[PartPorts] = []
    for ports in roles:
        libraries = [transport, *([STORE_LIBRARY] if ports.store_ports else [])]
        shift = _library_shift(ports, libraries, taken)
        taken.append(_shifted(ports.range, shift))
        workers += _divide(ports, slots, transport, shift)
    return workers


def plan_store_ports(config: ClusterConfig) -> StorePorts | None:
    if config.kv_pool.size is None:
        return None
    given = _as_range(config.kv_pool.port or _DEFAULT_STORE_RANGE, PORTS_PER_WORKER)
    needs, use_default = STORE_LIBRARY.ports, f"Write `port: {_DEFAULT_STORE_RANGE}`"

    def refuse(problem: str, fix: str = "Move the range") -> ConfigError:
        return ConfigError(f"kv_pool.port: {given} {problem}. {fix}")

    if len(given.ports) < 2 + needs.least:
        problem = f"is too small: the master needs 2 ports and pool-holder {needs.least}"
        raise refuse(problem, use_default)
    if given.first < _FIRST_UNPRIVILEGED:
        raise refuse("has ports below 1024, which are reserved for the system")
    rest = PortRange(given.first + 2, given.last)
    if rest.first in needs.ignored or rest.last in needs.ignored:
        raise refuse(f"cannot be used: {_why_ignored(STORE_LIBRARY)}", use_default)
    taken = [(key, PortRange(port, port)) for key, port in _single_ports(config).items()]
    taken += [("kv_transfer.reserved_ports", each) for each in config.kv_transfer.reserved_ports]
    taken += [(role.key, role.range) for role in _role_ports(config, Slots.whole(config), {})]
    for key, other in taken:
        if _first_shared(given, other):
            raise refuse(f"overlaps {key} ({other})", "Move one of them")
    return StorePorts(given.first, given.first + 1, rest)


def configured_ports(config: ClusterConfig) -> list[PortRange]:
    """Returns every port that the file gives to something, whether it is in use yet or not."""
    taken = [PortRange(port, port) for port in _single_ports(config).values()]
    taken += config.kv_transfer.reserved_ports
    taken.append(_as_range(config.kv_pool.port or _DEFAULT_STORE_RANGE, PORTS_PER_WORKER))
    for role in ROLES:
        workers = max(config.section(role).replicas, config.autoscale.max_workers or 0)
        given = config.section(role).kv_port or _DEFAULT_RANGES[role]
        # A range that is given by its base grows with `cluster scale` and `cluster apply`.
        taken.append(_as_range(given, PORTS_PER_WORKER * max(2 * workers, _FORESEEN_WORKERS)))
    return taken


def rank_ports(whole: PortRange, rank: int, ranks: int) -> PortRange:
    """Returns one rank's ports, of a range that so many ranks divide."""
    offsets = part_of(len(whole.ports), rank, ranks)
    return PortRange(whole.first + offsets[0], whole.first + offsets[-1])


def ephemeral_warnings(workers: Iterable[PartPorts], ephemeral: PortRange) -> list[str]:
    return [
        f"{worker.role}.kv_port: {worker.engine_id}'s ports {worker.share} reach into this system's"
        f" ephemeral range ({ephemeral}), where any outgoing connection can take one."
        f" Ports below {ephemeral.first} are safer"
        for worker in workers
        if _first_shared(worker.share, ephemeral)
    ]


def _role_ports(
    config: ClusterConfig, slots: Slots, share_sizes: Mapping[Role, int]
) -> list[_RolePorts]:
    return [
        _RolePorts(config, role, slots, share_sizes.get(role, 0))
        for role in ROLES
        if slots.of(role)
    ]


def _most_autoscaled(config: ClusterConfig) -> int:
    """Returns the most workers that `autoscale` may give one role on a cluster's only host."""
    if config.ray.spans_hosts or not config.autoscale.max_workers:
        return 0
    return config.autoscale.max_workers - min(config.prefill.replicas, config.decode.replicas, 1)


def _as_range(given: PortRange | int, count: int) -> PortRange:
    """A single port is a base, from which `count` ports are taken."""
    return PortRange(given, min(given + count - 1, 65535)) if isinstance(given, int) else given


def _first_shared(one: PortRange, other: PortRange) -> int | None:
    first = max(one.first, other.first)
    return first if first <= min(one.last, other.last) else None


def _single_ports(config: ClusterConfig) -> dict[str, int]:
    ray = {"ray.port": config.ray.port} if config.ray.host else {}
    port = config.router.dispatcher_port
    dispatcher = {"router.dispatcher_port": port} if port else {}
    return {"router.port": config.router.port} | dispatcher | ray


def _why_ignored(library: TransportInfo) -> str:
    ignored = library.ports.ignored
    return f"{library.title} ignores a range with an end in {ignored[0]}-{ignored[-1]}"


def _check_size(ports: _RolePorts, transport: TransportInfo) -> None:
    uses = {
        "its ranks": ports.ranks,
        "their rendezvous": ports.rendezvous_ports,
        transport.title: ports.ranks * transport.ports.least,
        "kv_pool": ports.store_ports,
    }
    if ports.share_size < (needed := sum(uses.values())):
        left_out, wanted = len(ports.range.ports) // needed, ports.wanted_size * ports.workers
        first = min(ports.range.first, 65536 - wanted)
        raise ConfigError(
            f"{ports.key}: {ports.range} is too small: {ports.role}-{left_out} does not fit after"
            f" port {ports.range.first + left_out * needed - 1}. Each worker needs {needed}"
            f" ({', '.join(f'{count} for {use}' for use, count in uses.items() if count)})."
            f" Write `kv_port: {first}-{first + wanted - 1}`"
            + (", or lower autoscale.max_workers" if ports.is_for_autoscale else "")
        )


def _check_conflicts(ports: _RolePorts, config: ClusterConfig, other: _RolePorts) -> None:
    if ports.range.first < _FIRST_UNPRIVILEGED:
        raise ports.refuse(ports.range.first, "ports below 1024 are reserved for the system")
    if other is not ports and (port := _first_shared(ports.range, other.range)):
        problem = (
            f"it overlaps {other.key} ({other.range}), where it belongs to {other.owner(port)}"
        )
        raise ports.refuse(port, problem, "Give each role a range of its own")
    for key, port in _single_ports(config).items():
        if port in ports.range.ports:
            raise ports.refuse(port, f"it is also {key}", "Move one of them")
    for reserved in config.kv_transfer.reserved_ports:
        if port := _first_shared(ports.range, reserved):
            raise ports.refuse(port, f"it is reserved (kv_transfer.reserved_ports has {reserved})")


def _divide(
    ports: _RolePorts, slots: Slots, transport: TransportInfo, shift: int
) -> Iterator[PartPorts]:
    """A share has the ranks' ports, any rendezvous, the transport's, and then the KV store's."""
    for index, part in enumerate(slots.of(ports.role)):
        if not part:
            continue
        share = _as_range(ports.range.first + index * ports.share_size, ports.share_size)
        ranks = tuple(share.ports[: len(part.ranks)])
        rendezvous = ranks[-1] + 1 if ports.count_rendezvous_ports(part) else None
        last = share.last - (len(ranks) * _STORE_CLIENT_PORTS if ports.store_ports else 0)
        rest = PortRange((rendezvous or ranks[-1]) + 1, last) if transport.ports.least else None
        store = PortRange(last + 1, share.last) if ports.store_ports else None
        if rest and _is_ignored(rest, transport):
            rest = _shifted(rest, shift)
        if store and _is_ignored(store, STORE_LIBRARY):
            store = _shifted(store, shift)
        yield PartPorts(part.replica, ports.role, share, ranks, rest, store, rendezvous)


def _library_shift(
    ports: _RolePorts, libraries: list[TransportInfo], taken: list[PortRange]
) -> int:
    """Returns by how much to lower the ports that a library would ignore, to reach free ones."""
    if not (ignoring := [each for each in libraries if _is_ignored(ports.range, each)]):
        return 0
    for shift in itertools.chain(range(10_000, 50_000, 10_000), range(1000, 50_000, 1000)):
        moved = _shifted(ports.range, shift)
        is_usable = moved.first >= _FIRST_MOVED and not any(
            _is_ignored(moved, x) for x in libraries
        )
        if is_usable and not any(_first_shared(moved, other) for other in taken):
            return shift
    fix = f"Write `kv_port: {_DEFAULT_RANGES[ports.role]}`"
    problem = f"{_why_ignored(ignoring[0])}, and no lower range is free for it"
    raise ports.refuse(ports.range.first, problem, fix)


def _is_ignored(ports: PortRange, library: TransportInfo) -> bool:
    ignored = library.ports.ignored
    return bool(ignored) and bool(_first_shared(ports, PortRange(ignored[0], ignored[-1])))


def _shifted(ports: PortRange, shift: int) -> PortRange:
    return PortRange(ports.first - shift, ports.last - shift)
