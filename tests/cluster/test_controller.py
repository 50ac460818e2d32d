"""ReplicaController with the real plan and supervisors, on stand-ins for Ray and its processes."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.host.node_agent import NodeAgent
from cluster.host.processes import ProcessId
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.ray_runtime.actors import Actor, ProcessDied
from cluster.ray_runtime.nodes import Node, Nodes, Unreachable
from cluster.supervisor.controller import ReplicaController
from cluster.supervisor.state import ClusterError, State
from engine.errors import ConfigError
from router.config import DispatcherView, RouterStatus
from tests.support.clusters import ROOT
from tests.support.virtual_time import now, run

MACHINE = Machine(tuple((cpu,) for cpu in range(8)), 16 << 30)
NO_PROCESS = ProcessId(2**22 + 1, 0)  # Linux has no such pid, so nothing is really pinned.


class FakeNode(Node):
    async def call(self, method, *arguments, timeout_s=None):
        if not (self.is_alive and self.answers):
            raise Unreachable(f"the host {self.address} does not answer")
        if method in (NodeAgent.facts, NodeAgent.require_weights):
            return method(self.agent, *arguments)
        if method is NodeAgent.release_unused:
            self.kept_weights, self.logged_generations = arguments
        if method is NodeAgent.dispatcher_port:
            return 40_000 + int(now())
        return "it was killed" if method is NodeAgent.cause_of_death else ""


class FakeNodes(Nodes):
    def __init__(self, count, folder):
        self._local_id, self._known = "1", {}
        for number in range(1, count + 1):
            agent = NodeAgent(folder, MACHINE)
            node = FakeNode(str(number), f"10.0.0.{number}", {"CPU": 1, "slot": 2})
            node.agent, node.local_agent = agent, agent if number == 1 else None
            self._known[node.ray_id] = node

    async def refresh(self):
        return [node for node in self._known.values() if node.is_alive]


class FakeGroup:
    def __init__(self, node_ids, needs):
        self.node_ids, self.ray_name = node_ids, f"group-{id(self)}"

    async def remove(self):
        pass


class FakeActor:
    ask = Actor.ask

    def __init__(self, cluster, name):
        self.cluster, self.name, self.death = cluster, name, asyncio.Event()
        self.is_frozen, self.ray_name = False, f"actor-{id(self)}"
        self.running_versions = set()  # A router has requests of these model versions.
        cluster.actors[name] = cluster.in_ray[self.ray_name] = self

    async def keep_core_table(self, path):
        pass

    async def claim_port(self, address, cluster_id):
        pass

    async def identify(self):
        return NO_PROCESS.pid, None

    async def load(self, settings, address=None):
        await asyncio.sleep(1)
        if self.name in self.cluster.unloadable:
            raise ConfigError(f"{self.name} has no weights")
        self.settings, self.address = settings, address
        self.cluster.events.append(f"load {self.name}")

    async def preload(self, imports):
        await asyncio.sleep(2)

    async def become(self, name, kind, log_path):
        self.cluster.events.append(f"{self.name} becomes {name}")
        self.name, self.cluster.actors[name] = name, self

    async def kill(self):
        self.cluster.events.append(f"kill {self.name}")
        self.cluster.in_ray.pop(self.ray_name, None)

    async def call(self, method, *arguments):
        if self.name.startswith("router") and not self.is_frozen:
            return await self._call_router(method.__name__, *arguments)
        if method.__name__ == "serve" or self.is_frozen:
            await self.death.wait()
            raise ProcessDied(self.name)
        if method.__name__ == "update":
            return self.cluster.view(*arguments)
        if method.__name__ == "reconfigure":
            return await self._reconfigure(*arguments)
        if method.__name__ == "report":
            return SimpleNamespace(graphs=1, capacity=self.settings.engine.capacity)
        return NO_PROCESS.pid if method.__name__ == "step_thread" else []

    async def _call_router(self, name, *arguments):
        if name == "reconfigure":
            return await self._reconfigure(*arguments)
        if name == "update":
            [self.dispatcher] = arguments
            versions = {model.version for model in self.settings.models} | self.running_versions
            return RouterStatus(self.dispatcher is not None, tuple(versions))
        if name != "serve":
            return self.cluster.events.append(f"{name} {self.name}")
        while not self.death.is_set():  # It serves until it dies, or has left with no request.
            told = {f"leave {self.name}", f"stop {self.name}"}.intersection(self.cluster.events)
            if told and not self.running_versions:
                return None
            await asyncio.sleep(0.1)
        raise ProcessDied(self.name)

    async def _reconfigure(self, settings):
        await asyncio.sleep(1)
        if self.death.is_set():
            raise ProcessDied(self.name)
        if self.name in self.cluster.unloadable:
            raise ConfigError(f"{self.name} refuses these settings")
        self.settings = settings
        self.cluster.events.append(f"reconfigure {self.name}")


class FakeCluster:
    def __init__(self, plan, nodes):
        self.plan, self.nodes = plan, nodes
        self.actors, self.events, self.unloadable, self.link_failures = {}, [], set(), []
        self.switching, self.digests, self.in_ray = (), {}, {}
        self.state = State("c", NO_PROCESS, "", "", backend="cpu")

    def publish(self, progress):
        pass

    def make_controller(self, secret=None):
        tasks = SimpleNamespace(create_task=asyncio.create_task)
        self.controller = ReplicaController(
            self.plan, self.digests, self.nodes, self.state, self.publish, tasks, secret
        )

    async def up(self):
        self.make_controller()
        await self.controller.reconcile(self.plan.resources.replicas)
        self.state.phase = "ready"
        self.events.clear()

    async def scale(self, prefill, decode):
        await self.controller.reconcile({"prefill": prefill, "decode": decode})

    def view(self, told):
        self.told, entries = told, told.workers
        switching, self.switching = self.switching, ()
        for entry in entries:
            if entry.is_leaving and f"drain {entry.engine_id}" not in self.events:
                self.events.append(f"drain {entry.engine_id}")
        serving = [entry.engine_id for entry in entries if entry.state == "serving"]
        silent = [name for name in serving if self.actors[name].is_frozen]
        alive = [name for name in serving if name not in silent]
        return DispatcherView(bool(alive), alive, alive, silent, self.link_failures, switching)

    def shown(self, field):
        return {worker.engine_id: getattr(worker, field) for worker in self.state.workers}


@pytest.fixture
def make(tiny, tmp_path, monkeypatch):
    def make(*overrides, nodes=1):
        keys = [f"model={tiny}", "backend=cpu", "kv_transfer.transport=zmq", *overrides]
        config = load_config(str(ROOT / "deploy/2p1d.yaml"), keys)
        plan = plan_deployment(plan_resources(config, MACHINE))
        cluster = FakeCluster(plan, FakeNodes(nodes, tmp_path))
        for module in ("workers.replica", "workers.spares", "routers.router", "routers.dispatcher"):
            actor = f"cluster.supervisor.{module}.Actor"
            monkeypatch.setattr(actor, lambda name, *_, **options: FakeActor(cluster, name))
        monkeypatch.setattr("cluster.supervisor.workers.replica.PlacementGroup", FakeGroup)
        return cluster

    return make


def scenario(test):
    """Runs an async test that takes the `make` fixture, on the virtual clock."""
    return lambda make: run(test(make))


@scenario
async def test_up_starts_the_planned_workers_with_one_secret(make):
    await (cluster := make()).up()
    assert cluster.shown("state") == dict.fromkeys(["prefill-0", "prefill-1", "decode-0"], "ready")
    assert cluster.shown("cpus")["decode-0"] == (4, 5, 6, 7)
    for worker in cluster.plan.workers:
        assert cluster.actors[worker.engine_id].settings.address == worker.address
    [secret] = {actor.settings.secret for actor in cluster.actors.values()}
    assert len(secret) == 64


@scenario
async def test_a_broken_link_fails_the_start(make):
    cluster = make()
    cluster.link_failures = ["prefill-0 cannot reach decode-0."]
    with pytest.raises(ClusterError, match=r"prefill-0 cannot reach decode-0$"):
        await cluster.up()


@scenario
async def test_new_workers_start_before_others_drain_and_leave(make):
    await (cluster := make()).up()
    await cluster.scale(prefill=1, decode=2)
    assert cluster.events == ["load decode-1", "drain prefill-1", "kill prefill-1"]
    assert cluster.shown("cpus") == {
        "prefill-0": (0, 1, 2, 3),
        "decode-0": (4, 5),
        "decode-1": (6, 7),
    }
    await cluster.scale(prefill=1, decode=2)
    assert len(cluster.events) == 3


@scenario
async def test_a_scale_that_fails_leaves_the_cluster_as_it_was(make):
    await (cluster := make()).up()
    before, cluster.unloadable = cluster.shown("cpus"), {"decode-2"}
    with pytest.raises(ConfigError, match="decode-2 has no weights"):
        await cluster.scale(prefill=1, decode=3)
    with pytest.raises(ConfigError, match="is full with 4 workers"):
        await cluster.scale(prefill=5, decode=1)
    assert cluster.shown("cpus") == before
    cluster.unloadable = set()
    await cluster.scale(prefill=2, decode=2)
    assert cluster.shown("kv_port")["decode-1"] == 28500


@scenario
async def test_the_last_ready_decode_worker_is_not_scaled_away(make):
    await (cluster := make("decode.replicas=2", "failover=false")).up()
    cluster.actors["decode-0"].death.set()
    await asyncio.sleep(5)
    with pytest.raises(ClusterError, match="no decode worker that is ready: decode-0 is failed"):
        await cluster.scale(prefill=2, decode=1)
    await cluster.controller.drain("decode-0")
    await cluster.scale(prefill=2, decode=1)
    assert cluster.state.condition == "ready"


@scenario
async def test_a_silent_worker_and_a_silent_dispatcher_are_restarted(make):
    await (cluster := make("silence_timeout_s=3")).up()
    cluster.actors["decode-0"].is_frozen = True
    await asyncio.sleep(5)
    assert cluster.shown("detail")["decode-0"].endswith("cut off: it was silent for 3 s")
    assert (cluster.shown("restarts")["decode-0"], cluster.state.condition) == (1, "ready")

    cluster.actors["dispatcher"].is_frozen, frozen_at = True, now()
    while "kill dispatcher" not in cluster.events:
        await asyncio.sleep(0.01)
    assert 3 <= now() - frozen_at < 3.6
    await asyncio.sleep(5)
    assert cluster.state.dispatcher.detail == "the dispatcher froze: it was silent for 3 s"
    assert (cluster.told.dispatcher_restarts, cluster.state.condition) == (1, "ready")


@scenario
async def test_a_worker_moves_when_its_node_is_lost(make):
    await (cluster := make("ray.host=10.0.0.1", "prefill.replicas=1", nodes=3)).up()
    assert cluster.shown("host") == {"prefill-0": "10.0.0.2", "decode-0": "10.0.0.1"}
    cluster.nodes.find("2").is_alive = False
    cluster.actors["prefill-0"].death.set()
    await asyncio.sleep(5)
    assert cluster.actors["prefill-0"].settings.address.host == "10.0.0.3"
    assert (cluster.shown("host")["prefill-0"], cluster.state.condition) == ("10.0.0.3", "ready")


@scenario
async def test_no_command_waits_for_a_frozen_dispatcher_that_nothing_restarts(make):
    await (cluster := make("failover=false")).up()
    cluster.actors["dispatcher"].is_frozen = True
    with pytest.raises(ClusterError, match=r"the dispatcher .* is frozen"):
        await cluster.controller.routers.time_links()
    with pytest.raises(ClusterError, match=r"the dispatcher .* is frozen"):
        await cluster.controller.drain("decode-0")


@scenario
async def test_a_restart_takes_the_spare_process_once_that_is_ready(make):
    await (cluster := make()).up()
    for wait_s, events in ((0, []), (5, ["spare becomes decode-0"])):
        await asyncio.sleep(wait_s)
        cluster.events.clear()
        cluster.actors["decode-0"].death.set()
        await asyncio.sleep(3)
        assert cluster.events == ["kill decode-0", *events, "load decode-0"]


@pytest.mark.parametrize("key", ["failover=false", "decode.env.A=1"])
def test_no_spare_process_stands_in_where_it_would_be_unused_or_wrong(make, key):
    async def test():
        await (cluster := make(key)).up()
        await asyncio.sleep(5)
        await cluster.controller.drain("decode-0")
        assert not any("spare" in event for event in cluster.events)

    run(test())


@scenario
async def test_workers_that_the_router_names_change_role_in_their_processes(make):
    await (cluster := make("prefill.replicas=3")).up()
    processes, cluster.switching = dict(cluster.actors), ("prefill-1", "prefill-2")
    await asyncio.sleep(5)
    assert cluster.shown("kv_port") == {
        "prefill-0": 28000, "decode-0": 28400, "decode-1": 28500, "decode-2": 28600,
    }  # fmt: skip
    assert cluster.actors["decode-1"] is processes["prefill-2"]
    assert cluster.actors["decode-1"].settings.engine.capture_sizes
    assert not any(event.startswith("kill") for event in cluster.events)
    assert (cluster.told.role_switches, cluster.told.role_limits.planned_prefill) == (2, 3)
    await cluster.scale(prefill=2, decode=1)
    assert list(cluster.shown("state")) == ["prefill-0", "prefill-1", "decode-0"]
    await asyncio.sleep(1)
    assert cluster.told.role_limits.planned_prefill == 2


@scenario
async def test_a_switch_that_is_stale_or_has_no_room_changes_nothing(make):
    await (cluster := make("decode.kv_port=28400-28499")).up()
    for cluster.switching in [("prefill-0",), ("decode-0",), ("prefill-7",), ("prefill-1",)]:
        await asyncio.sleep(2)
    assert (cluster.events, cluster.told.role_switches) == ([], 0)
    assert cluster.told.role_limits.most_decode == 1


@scenario
async def test_a_worker_that_fails_in_its_new_role_goes_back_to_its_old_one(make):
    await (cluster := make("failover=false")).up()
    cluster.switching, cluster.unloadable = ("prefill-1",), {"decode-1"}
    await asyncio.sleep(10)
    assert cluster.shown("state") == dict.fromkeys(["prefill-0", "prefill-1", "decode-0"], "ready")
    assert cluster.shown("detail")["prefill-1"].endswith("failed: decode-1 has no weights")
    assert (cluster.told.role_switches, cluster.told.role_limits.most_decode) == (0, 1)
    await asyncio.sleep(600)
    assert cluster.told.role_limits.most_decode is None


@scenario
async def test_commands_that_meet_a_switch_wait_for_it(make):
    await (cluster := make()).up()
    cluster.switching = ("prefill-1",)
    while "decode-1" not in cluster.shown("state"):
        await asyncio.sleep(0.01)
    with pytest.raises(ConfigError, match="has no 'prefill-1'"):
        await cluster.controller.drain("prefill-1")
    await cluster.controller.reconcile({"decode": 2})
    assert cluster.controller.replicas() == {"prefill": 2, "decode": 2}


GROUPS = ["decode.data_parallel_size=2", "decode.tensor_parallel_size=2"]
RANKS = ["decode-0-dp0", "decode-0-dp0.1", "decode-0-dp1", "decode-0-dp1.1"]


def has_restarted(events):
    """Every rank was killed before any loaded, and they loaded side by side."""
    kills, loads = ([f"{verb} {name}" for name in RANKS] for verb in ("kill", "load"))
    return (events[:4], sorted(events[4:])) == (kills, loads)


def start_ids(cluster):
    return {cluster.actors[name].settings.engine.replica.start_id for name in RANKS}


@scenario
async def test_a_replicas_groups_are_workers_that_come_and_go_together(make):
    await (cluster := make(*GROUPS)).up()
    assert [(e.engine_id, e.replica, e.address.port) for e in cluster.told.workers[1:]] == [
        ("prefill-1", "prefill-1", 28100),
        ("decode-0-dp0", "decode-0", 28400),
        ("decode-0-dp1", "decode-0", 28402),
    ]
    assert len(cluster.shown("rank_pids")["decode-0"]) == 4
    await cluster.controller.drain("decode-0-dp1")
    assert cluster.events[:2] == ["drain decode-0-dp0", "drain decode-0-dp1"]
    assert has_restarted(cluster.events[2:])
    await cluster.scale(prefill=2, decode=2)
    assert [entry.replica for entry in cluster.told.workers[4:]] == ["decode-1"] * 2
    await cluster.scale(prefill=2, decode=1)
    assert cluster.events[-4:] == [f"kill {name.replace('-0', '-1')}" for name in RANKS]


@scenario
async def test_any_ranks_death_or_any_groups_silence_restarts_the_whole_replica(make):
    await (cluster := make(*GROUPS)).up()
    for name, is_killed in [(name, True) for name in RANKS] + [(n, False) for n in RANKS[::2]]:
        [old_id], actor = start_ids(cluster), cluster.actors[name]
        cluster.events.clear()
        actor.death.set() if is_killed else setattr(actor, "is_frozen", True)
        await asyncio.sleep(10)
        [new_id] = start_ids(cluster)
        assert has_restarted(cluster.events) and new_id != old_id
        cause = f"{name} {'died' if is_killed else 'froze'}"
        assert cluster.shown("detail")["decode-0"].startswith(cause)
        assert cluster.state.condition == "ready"


@scenario
async def test_a_replica_leaves_a_silent_host_only_once_its_old_ranks_must_be_gone(make):
    keys = ["ray.host=10.0.0.1", "prefill.replicas=0", "decode.resources.slot=2", *GROUPS]
    await (cluster := make(*keys, nodes=3)).up()
    assert cluster.shown("rank_hosts")["decode-0"] == ["10.0.0.1"] * 2 + ["10.0.0.2"] * 2
    cluster.nodes.find("2").answers, cluster.actors["decode-0-dp1"].is_frozen = False, True
    await asyncio.sleep(50)
    assert cluster.events == [f"kill {name}" for name in RANKS]
    assert "10.0.0.2 does not answer" in cluster.shown("detail")["decode-0"]
    cluster.nodes.find("2").is_alive = False
    await asyncio.sleep(10)
    assert has_restarted(cluster.events) and cluster.state.condition == "ready"
    assert cluster.shown("rank_hosts")["decode-0"] == ["10.0.0.1"] * 2 + ["10.0.0.3"] * 2
    assert cluster.actors[RANKS[0]].settings.engine.replica.leaders[1].host == "10.0.0.3"


def test_each_host_verifies_a_drafters_own_checkpoint_too(make, tiny, tmp_path):
    small = shutil.copytree(tiny, tmp_path / "small")
    drafting = f"decode.speculative_config={{method: draft_model, model: {small}}}"
    cluster = make("ray.host=10.0.0.1", drafting, nodes=2)
    assert [source.name for source in cluster.plan.checkpoint.sources] == [str(tiny), str(small)]
    cluster.digests = {str(small): {"model.safetensors": "those of another drafter"}}
    with pytest.raises(ConfigError, match=f"the weights in {small} are not those"):
        run(cluster.up())


@pytest.mark.parametrize(
    "key", ["elastic=false", "prefill.env.A=1", "prefill.replicas=0", "decode.data_parallel_size=2"]
)
def test_the_router_is_told_when_no_worker_may_switch(make, key):
    async def test():
        await (cluster := make(key)).up()
        await asyncio.sleep(1)
        assert cluster.told.role_limits is None

    run(test())
