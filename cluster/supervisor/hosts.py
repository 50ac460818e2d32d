"""Waiting for the hosts that a cluster needs to start, and choosing the backend for them."""

import asyncio
import time
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.host.node_agent import NodeAgent
from cluster.planning.node.backend import auto_backend, needs_real_gpus
from cluster.planning.offers import shortfall
from cluster.planning.routers import router_shortfall
from cluster.ray_runtime.nodes import Node, Nodes
from engine.errors import ConfigError
from engine.protocol.messages import Role

_RETURN_S = 60  # The hosts that a cluster had on a lost Ray have this long to join the new one.


async def wait_for_hosts(
    nodes: Nodes,
    config: ClusterConfig,
    replicas: Mapping[Role, int],
    backend: str | None,
    earlier_hosts: int,
    show: Callable[[str], None],
) -> str:
    """Returns the hosts' backend, once enough of them have joined for these replicas."""
    sections = {str(r): replace(config.section(r), replicas=count) for r, count in replicas.items()}
    config, ray, started, shown = replace(config, **sections), config.ray, time.monotonic(), 0
    while True:
        alive, waited_s = await nodes.refresh(), time.monotonic() - started
        if len(alive) >= earlier_hosts or waited_s >= _RETURN_S:
            lack = shortfall(config, offers := [node.offer for node in alive])
            lack = lack or router_shortfall(config.router, offers)
            if not lack and len(alive) < ray.min_hosts:
                lack = f"ray.min_hosts: only {len(alive)} of {ray.min_hosts} hosts have joined"
            if not lack:
                chosen = backend or await choose_auto_backend(alive)
                if not (lack := shortfall(config, offers, needs_real_gpus(chosen))):
                    return chosen
            if waited_s >= ray.patience_s:
                raise ConfigError(lack)
        if shown != len(alive):
            shown = len(alive)
            show(f"Waiting for more hosts ({shown} so far)")
        await asyncio.sleep(0.25)


async def choose_auto_backend(nodes: list[Node]) -> str:
    """All nodes run one backend. If any of them has a usable GPU, it is the one for GPUs."""
    for_gpus = auto_backend(on_gpu=True)
    for node in nodes:
        if "GPU" in node.resources and await node.call(NodeAgent.has_gpus, for_gpus):
            return for_gpus
    return auto_backend(on_gpu=False)
