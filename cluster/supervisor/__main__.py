"""The process that owns a cluster: its Ray, its phases, and the state that it publishes."""

import asyncio
import contextlib
import itertools
import logging
import os
import shutil
import signal
import time
from pathlib import Path

from cluster.host.hub_settings import read_hub_settings
from cluster.host.machine import Machine
from cluster.host.node_agent import NodeAgent
from cluster.host.process_setup import raise_file_limit, return_home, start_logging
from cluster.host.processes import kill_trees, reap_children, with_descendants
from cluster.planning.backend import auto_backend, needs_real_gpus, takes_gpus
from cluster.planning.checkpoint import Checkpoint
from cluster.planning.deployment import DeploymentPlan, ResourcePlan
from cluster.planning.offers import shortfall
from cluster.ray_runtime.bootstrap import attach_to_ray, start_private_ray
from cluster.ray_runtime.health import until_ray_is_lost
from cluster.ray_runtime.nodes import Node, Nodes
from cluster.ray_runtime.ray_logs import PRUNING_S, keep_ray_logs, log_ray_notices, prune_ray_logs
from cluster.supervisor import control
from cluster.supervisor.controller import ReplicaController
from cluster.supervisor.launch_input import LaunchInput
from cluster.supervisor.state import ClusterError, State, StateFolder
from engine.errors import ConfigError
from engine.models.spec.cache import CacheSizes
from engine.protocol.messages import Role

log = logging.getLogger("cluster.supervisor")

_TICK_S = 0.05
_DRAIN_WITHOUT_RAY_S = 10  # Ray ends this process a minute after it has lost its head.


class _Stopped(Exception):
    """The cluster was told to stop."""


