"""One supervisor's time in charge of a cluster: its phases, and the state that it publishes.

The first supervisor starts the cluster. A later one adopts the processes that are running, or
starts them all again if their Ray is lost. Any of them may end the cluster, or leave it to the
standby.
"""

import asyncio
import contextlib
import importlib.metadata
import itertools
import logging
import os
import signal
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from cluster.host.hub_settings import read_hub_settings
from cluster.host.machine import Machine
from cluster.host.node_agent import NodeAgent
from cluster.host.pinning import pin
from cluster.planning.deployment import DeploymentPlan, ResourcePlan
from cluster.planning.model.vision import scaling_warnings
from cluster.planning.routers import DISPATCHER
from cluster.ray_runtime import presence
from cluster.ray_runtime.detached import Detached, remove_all
from cluster.ray_runtime.health import until_ray_is_lost
from cluster.ray_runtime.nodes import Nodes
from cluster.ray_runtime.ray_logs import PRUNING_S, keep_ray_logs, prune_ray_logs
from cluster.supervisor import control
from cluster.supervisor.controller import ReplicaController
from cluster.supervisor.hosts import wait_for_hosts
from cluster.supervisor.launch_input import LaunchInput
from cluster.supervisor.publisher import Publisher
from cluster.supervisor.ray_connection import RayConnection
from cluster.supervisor.restarts import restart_delay_s
from cluster.supervisor.rollout.apply import Applier, ApplyCommand, WeightDigests
from cluster.supervisor.state import FIRST_PROGRESS, ClusterError, State, StateFolder
from cluster.supervisor.takeover.leftovers import end_cluster, end_processes
from cluster.supervisor.takeover.records import ClusterRecord
from cluster.supervisor.takeover.standby import Standby
from cluster.supervisor.takeover.succession import RayLost, Stopped, leaves_to_standby
from engine.errors import ConfigError
from engine.models.spec.cache import CacheSizes
from engine.protocol.messages import Role

log = logging.getLogger("cluster.supervisor")

_TICK_S = 0.05
_DRAIN_WITHOUT_RAY_S = 10  # Ray ends this process a minute after it has lost its head.


