"""The process that owns a cluster: its Ray, its phases, and the state that it publishes."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
from msgspec.structs import replace

from cluster.host.machine import Machine
from cluster.host.node_agent import ModelOrder, NodeAgent, sample_weights
from cluster.host.process_setup import return_home, start_logging
from cluster.host.processes import descendants, kill_trees, reap_children, with_descendants
from cluster.planning.deployment import DeploymentPlan, ResourcePlan
from cluster.planning.kv_store import pool_memory_bytes
from cluster.planning.placement import Placement
from cluster.ray_runtime.bootstrap import attach_to_ray, start_private_ray
from cluster.ray_runtime.nodes import Nodes
from cluster.supervisor import control
from cluster.supervisor.controller import ReplicaController
from cluster.supervisor.launch_input import LaunchInput
from cluster.supervisor.state import ClusterError, State, StateFolder
from engine.errors import ConfigError
from engine.protocol.messages import Role

log = logging.getLogger("cluster.supervisor")

_TICK_S = 0.05


class _Stopped(Exception):
    """The cluster was told to stop."""


class Supervisor:
    def __init__(
        self, folder: StateFolder, state: State, resources: ResourcePlan, orders: LaunchInput
    ) -> None:
        self._folder, self._state, self._orders = folder, state, orders
        self._resources, self._config = resources, resources.config
        self._is_signalled = False

    def run(self) -> None:
        try:
            agent = self._start_ray()
            # After Ray, which sets a handler of its own.
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_signalled", True))
            # Not asyncio.run, which would wait for calls that are under way.
            asyncio.new_event_loop().run_until_complete(self._supervise(agent))
        except Exception as raised:
            error: BaseException = raised
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not isinstance(error, _Stopped):
                log.exception("the cluster failed")
                see = (
                    ""
                    if isinstance(error, ConfigError)
                    else f". See `cluster logs {self._state.name}`"
                )
                self._state.phase, self._state.error = "failed", f"{error}{see}"
                self._state.error_is_config = isinstance(error, ConfigError)
                self._publish()
        finally:
            kill_trees([*self._state.processes, *descendants(psutil.Process())])
            reap_children()
            shutil.rmtree(self._state.ray_folder, ignore_errors=True)

    def _start_ray(self) -> NodeAgent:
        config, machine = self._config, Machine.probe()
        gpus = machine.find_gpus().usable if self._resources.backend in ("auto", "triton") else ()
        if config.ray.address:
            attach_to_ray(self._folder.path, config.ray.address)
        else:
            actors = max(2, len(self._resources.ports) + 1)
            start_private_ray(self._folder.path, self._state.ray_folder, config.ray, actors, gpus)
        return_home()  # Ray's processes have theirs by now.
        left_bytes = machine.memory_bytes - pool_memory_bytes(config)  # For this host's workers.
        return NodeAgent(self._folder.logs, dataclasses.replace(machine, memory_bytes=left_bytes))

    async def _supervise(self, agent: NodeAgent) -> None:
        self._sites = Nodes(agent, self._folder.logs)
        await self._sites.refresh()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._tend())
                starting = tasks.create_task(self._start(tasks))
                while not (self._is_signalled or self._orders.is_abandoned):
                    await asyncio.sleep(_TICK_S if self._state.phase == "starting" else 0.2)
                if starting.done():
                    self._state.phase = "draining"
                    self._publish("Draining")
                    await self._controller.router.finish_requests()
                raise _Stopped
        finally:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._sites.tend(), 2)
            await self._sites.end_all()

    async def _start(self, tasks: asyncio.TaskGroup) -> None:
        while not self._orders.has_next or self._orders.is_abandoned:
            await asyncio.sleep(_TICK_S)
        plan = self._orders.take(DeploymentPlan)
        self._model = model = _model_order(self._config.model, plan)
        placement = Placement(self._config, self._resources.transport, model)
        await self._gather_hosts(placement)
        self._publish("Starting the workers")
        parts = placement, self._sites, model, plan.router, self._state
        self._controller = ReplicaController(*parts, self._publish, tasks)
        await self._controller.start()
        if self._config.ray.spans_hosts:
            self._state.warnings += placement.warnings()
        self._control = await control.listen(self._state, self._carry_out)
        self._state.phase = "ready"
        self._publish("Serving")

    async def _gather_hosts(self, placement: Placement) -> None:
        """Waits for enough hosts to join, and settles `backend: auto` for all of them."""
        ray, started = self._config.ray, time.monotonic()
        while True:
            sites = await self._sites.refresh()
            lacks = [placement.shortfall(sites)]
            if len(sites) < ray.min_hosts:
                lacks.append(
                    f"ray.min_hosts: only {len(sites)} of {ray.min_hosts} hosts have joined"
                )
            if not any(lacks):
                break
            if time.monotonic() - started >= ray.patience_s:
                raise ConfigError(next(filter(None, lacks)))
            if (
                progress := f"Waiting for more hosts ({len(sites)} so far)"
            ) != self._state.progress:
                self._publish(progress)
            await asyncio.sleep(0.25)
        if (backend := self._resources.backend) == "auto":
            has_gpus = [await site.call("has_gpus") for site in sites if "GPU" in site.resources]
            backend = "triton" if any(has_gpus) else "cpu"
        self._state.backend = backend
        placement.config = replace(self._config, backend=backend)

    async def _tend(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self._sites.tend()
            if self._config.ray.spans_hosts or self._state.condition == "degraded":
                await self._sites.refresh()
                if not self._sites.local.is_alive:
                    raise ClusterError("this host's Ray node has died")

    async def _carry_out(self, command: control.Command) -> control.Reply:
        log.info("carrying out %s", command)
        match command:
            case control.Scale(prefill, decode):
                asked: dict[Role, int | None] = {"prefill": prefill, "decode": decode}
                given = {role: count for role, count in asked.items() if count is not None}
                await self._controller.scale(self._controller.counts() | given)
            case control.Drain(engine_id):
                await self._controller.drain(engine_id)
            case control.TimeLinks():
                if not (router := self._controller.router).actor or not router.is_serving:
                    raise ClusterError("the router is restarting. Try again once it is ready")
                links = await router.actor.call("time_links")
                spec = self._model.spec
                return control.Reply(
                    links=links, kv_token_bytes=spec.kv_token_bytes, state_bytes=spec.state_bytes
                )
        return control.Reply()

    def _publish(self, progress: str | None = None) -> None:
        state = self._state
        if progress:
            state.progress = progress
            log.info("%s", progress)
        # On somebody else's Ray, the workers are no descendants.
        workers = sites.local_processes() if (sites := getattr(self, "_sites", None)) else []
        state.processes = with_descendants([*state.processes, *workers])
        try:
            self._folder.write(state)
        except OSError as error:  # A full disk must not end a cluster that serves.
            if state.phase == "starting":
                raise
            log.error("cannot write the cluster's state: %s", error)


def _model_order(name: str, plan: DeploymentPlan) -> ModelOrder:
    folder, is_local = Path(plan.model_folder), Path(name).is_absolute()
    digest = sample_weights(folder) if is_local and plan.model.folder else None
    commit = None if is_local else folder.name
    return ModelOrder(name, plan.model, plan.router.max_model_len, commit, digest)


def main() -> None:
    """Runs in the cluster's state folder."""
    start_logging()
    folder, orders = StateFolder(Path.cwd()), LaunchInput()
    resources, state = orders.take(ResourcePlan), folder.read()
    assert state is not None
    Supervisor(folder, state, resources, orders).run()
    # Ray is gone, and its exit handlers would wait for it.
    os._exit(1 if state.error else 0)


if __name__ == "__main__":
    main()
