"""What a new supervisor makes of the last one's record. None of this needs Ray."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil
import pytest

from cluster.host.node_agent import NodeAgent
from cluster.host.processes import ProcessId
from cluster.ray_runtime.actors import ServeOnce
from cluster.ray_runtime.detached import Detached
from cluster.supervisor.restarts import MAX_FAILED_STARTS
from cluster.supervisor.state import ClusterError, State
from cluster.supervisor.takeover.records import ControllerRecord
from cluster.supervisor.takeover.succession import RayLost, Stopped, leaves_to_standby
from engine.errors import ConfigError
from tests.cluster import test_controller
from tests.cluster.test_controller import GROUPS, NO_PROCESS, RANKS, has_restarted
from tests.support.virtual_time import run

make = test_controller.make
OTHERS = ("router-0", "dispatcher", "spare", "spare-dispatcher")


@pytest.fixture
def up(make):
    """Starts a cluster whose `record` is the one that its supervisor last published."""

    async def up(*overrides, nodes=1):
        def publish(progress):
            cluster.record = msgspec.json.encode(cluster.controller.record())

        cluster = make(*overrides, nodes=nodes)
        cluster.publish = publish
        await cluster.up()
        await asyncio.sleep(3)  # The spare process is ready by then.
        return cluster

    return up


def scenario(test):
    return lambda up: run(test(up))


async def kill_supervisor(cluster):
    """Returns its record. Whatever it does as its tasks are cancelled does not count."""
    record = msgspec.json.decode(cluster.record, type=ControllerRecord)
    in_ray = dict(cluster.in_ray)
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    cluster.in_ray, cluster.events = in_ray, []
    return record


async def adopt(cluster, record):
    cluster.state = State("c", NO_PROCESS, "", "", backend="cpu", phase="ready")
    cluster.make_controller(record.secret)
    alive = {name: actor for name, actor in cluster.in_ray.items() if not actor.death.is_set()}
    cluster.in_ray = dict(alive)
    cluster.controller.adopt(record, detached := Detached(alive, {}))
    await detached.remove()
    await cluster.controller.undo_unfinished_change()
    await asyncio.sleep(10)


async def replace_supervisor_during(cluster, change, last_record):
    """The supervisor dies after so many records. Returns the last, or None if there are fewer."""
    publish, has_died, in_ray = cluster.publish, asyncio.Event(), []

    def publish_until_death(progress):
        if not has_died.is_set():
            publish(progress)
            in_ray.append(dict(cluster.in_ray))
        if len(in_ray) == last_record:
            has_died.set()

    cluster.controller._publish = publish_until_death
    change = asyncio.create_task(change)
    await asyncio.wait([asyncio.create_task(has_died.wait())], timeout=20)
    record = await kill_supervisor(cluster)
    assert change.done()
    if not has_died.is_set():
        return None
    cluster.in_ray = in_ray[-1]
    await adopt(cluster, record)
    return record


def running(cluster):
    return sorted(actor.name for actor in cluster.in_ray.values())


@scenario
async def test_adoption_changes_nothing_that_the_router_or_a_user_sees(up):
    cluster = await up("prefill.replicas=3")
    await cluster.scale(prefill=4, decode=1)
    await cluster.controller.drain("decode-0")
    cluster.switching = ("prefill-3",)
    await asyncio.sleep(10)
    before = cluster.told, cluster.state.workers, cluster.state.api_key, running(cluster)
    await adopt(cluster, await kill_supervisor(cluster))
    assert sorted(cluster.events) == ["kill spare", "kill spare-dispatcher"]
    assert (cluster.told, cluster.state.workers, cluster.state.api_key, running(cluster)) == before
    assert (cluster.told.role_switches, cluster.told.role_limits.planned_prefill) == (1, 4)

    await cluster.controller.reconcile({"decode": 2})
    assert cluster.shown("kv_port")["prefill-3"] == 28300
    assert (
        len(
            {
                actor.settings.secret
                for actor in cluster.actors.values()
                if "spare" not in actor.name
            }
        )
        == 1
    )


@scenario
async def test_what_died_without_a_supervisor_is_restarted_with_its_whole_replica(up):
    cluster = await up(*GROUPS)
    record = await kill_supervisor(cluster)
    cluster.actors[RANKS[1]].death.set()
    await adopt(cluster, record)
    events = [event for event in cluster.events if "spare" not in event]
    assert has_restarted([*events[:1], f"kill {RANKS[1]}", *events[1:]])
    assert cluster.shown("detail")["decode-0"] == "decode-0 died while there was no supervisor"
    assert cluster.shown("restarts") == {"prefill-0": 0, "prefill-1": 0, "decode-0": 1}
    assert cluster.state.condition == "ready"


@scenario
async def test_a_worker_that_was_given_up_stays_down_until_it_is_drained(up):
    cluster = await up()
    cluster.unloadable = {"prefill-1"}
    cluster.actors["prefill-1"].death.set()
    await asyncio.sleep(100)
    cluster.unloadable = set()
    await adopt(cluster, await kill_supervisor(cluster))
    assert cluster.shown("state")["prefill-1"] == "failed"
    await cluster.controller.drain("prefill-1")
    assert cluster.state.condition == "ready"


async def switch(cluster):
    cluster.switching = ("prefill-1",)


async def crash(cluster, name):
    cluster.actors[name].death.set()


CHANGES = {
    "scale": (lambda cluster: cluster.scale(prefill=1, decode=2), (1, 2)),
    "switch": (switch, (1, 2)),
    "drain": (lambda cluster: cluster.controller.drain("prefill-1"), (2, 1)),
    "worker's restart": (lambda cluster: crash(cluster, "prefill-1"), (2, 1)),
    "router's restart": (lambda cluster: crash(cluster, "router-0"), (2, 1)),
    "dispatcher's restart": (lambda cluster: crash(cluster, "dispatcher"), (2, 1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_whole_or_undone_after_whichever_record_the_supervisor_dies(up, change):
    begin, counts_after = CHANGES[change]

    async def die_after(last_record):
        """Returns the counts, or None if the change writes fewer records than that."""
        cluster = await up()
        untouched = [cluster.actors[name] for name in ("prefill-0", "decode-0")]
        if not await replace_supervisor_during(cluster, begin(cluster), last_record):
            return None
        assert {
            each.state
            for each in cluster.state.supervised.values()
            if each is not cluster.state.supervision
        } == {"ready"}
        assert running(cluster) == sorted([*cluster.shown("state"), *OTHERS])
        assert set(cluster.controller.placement.replicas) == set(cluster.shown("state"))
        assert all(actor.ray_name in cluster.in_ray for actor in untouched)
        return tuple(cluster.controller.replicas().values())

    outcomes = []
    while counts := run(die_after(len(outcomes) + 1)):
        outcomes.append(counts)
    assert len(outcomes) >= 5
    assert (outcomes[0], outcomes[-1], set(outcomes)) == (
        (2, 1),
        counts_after,
        {(2, 1), counts_after},
    )


@scenario
async def test_a_start_on_a_new_ray_has_the_last_counts_and_the_same_key(up):
    cluster = await up("router.api_key=k")
    await cluster.scale(prefill=1, decode=2)
    ports, secret = cluster.shown("kv_port"), cluster.actors["router-0"].settings.secret
    record = await kill_supervisor(cluster)
    cluster.state = State("c", NO_PROCESS, "", "", backend="cpu")
    cluster.make_controller(record.secret)
    await cluster.controller.start_again(record)
    assert (cluster.shown("kv_port"), cluster.actors["router-0"].settings.secret) == (ports, secret)
    assert set(cluster.controller.placement.replicas) == set(ports)


@pytest.mark.parametrize(
    ("error", "phase", "failed_starts", "goes_on"),
    [
        (KeyError("a bug"), "ready", 0, True),
        (RayLost(), "draining", 0, True),
        (ClusterError("the router does not start"), "ready", 0, False),
        (Stopped(), "starting", 0, False),
        (ConfigError("a port is in use"), "starting", MAX_FAILED_STARTS - 2, True),
        (ConfigError("a port is in use"), "starting", MAX_FAILED_STARTS - 1, False),
    ],
)
def test_only_a_verdict_on_the_cluster_ends_it(error, phase, failed_starts, goes_on):
    assert leaves_to_standby(error, phase, failed_starts) == goes_on


def test_a_service_runs_once_and_its_error_reaches_the_latest_caller():
    serve_once, has_begun, may_end, runs = ServeOnce(), threading.Event(), threading.Event(), []

    def serve():
        runs.append(has_begun.set())
        may_end.wait()
        raise ValueError("it broke")

    with ThreadPoolExecutor(3) as threads:
        first = threads.submit(serve_once, serve)
        has_begun.wait()
        later = [threads.submit(serve_once, serve) for _ in range(2)]
        try:
            assert threads.submit(len, runs).result(timeout=30) == 1  # A thread has become free.
        finally:
            may_end.set()
    errors = [str(call.exception()) for call in (first, *later)]
    assert (errors[0], sorted(errors[1:])) == ("it broke", ["None", "it broke"])


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_a_new_agent_shares_the_file_that_an_inherited_process_has_open(tmp_path):
    with (
        open(NodeAgent(tmp_path).shared_file("weights"), "rb") as weights,
        subprocess.Popen(["sleep", "99"], stdin=weights) as worker,
    ):
        agent = NodeAgent(tmp_path)
        agent.inherit({"decode-0": ProcessId.of(psutil.Process(worker.pid))})
        found = [os.stat(agent.shared_file(name)) for name in ("weights", "weight")]
        worker.kill()
        own = os.fstat(weights.fileno())
    assert [os.path.samestat(own, each) for each in found] == [True, False]
