"""A cluster's actors and placement groups, as Ray lists them in the cluster's own namespace.

As a program, it removes them all from somebody else's Ray. It then runs in the state folder.
"""

import asyncio
import contextlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from cluster.host.node_agent import NodeAgent
from cluster.ray_runtime.actors import Actor, PlacementGroup, group_prefix
from cluster.ray_runtime.bootstrap import attach_to_ray
from cluster.supervisor.state import StateFolder
from engine.errors import ConfigError

_AGENT_S = 3


@dataclass
class Detached:
    """What is in Ray and has not been claimed yet. The keys are the names that Ray knows."""

    actors: dict[str, Actor]
    groups: dict[str, PlacementGroup]

    @classmethod
    async def find(cls) -> "Detached":
        return await asyncio.to_thread(cls._list)

    @classmethod
    def _list(cls) -> "Detached":
        import ray

        found, prefix = cls({}, {}), group_prefix()
        for name in ray.util.list_named_actors():
            with contextlib.suppress(ValueError):
                found.actors[name] = Actor.find(name)
        for group in ray.util.placement_group_table().values():
            if group["name"].startswith(prefix) and group["state"] != "REMOVED":
                with contextlib.suppress(ValueError):
                    found.groups[group["name"]] = PlacementGroup.find(group["name"])
        return found

    def claim(self, ray_names: Mapping[str, str]) -> dict[str, Actor]:
        """Takes all of these actors, or none if one is gone. The keys are process names."""
        if not all(ray_name in self.actors for ray_name in ray_names.values()):
            return {}
        claimed = {name: self.actors.pop(ray_name) for name, ray_name in ray_names.items()}
        for name, actor in claimed.items():
            actor.name = name
        return claimed

    async def remove(self) -> None:
        await asyncio.gather(*(actor.kill() for actor in self.actors.values()))
        await asyncio.gather(*(group.remove() for group in self.groups.values()))


async def remove_all() -> None:
    """The agents first end the processes that they know, since Ray may not end a frozen one."""
    found = await Detached.find()
    agents = (actor for name, actor in found.actors.items() if name.startswith("agent-"))
    ends = (asyncio.wait_for(agent.call(NodeAgent.end_all), _AGENT_S) for agent in agents)
    await asyncio.gather(*ends, return_exceptions=True)
    await found.remove()


def main() -> None:
    folder = StateFolder(Path.cwd())
    state = folder.read()
    assert state is not None and state.shared_ray is not None
    os.environ.update(state.shared_ray.credentials)
    try:
        attach_to_ray(folder.path, state.shared_ray.address, state.namespace)
    except ConfigError as error:
        sys.exit(str(error))
    asyncio.run(remove_all())


if __name__ == "__main__":
    main()
