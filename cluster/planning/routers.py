"""Where the routers and the dispatcher run.

The dispatcher and the first router are on the host of `cluster up`, where the commands look for
them. So are the other routers, unless `router.resources` sends them to hosts that offer those.
"""

import ipaddress
from collections.abc import Iterator, Mapping, Sequence

from cluster.config.schema import ClusterConfig
from cluster.planning.node.slots import ROLES
from cluster.planning.offers import NodeOffer
from router.config import RouterConfig

ROUTER, DISPATCHER = "router", "dispatcher"
_ROUNDING = 1e-6


def router_names(config: RouterConfig) -> list[str]:
    return [f"{ROUTER}-{index}" for index in range(config.replicas)]


def routers_on_head(config: RouterConfig) -> int:
    return 1 if config.resources else config.replicas


def router_problems(config: ClusterConfig) -> Iterator[str]:
    router = config.router
    if router.dispatcher_port == router.port:
        yield f"router.dispatcher_port: {router.port} is also router.port. Move one of them"
    if config.ray.host and router.dispatcher_port == config.ray.port:
        yield f"router.dispatcher_port: {config.ray.port} is also ray.port. Move one of them"
    if not router.resources:
        return
    if not config.ray.spans_hosts:
        yield (
            "router.resources: it puts routers on other hosts, but this cluster has only one."
            " Set `ray.host` or `ray.address`, or remove the key"
        )
    if not ipaddress.ip_address(router.host).is_unspecified:
        yield (
            f"router.host: with router.resources, routers run on several hosts, and {router.host}"
            " does not reach them all. Write `host: 0.0.0.0`"
        )
    for role in ROLES:
        if shared := sorted(router.resources.keys() & config.section(role).resources.keys()):
            yield (
                f"router.resources: {role}.resources also asks for {shared[0]}."
                " Give the routers a resource of their own"
            )


def router_room(config: RouterConfig, offer: NodeOffer) -> int:
    """Returns how many routers a node's resources are enough for."""
    shares = (offer.resources.get(name, 0) / amount for name, amount in config.resources.items())
    return int(min(shares) + _ROUNDING)


def choose_router_node(
    config: RouterConfig, offers: Sequence[NodeOffer], placed: Mapping[str, int]
) -> NodeOffer | None:
    """Returns the node with the fewest routers that has room. `placed` counts them by node id."""
    fitting = (each for each in offers if placed.get(each.node_id, 0) < router_room(config, each))
    return min(fitting, key=lambda offer: placed.get(offer.node_id, 0), default=None)


def router_shortfall(config: RouterConfig, offers: Sequence[NodeOffer]) -> str | None:
    """Says why these nodes cannot hold the routers, or returns None."""
    if not config.resources:
        return None
    room, needed = sum(router_room(config, offer) for offer in offers), config.replicas - 1
    if room >= needed:
        return None
    wanted = ", ".join(f"{amount:g} of {name}" for name, amount in config.resources.items())
    return (
        f"router.resources: each router after the first needs {wanted}, and the hosts have room"
        f" for {room} of {needed}. Add a host with `cluster join --resources`, or lower"
        " router.replicas"
    )