class Supervisor:
    def __init__(
        self,
        folder: StateFolder,
        state: State,
        standby: Standby,
        launch_input: LaunchInput,
        resources: ResourcePlan,
        record: ClusterRecord | None = None,
    ) -> None:
        """`record` is what the last supervisor has left, if this is not the first."""
        self._folder, self._state, self._input, self._standby = folder, state, launch_input, standby
        self._resources, self._config = resources, resources.config
        self._ray = RayConnection(folder, state, resources, record)
        self._machine = Machine.probe()
        if record:
            self._machine = Machine(record.cores, record.memory_bytes, self._machine.find_gpus)
        self._agent = NodeAgent(folder.logs, self._machine)
        self._is_signalled = False
        self._applier: Applier | None = None
        self._files = Publisher(folder, state, self._agent, record)
        self._publish = self._files.publish

    def run(self) -> int:
        """Returns the exit status."""
        try:
            self._connect()
            self._publish()  # `cluster down` must know of a Ray before that has any actor.
            # This comes after Ray's start, which sets a handler of its own that exits.
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_signalled", True))
            # asyncio.run would wait for calls that are under way.
            asyncio.new_event_loop().run_until_complete(self._supervise())
        except SystemExit:
            pass
        except Exception as raised:
            if isinstance(error := _first_of(raised), RayLost):
                log.error("%s", error)
            elif not isinstance(error, Stopped):
                log.exception("the supervisor cannot go on")
            if self._leaves_to_standby(error):
                self._hand_over(error)
                return 1
            if not isinstance(error, Stopped):
                _record_failure(self._state, error)
        with contextlib.suppress(ClusterError):
            self._files.write()
        end_cluster(self._folder, self._state)
        return 1 if self._state.error else 0

    @property
    def _is_told_to_stop(self) -> bool:
        return self._is_signalled or self._input.is_abandoned or self._folder.stop_marker.exists()

    def _leaves_to_standby(self, error: BaseException) -> bool:
        record = self._files.record
        if self._is_told_to_stop or not (record and self._config.failover):
            return False
        return leaves_to_standby(error, self._state.phase, record.failed_starts)

    def _hand_over(self, error: BaseException) -> None:
        state, record = self._state, self._files.record
        assert record is not None
        if state.phase == "starting":
            self._files.record = replace(record, failed_starts=record.failed_starts + 1)
        elif isinstance(error, RayLost):
            state.phase = "starting"
        state.supervision.state, state.supervision.pid = "restarting", None
        state.supervision.detail = str(error) or repr(error)
        self._standby.keep(state)
        self._publish()

    def _connect(self) -> None:
        state, record, host = self._state, self._files.record, self._config.ray.host
        if not record:
            self._standby.inheritance.ends_frozen = self._config.failover
            if host and self._config.failover:
                self._standby.hand_down(presence.open_port(host))
            return self._ray.open(self._machine, self._standby.presence_port())
        if not self._config.failover and not self._is_told_to_stop:
            raise ClusterError(f"{state.supervision.detail}, and `failover: false` replaces none")
        loss = record.private_ray and record.private_ray.loss()
        if not loss and state.phase != "starting":
            return self._attach(record)
        if loss and state.phase != "starting":
            state.supervision.detail = loss
        if self._is_told_to_stop:
            raise Stopped
        self._clear(record)
        return self._ray.open(self._machine, self._standby.presence_port())

    def _attach(self, record: ClusterRecord) -> None:
        try:
            self._ray.attach()
        except ConfigError as error:
            dispatcher = record.nodes[0].processes.get(DISPATCHER)
            if self._state.shared_ray and dispatcher and dispatcher.find():
                raise ConnectionError(str(error)) from error  # Its head may come back.
            raise RayLost(str(error)) from error

    def _clear(self, record: ClusterRecord) -> None:
        """Ends what is left on a lost Ray, so that the cluster can start again."""
        state = self._state
        state.phase, state.workers, state.warnings = "starting", [], []
        state.routers, state.dispatcher, state.kv_pool = [], None, None
        self._publish(FIRST_PROGRESS)
        if record.private_ray and not record.failed_starts:
            keep_ray_logs(state.ray_folder, self._folder.logs / "ray.log")
        end_processes(self._folder, state, [state.standby] if state.standby else [])
        pin(os.getpid(), list(itertools.chain(*record.cores)))  # The new Ray inherits these.
        time.sleep(restart_delay_s(0, record.failed_starts))

    async def _supervise(self) -> None:
        self._nodes = Nodes(self._agent, self._folder.logs, self._hub_settings)
        await self._nodes.refresh()
        try:
            async with asyncio.TaskGroup() as tasks:
                ray_loss = tasks.create_task(until_ray_is_lost(self._nodes, self._ray.private))
                if self._state.phase == "starting":
                    tasks.create_task(self._start(tasks))
                else:
                    await self._adopt(tasks)
                self._control = await control.listen(self._state, self._carry_out)
                tasks.create_task(self._keep_files())
                while not (self._is_told_to_stop or ray_loss.done()):
                    await asyncio.sleep(_TICK_S if self._state.phase == "starting" else 0.2)
                    if self._files.record and self._standby.keep(self._state):
                        log.warning("the standby has ended or was stopped, and is replaced")
                        self._publish()
                if not ray_loss.done():
                    with contextlib.suppress(OSError):  # The next supervisor must stop too.
                        self._folder.stop_marker.touch(0o600)
                    await self._drain("Draining")
                    raise Stopped
                # Requests do not pass through Ray, so those that are running may still end well.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_WITHOUT_RAY_S):
                        await self._drain(f"Draining, because {ray_loss.result()}")
                raise RayLost(ray_loss.result())
        except Exception as raised:
            self._files.make_record = None
            if not self._leaves_to_standby(error := _first_of(raised)):
                await self._end_actors(is_ray_lost=isinstance(error, RayLost))
            raise

    async def _end_actors(self, is_ray_lost: bool) -> None:
        if is_ray_lost:
            keep_ray_logs(self._state.ray_folder, self._folder.logs / "ray.log")
        for last_call, timeout_s in ((self._nodes.poll, 2), (self._nodes.end_all, 12)):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(last_call(), timeout_s)
        if self._state.shared_ray and not is_ray_lost:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(remove_all(), 5)
                self._state.shared_ray = None

    async def _drain(self, progress: str) -> None:
        if self._state.phase in ("ready", "draining"):
            self._state.phase = "draining"
            if self._applier:
                self._applier.abandon()
            self._publish(progress)
            await self._controller.routers.finish_requests()

    def _hub_settings(self) -> dict[str, str]:
        """Other hosts get the Hub's token only if they have a model to download."""
        plans = self._applier.plans if self._applier else []
        configs = [plan.resources.config for plan in plans] or [self._config]
        names = [n for c in configs for n in (c.model, c.decode.speculative_config.model) if n]
        return {} if all(Path(name).is_absolute() for name in names) else read_hub_settings()

    async def _start(self, tasks: asyncio.TaskGroup) -> None:
        state, record = self._state, self._files.record
        plan = record.controller.plan if record else await self._receive_plan()
        if record:
            await remove_all()  # Somebody else's Ray may still have actors on other hosts.
            digests, secret = record.controller.current.weight_digests, record.controller.secret
            replicas, hosts = record.controller.replicas, record.hosts
        else:
            if any(not source.commit for source in plan.checkpoint.sources):
                self._publish("Reading the weights")
            digests, secret = await self._hash_weights(plan), None
            replicas, hosts = plan.resources.replicas, 1
        backend = record.controller.current.backend if record else plan.resources.backend
        state.backend = await wait_for_hosts(
            self._nodes, self._config, replicas, backend, hosts, self._publish
        )
        self._publish("Starting the workers")
        self._controller = ReplicaController(
            plan, digests, self._nodes, state, self._publish, tasks, secret
        )
        if record:
            await self._controller.start_again(record.controller)
        else:
            await self._controller.reconcile(replicas)
        if not self._resources.layout:  # Otherwise `cluster up` has printed them already.
            state.warnings += self._controller.placement.warnings()
        state.phase = "ready"
        self._applier = self._make_applier(tasks)
        self._applier.settle()
        self._take_charge("Serving")
        if not record:
            self._files.write()  # The launcher waits for this, so it has to succeed.

    async def _receive_plan(self) -> DeploymentPlan:
        while not self._input.has_next or self._input.is_abandoned:
            await asyncio.sleep(_TICK_S)
        return self._input.take(DeploymentPlan)

    async def _adopt(self, tasks: asyncio.TaskGroup) -> None:
        record, state = self._files.record, self._state
        assert record is not None
        if self._nodes.local.ray_id != record.nodes[0].ray_id:
            raise RayLost("this host's Ray node has been replaced")
        if state.phase == "draining" and not self._is_told_to_stop:
            raise RayLost(state.progress.removeprefix("Draining, because "))
        detached, earlier = await Detached.find(), record.controller
        self._nodes.adopt(record.nodes, detached)
        plan, digests = earlier.plan, earlier.current.weight_digests
        self._controller = ReplicaController(
            plan, digests, self._nodes, state, self._publish, tasks, earlier.secret
        )
        with self._files.held():
            self._controller.adopt(earlier, detached)
        self._take_charge(None)
        log.info("has adopted the cluster, after %s", state.supervision.detail)
        tasks.create_task(detached.remove())
        self._applier = self._make_applier(tasks)
        if not self._is_told_to_stop:
            self._applier.resume()

    def _make_applier(self, tasks: asyncio.TaskGroup) -> Applier:
        release, machine = importlib.metadata.version("kvbaton"), self._machine
        host = control.Host(release, machine.cores, machine.memory_bytes)
        return Applier(
            self._controller, self._state, host, self._publish, self._hash_weights, tasks
        )

    def _take_charge(self, progress: str | None) -> None:
        self._files.make_record = self._make_record
        self._state.supervision.state, self._state.supervision.pid = "ready", os.getpid()
        self._standby.keep(self._state)
        self._publish(progress)

    def _make_record(self) -> ClusterRecord:
        controller = self._controller.record()
        return ClusterRecord(
            self._machine.cores,
            self._machine.memory_bytes,
            self._ray.private,
            self._ray.token,
            self._nodes.record(),
            len({*self._controller.routers.node_ids, *controller.current.placement.layouts}),
            controller,
        )

    async def _hash_weights(self, plan: DeploymentPlan) -> WeightDigests:
        """A hub model needs no digests, since its commit names its weights."""
        folders = [source.name for source in plan.checkpoint.sources if not source.commit]
        call = self._nodes.local.call
        return {each: await call(NodeAgent.hash_weights, each, timeout_s=None) for each in folders}

    async def _keep_files(self) -> None:
        """Collects the other hosts' logs, and writes the state again if it is lost or stale."""
        for seconds in itertools.count(1):
            await asyncio.sleep(1)
            await self._nodes.poll()
            self._files.repair()
            if seconds % PRUNING_S == 0:
                prune_ray_logs(self._state.ray_folder)

    async def _carry_out(self, command: control.Command) -> control.Reply:
        assert self._applier is not None
        if isinstance(command, ApplyCommand):
            return await self._applier.carry_out(command)  # It may hold keys, so it is not logged.
        log.info("carrying out %s", command)
        if not isinstance(command, control.TimeLinks):
            self._applier.require_idle()
        match command:
            case control.Scale(prefill, decode):
                asked: dict[Role, int | None] = {"prefill": prefill, "decode": decode}
                given = {role: count for role, count in asked.items() if count is not None}
                await self._controller.reconcile(given)
                plan, replicas = self._controller.plan, self._controller.replicas()
                warnings = scaling_warnings(plan.resources.config, plan.checkpoint.model, replicas)
                return control.Reply(warnings=warnings)
            case control.Drain(engine_id):
                await self._controller.drain(engine_id)
            case control.TimeLinks():
                links = await self._controller.routers.time_links()
                sizes = CacheSizes.of(self._controller.plan.checkpoint.model.cache_specs)
                return control.Reply(links=links, cache_sizes=sizes)
        return control.Reply()


