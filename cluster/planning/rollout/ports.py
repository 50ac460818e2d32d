"""The ports of a new worker, while the workers of another generation are on its node.

Both generations divide the same ranges, and a worker listens on only a few ports of its share. So a
new worker keeps the share that it would have alone, and takes other ports within it. No range has
to be wider for a rollout, and afterwards each share is still there for `cluster scale`.
"""

from collections.abc import Collection, Iterable, Iterator

from msgspec.structs import replace

from cluster.config.values import PortRange
from cluster.planning.node.ports import PartPorts
from engine.errors import ConfigError


def own_ports(ports: PartPorts) -> set[int]:
    """Returns the ports that a part cannot do without. A transport takes any of its range."""
    rendezvous = [ports.rendezvous] if ports.rendezvous else []
    return {*ports.ranks, *rendezvous, *(ports.store.ports if ports.store else ())}


def avoiding(ports: PartPorts, taken: Collection[int], least_for_transport: int) -> PartPorts:
    """Moves the ranks' ports up, and the KV store's down, until none of them is taken.

    The transport's range lies between them, and shrinks by as much.
    """
    listening = len(ports.ranks) + (1 if ports.rendezvous else 0)
    first = PortRange(ports.ranks[0], ports.ranks[0] + listening - 1)
    spare = len(ports.share.ports) - listening - least_for_transport
    spare -= len(ports.store.ports) if ports.store else 0
    up = next(_free_shifts(first, range(spare + 1), taken), None)
    down: int | None = 0
    if ports.store and up is not None:
        down = next(_free_shifts(ports.store, range(0, up - spare - 1, -1), taken), None)
    if up is None or down is None:
        raise ConfigError(
            f"{ports.role}.kv_port: the running workers leave {ports.engine_id} too few of its"
            f" ports ({ports.share}), so the role needs a wider range or another"
        )
    transport = ports.transport
    if transport:
        between = PortRange(transport.first + up, transport.last + down)
        transport = _trimmed(between, taken, least_for_transport)
    return replace(
        ports,
        ranks=tuple(port + up for port in ports.ranks),
        rendezvous=ports.rendezvous and ports.rendezvous + up,
        transport=transport,
        store=ports.store and PortRange(ports.store.first + down, ports.store.last + down),
    )


def _free_shifts(ports: PortRange, shifts: Iterable[int], taken: Collection[int]) -> Iterator[int]:
    return (shift for shift in shifts if not any(port + shift in taken for port in ports.ports))


def _trimmed(ports: PortRange, taken: Collection[int], least: int) -> PortRange:
    """Returns the longest run of free ports, or the whole range if that run is too short.

    A transport skips a port that is in use, but it could take that of a worker that is restarting.
    """
    longest, first = range(0), ports.first
    for end in sorted({port for port in ports.ports if port in taken} | {ports.last + 1}):
        longest, first = max(longest, range(first, end), key=len), end + 1
    return PortRange(longest[0], longest[-1]) if len(longest) >= least else ports
