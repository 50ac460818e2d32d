"""How a supervisor comes by its Ray: it starts one, or attaches to one that is running."""

import os
from collections.abc import Sequence

from cluster.host.gpu_probe import Gpu
from cluster.host.machine import Machine
from cluster.host.process_setup import return_home
from cluster.planning.deployment import ResourcePlan
from cluster.planning.node.backend import takes_gpus
from cluster.planning.routers import routers_on_head
from cluster.ray_runtime import bootstrap
from cluster.ray_runtime.ray_logs import log_ray_notices
from cluster.supervisor.state import SharedRay, State, StateFolder
from cluster.supervisor.takeover.records import ClusterRecord


class RayConnection:
    """A process can connect only once. After a failure, the next supervisor tries again."""

    def __init__(
        self,
        folder: StateFolder,
        state: State,
        resources: ResourcePlan,
        record: ClusterRecord | None,
    ) -> None:
        self._folder, self._state, self._resources = folder, state, resources
        self._config = resources.config.ray
        self.private = record.private_ray if record else None
        # A new Ray keeps the token, so that the hosts that had joined can join again.
        self.token = record.token if record else None
        if not (self._config.address or self.token):
            self.token = bootstrap.choose_token(self._config)

    def open(self, machine: Machine, presence_port: int | None) -> None:
        """Starts a new private Ray, or attaches to somebody else's."""
        if self._config.address:
            return self.attach()
        state, gpus = self._state, self._find_gpus(machine)
        ranks = max(1, sum(len(each.ranks) for each in self._resources.assignments))
        actors = ranks + routers_on_head(self._resources.config.router) + 1
        bootstrap.isolate(self._folder.path, self.token, gpus)
        self.private = bootstrap.start_private_ray(
            state.ray_folder, self._config, state.namespace, actors, gpus, presence_port
        )
        return self._finish()

    def attach(self) -> None:
        state, config = self._state, self._config
        if config.address:
            known = state.shared_ray
            address = known.address if known else bootstrap.find_ray(config.address)
            bootstrap.attach_to_ray(self._folder.path, address, state.namespace)
            credentials = {k: v for k, v in os.environ.items() if k.startswith("RAY_")}
            state.shared_ray = SharedRay(address, credentials)
        else:
            assert self.private is not None
            bootstrap.isolate(self._folder.path, self.token, ())
            bootstrap.attach_to_private_ray(self.private, state.ray_folder, config, state.namespace)
        self._finish()

    def _find_gpus(self, machine: Machine) -> Sequence[Gpu]:
        backend = self._resources.backend
        return machine.find_gpus(None).usable if backend is None or takes_gpus(backend) else ()

    @staticmethod
    def _finish() -> None:
        log_ray_notices()
        return_home()  # Ray's processes have inherited their own HOME by now.