def start_cluster(folder: StateFolder, standby: Standby) -> int:
    launch_input = LaunchInput(folder)
    resources, state = launch_input.take(ResourcePlan), folder.read()
    assert state is not None
    return Supervisor(folder, state, standby, launch_input, resources).run()


def continue_cluster(folder: StateFolder, state: State, standby: Standby) -> int:
    """Runs in a standby that has become the supervisor."""
    log.error("takes over, because %s", state.supervision.detail)
    try:
        record = msgspec.json.decode(folder.record_file.read_bytes(), type=ClusterRecord)
    except (OSError, msgspec.DecodeError) as error:
        cause = f"{state.supervision.detail}, and its record cannot be read ({error})"
        _record_failure(state, ClusterError(cause))
        with contextlib.suppress(ClusterError):
            folder.write(state)
    else:
        if state.phase != "failed":
            time.sleep(restart_delay_s(standby.inheritance.deaths, 0))
            resources = record.controller.plan.resources
            return Supervisor(folder, state, standby, LaunchInput(folder), resources, record).run()
    end_cluster(folder, state)
    return 1


def _record_failure(state: State, error: BaseException) -> None:
    state.phase, state.error_is_config = "failed", isinstance(error, ConfigError)
    state.error = str(error)
    if isinstance(error, RayLost):
        state.error += ", so the cluster must be started again"
    if not state.error_is_config:
        state.error += f". See `cluster logs {state.name}`"


def _first_of(error: BaseException) -> BaseException:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error
