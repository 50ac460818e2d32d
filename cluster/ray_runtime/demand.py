"""Shows Ray's autoscaler the replicas for which no host has room, as pending placement groups.

`request_resources` would do that too, but a Ray has only one such request, which each caller
overwrites and which outlives its caller. A placement group is this cluster's own, and Ray removes
it when the supervisor ends, however that happens.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

Bundles = list[dict[str, float]]  # A replica has one bundle for each rank.


class HostDemand:
    def __init__(self) -> None:
        self._asked: tuple[list[Bundles], list[str]] = [], []
        self._groups: list[Any] = []

    async def ask(self, replicas: Sequence[Bundles], full_nodes: Sequence[str]) -> None:
        """Replaces the last request, which also frees what Ray has set aside for it on a new host.

        Ray does not count a host's ports or memory, so it is told which nodes are full.
        """
        asked = list(replicas), sorted(full_nodes) if replicas else []
        if asked != self._asked:
            await asyncio.to_thread(self._replace, *asked)
            self._asked = asked

    async def withdraw(self) -> None:
        await self.ask([], [])

    def _replace(self, replicas: list[Bundles], full_nodes: list[str]) -> None:
        import ray

        while self._groups:
            ray.util.remove_placement_group(self._groups.pop())
        elsewhere = {"ray.io/node-id": f"!in({','.join(full_nodes)})"}
        for bundles in replicas:
            selectors = [elsewhere] * len(bundles)
            self._groups.append(
                ray.util.placement_group(bundles, "PACK", bundle_label_selector=selectors)
            )
