"""Chooses the node of a router, each time that it starts."""

import collections
from collections.abc import Iterable

from cluster.planning.routers import choose_router_node, router_names, router_shortfall
from cluster.ray_runtime.nodes import Node, Nodes, Unreachable
from engine.errors import ConfigError
from router.config import RouterConfig


class RouterPlacer:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes
        self._taken: dict[str, Node] = {}  # These routers hold `router.resources` on these nodes.

    async def place(self, name: str, config: RouterConfig) -> tuple[Node, dict[str, float]]:
        """Returns the node, and the resources to take there. A router stays while its host does."""
        if not _takes_resources(name, config):
            return self._nodes.local, {}
        answering = await self._answering()
        if self._taken.get(name) not in answering:
            self._taken.pop(name, None)
            placed = collections.Counter(node.offer.node_id for node in self._taken.values())
            if not (offer := choose_router_node(config, [n.offer for n in answering], placed)):
                raise Unreachable(f"no host that answers has the router.resources for {name}")
            self._taken[name] = self._nodes.find(offer.node_id)
        return self._taken[name], config.resources

    def adopt(self, name: str, node: Node, config: RouterConfig) -> None:
        if _takes_resources(name, config):
            self._taken[name] = node

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self._taken.pop(name, None)

    async def require_room(self, config: RouterConfig) -> None:
        if config.resources:
            offers = [node.offer for node in await self._answering()]
            if lack := router_shortfall(config, offers):
                raise ConfigError(lack)

    async def _answering(self) -> list[Node]:
        """The local node comes last, because it has the first router already."""
        alive = await self._nodes.refresh()
        return [node for node in (*alive[1:], *alive[:1]) if node.answers]


def _takes_resources(name: str, config: RouterConfig) -> bool:
    return bool(config.resources) and name != router_names(config)[0]