class Supervisor:
    def __init__(
        self, folder: StateFolder, state: State, resources: ResourcePlan, launch_input: LaunchInput
    ) -> None:
        self._folder, self._state, self._input = folder, state, launch_input
        self._resources, self._config = resources, resources.config
        self._is_signalled = False
        self._agent: NodeAgent | None = None
        self._is_recorded = True  # Whether the state file is up to date.

    def run(self) -> None:
        try:
            agent = self._agent = self._start_ray()
            # This comes after Ray's start, which sets a handler of its own.
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_signalled", True))
            # asyncio.run would wait for calls that are under way.
            asyncio.new_event_loop().run_until_complete(self._supervise(agent))
        except Exception as raised:
            error: BaseException = raised
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not isinstance(error, _Stopped):
                log.exception("the cluster failed")
                is_config = isinstance(error, ConfigError)
                see = "" if is_config else f". See `cluster logs {self._state.name}`"
                self._state.phase, self._state.error = "failed", f"{error}{see}"
                self._state.error_is_config = is_config
                self._publish()
        finally:
            processes = with_descendants(self._folder.processes(self._state))
            kill_trees(process for process in processes if process.pid != os.getpid())
            reap_children()
            shutil.rmtree(self._state.ray_folder, ignore_errors=True)

    def _start_ray(self) -> NodeAgent:
        config, machine, backend = self._config, Machine.probe(), self._resources.backend
        gpus = machine.find_gpus(None).usable if backend is None or takes_gpus(backend) else ()
        if config.ray.address:
            attach_to_ray(self._folder.path, config.ray.address)
        else:
            actors = max(2, sum(len(each.ranks) for each in self._resources.assignments) + 1)
            start_private_ray(self._folder.path, self._state.ray_folder, config.ray, actors, gpus)
        log_ray_notices()
        return_home()  # Ray's processes have inherited their own HOME by now.
        return NodeAgent(self._folder.logs, machine)

    async def _supervise(self, agent: NodeAgent) -> None:
        self._nodes = Nodes(agent, self._folder.logs, self._hub_settings)
        await self._nodes.refresh()
        self._control = await control.listen(self._state, self._carry_out)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_files())
                ray_loss = tasks.create_task(until_ray_is_lost(self._nodes))
                tasks.create_task(self._start(tasks))
                while not (self._is_signalled or self._input.is_abandoned or ray_loss.done()):
                    await asyncio.sleep(_TICK_S if self._state.phase == "starting" else 0.2)
                if not ray_loss.done():
                    await self._drain("Draining")
                    raise _Stopped
                # Requests do not pass through Ray, so those that are running may still end well.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_WITHOUT_RAY_S):
                        await self._drain(f"Draining, because {ray_loss.result()}")
                keep_ray_logs(self._state.ray_folder, self._folder.logs / "ray.log")
                raise ClusterError(f"{ray_loss.result()}, so the cluster must be started again")
        finally:
            for last_call, timeout_s in ((self._nodes.poll, 2), (self._nodes.end_all, 12)):
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(last_call(), timeout_s)

    async def _drain(self, progress: str) -> None:
        if self._state.phase == "ready":
            self._state.phase = "draining"
            self._publish(progress)
            await self._controller.router.finish_requests()

    def _hub_settings(self) -> dict[str, str]:
        """Other hosts get the Hub's token only if they have a model to download."""
        names = filter(None, (self._config.model, self._config.decode.speculative_config.model))
        return {} if all(Path(name).is_absolute() for name in names) else read_hub_settings()

    async def _start(self, tasks: asyncio.TaskGroup) -> None:
        while not self._input.has_next or self._input.is_abandoned:
            await asyncio.sleep(_TICK_S)
        plan = self._input.take(DeploymentPlan)
        self._model = plan.checkpoint.model
        digests = await self._hash_weights(plan.checkpoint)
        self._state.backend = await self._wait_for_nodes()
        self._publish("Starting the workers")
        self._controller = ReplicaController(
            plan, digests, self._nodes, self._state, self._publish, tasks
        )
        await self._controller.reconcile(self._resources.replicas)
        if not self._resources.layout:  # Otherwise `cluster up` has printed them already.
            self._state.warnings += self._controller.placement.warnings()
        self._state.phase = "ready"
        self._publish("Serving")
        self._folder.write(self._state)  # The launcher waits for this, so it has to succeed.

    async def _hash_weights(self, checkpoint: Checkpoint) -> dict[str, dict[str, str]]:
        """A hub model needs no digests, since its commit names its weights."""
        if folders := [source.name for source in checkpoint.sources if not source.commit]:
            self._publish("Reading the weights")
        call = self._nodes.local.call
        return {each: await call(NodeAgent.hash_weights, each, timeout_s=None) for each in folders}

    async def _wait_for_nodes(self) -> str:
        """Returns the nodes' backend, once enough of them have joined."""
        ray, started = self._config.ray, time.monotonic()
        while True:
            nodes = await self._nodes.refresh()
            lack = shortfall(self._config, offers := [node.offer for node in nodes])
            if not lack and len(nodes) < ray.min_hosts:
                lack = f"ray.min_hosts: only {len(nodes)} of {ray.min_hosts} hosts have joined"
            if not lack:
                backend = self._resources.backend or await _choose_auto_backend(nodes)
                if not (lack := shortfall(self._config, offers, needs_real_gpus(backend))):
                    return backend
            if time.monotonic() - started >= ray.patience_s:
                raise ConfigError(lack)
            progress = f"Waiting for more hosts ({len(nodes)} so far)"
            if progress != self._state.progress:
                self._publish(progress)
            await asyncio.sleep(0.25)

    async def _keep_files(self) -> None:
        """Collects the other hosts' logs, and writes the state again if it is lost or stale."""
        for seconds in itertools.count(1):
            await asyncio.sleep(1)
            await self._nodes.poll()
            if not (self._is_recorded and self._folder.has_state):
                self._publish()
            if seconds % PRUNING_S == 0:
                prune_ray_logs(self._state.ray_folder)

    async def _carry_out(self, command: control.Command) -> control.Reply:
        log.info("carrying out %s", command)
        match command:
            case control.Scale(prefill, decode):
                asked: dict[Role, int | None] = {"prefill": prefill, "decode": decode}
                given = {role: count for role, count in asked.items() if count is not None}
                await self._controller.reconcile(given)
            case control.Drain(engine_id):
                await self._controller.drain(engine_id)
            case control.TimeLinks():
                links = await self._controller.router.time_links()
                sizes = CacheSizes.of(self._model.cache_specs)
                return control.Reply(links=links, cache_sizes=sizes)
        return control.Reply()

    def _publish(self, progress: str | None = None) -> None:
        state = self._state
        if progress:
            state.progress = progress
            log.info("%s", progress)
        # On somebody else's Ray, the workers are not this process's descendants.
        workers = self._agent.processes() if self._agent else []
        state.processes = with_descendants([*state.processes, *workers])
        try:
            self._folder.write(state)
        except ClusterError as error:  # A full disk must not end a cluster that serves.
            if state.phase == "starting":
                raise
            if self._is_recorded:
                log.error("%s", error)
            self._is_recorded = False
        else:
            self._is_recorded = True


async def _choose_auto_backend(nodes: list[Node]) -> str:
    """All nodes run one backend. If any of them has a usable GPU, it is the one for GPUs."""
    for_gpus = auto_backend(on_gpu=True)
    for node in nodes:
        if "GPU" in node.resources and await node.call(NodeAgent.has_gpus, for_gpus):
            return for_gpus
    return auto_backend(on_gpu=False)


def main() -> None:
    """Runs in the cluster's state folder."""
    folder, launch_input = StateFolder(Path.cwd()), LaunchInput()
    start_logging(folder.logs / "supervisor.log")
    raise_file_limit()
    resources, state = launch_input.take(ResourcePlan), folder.read()
    assert state is not None
    Supervisor(folder, state, resources, launch_input).run()
    # Ray is gone, and its exit handlers would wait for it.
    os._exit(1 if state.error else 0)


if __name__ == "__main__":
    main()
