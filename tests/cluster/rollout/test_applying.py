"""`ReplicaController.apply` with real plans and supervisors, on stand-ins for Ray's processes."""

import asyncio
import os
import sys

import msgspec
import pytest

from cluster.config.loader import load_config
from cluster.host.node_agent import NodeAgent
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.supervisor.state import ClusterError, State
from engine.errors import ConfigError
from router.config import Changes, ScalingDecision
from tests.cluster import test_adoption, test_controller
from tests.cluster.test_adoption import (
    OTHERS,
    adopt,
    kill_supervisor,
    replace_supervisor_during,
    running,
    scenario,
)
from tests.cluster.test_controller import MACHINE, NO_PROCESS
from tests.support.clusters import ROOT
from tests.support.virtual_time import run

make, up = test_controller.make, test_adoption.up

FIRST = ["prefill-0", "prefill-1", "decode-0"]
WORKERS, MODEL, KEY = "decode.max_num_seqs=8", "max_model_len=256", "router.api_key=new"
PAIRS = "prefill.replicas=2", "decode.replicas=2"


def names(generation, first=FIRST):
    return [f"{name}-g{generation}" for name in first]


def plan_for(cluster, *overrides):
    keys = [f"model={cluster.plan.checkpoint.name}", "backend=cpu", "kv_transfer.transport=zmq"]
    config = load_config(str(ROOT / "deploy/2p1d.yaml"), [*keys, *overrides])
    return plan_deployment(plan_resources(config, MACHINE))


async def apply(cluster, *overrides, surge=True):
    cluster.events.clear()
    await cluster.controller.apply(plan_for(cluster, *overrides), {}, cluster.events.append, surge)


def routed(cluster):
    """Returns the model versions that take new requests, and whether the new key is needed."""
    settings = cluster.actors["router-0"].settings
    return [model.version for model in settings.models], settings.config.api_key is not None


def moves(cluster, *verbs):
    return [event for event in cluster.events if event.startswith(verbs) and "spare" not in event]


@scenario
async def test_a_change_of_keys_touches_no_worker_and_the_same_plan_nothing(up):
    await apply(cluster := await up(), KEY)
    assert moves(cluster, "load", "kill", "drain") == []
    assert (routed(cluster), cluster.controller.changes) == (([0], True), Changes(applied=1))
    await apply(cluster, KEY)
    assert (cluster.events, cluster.controller.changes) == ([], Changes(applied=1))


@scenario
async def test_a_change_of_counts_is_a_scale_and_is_undone_with_the_keys(up):
    cluster = await up()
    for cluster.unloadable in ({"decode-1"}, {"router-0"}):
        with pytest.raises(ConfigError, match="was rolled back"):
            await apply(cluster, KEY, "prefill.replicas=1", "decode.replicas=2")
        assert (list(cluster.shown("state")), routed(cluster)) == (FIRST, ([0], False))
    cluster.unloadable = set()
    await apply(cluster, KEY, "prefill.replicas=1", "decode.replicas=2")
    assert moves(cluster, "load", "reconfigure r", "kill") == [
        "load decode-1",
        "reconfigure router-0",
        "kill prefill-1",
    ]
    assert cluster.controller.changes == Changes(applied=1, rolled_back=2)


@scenario
async def test_a_preview_changes_nothing(up):
    cluster = await up()
    before = msgspec.json.encode(cluster.controller.record())
    cluster.events.clear()
    preview = await cluster.controller.preview(plan_for(cluster, MODEL))
    assert [sorted(step.start) for step in preview.steps] == [sorted(names(1))]
    assert preview.lines()[1] == "Running answers end on the old model."
    full = await cluster.controller.preview(plan_for(cluster, "prefill.replicas=5"))
    assert "is full with 4 workers" in full.obstacle
    assert (cluster.events, msgspec.json.encode(cluster.controller.record())) == ([], before)


@scenario
async def test_with_no_room_nothing_starts_or_stops(up):
    keys = "prefill.resources.slot=0.5", "decode.resources.slot=0.5", *PAIRS
    cluster = await up(*keys)
    with pytest.raises(ConfigError, match=r"no room .* of slot.*--no-surge"):
        await apply(cluster, *keys, WORKERS)
    assert (cluster.events, cluster.controller.changes) == ([], Changes())
    await apply(cluster, *keys, WORKERS, surge=False)
    assert moves(cluster, "St") == [
        "Stopping prefill-1 and decode-1.",
        "Starting prefill-0-g1 and decode-0-g1.",
        "Stopping prefill-0 and decode-0.",
        "Starting prefill-1-g1 and decode-1-g1.",
    ]


@scenario
async def test_new_workers_serve_before_clients_see_a_change_or_an_old_one_leaves(up):
    await apply(cluster := await up(), WORKERS, KEY)
    verbs = [event.split()[0] for event in moves(cluster, "load", "reconfigure r", "drain", "kill")]
    assert verbs == ["load"] * 3 + ["reconfigure"] + ["drain"] * 3 + ["kill"] * 3
    assert cluster.shown("state") == dict.fromkeys(names(1), "ready")
    assert {(each.generation, each.model_version) for each in cluster.told.workers} == {(1, 0)}
    settings = cluster.actors["decode-0-g1"].settings
    assert (settings.generation, settings.engine.capacity.max_num_seqs) == (1, 8)
    assert cluster.shown("cpus")["decode-0-g1"] == (4, 5, 6, 7)


@scenario
async def test_every_command_works_after_many_rollouts(up):
    cluster = await up()
    for count in range(1, 12):
        await apply(cluster, f"decode.max_num_seqs={count}")
    assert cluster.nodes.local.logged_generations == {8, 9, 10, 11}
    assert len(cluster.nodes.local.processes) < 20
    await cluster.scale(prefill=4, decode=1)
    await cluster.controller.drain("decode-0")
    await cluster.controller.drain("prefill-3-g11")
    cluster.switching = ("prefill-3-g11",)
    await asyncio.sleep(10)
    assert cluster.shown("restarts") == {
        **dict.fromkeys(names(11, ["prefill-0", "prefill-1", "prefill-2", "decode-1"]), 0),
        "decode-0-g11": 1,
    }
    assert {cluster.actors[n].settings.engine.capacity.max_num_seqs for n in names(11)[2:]} == {11}
    await apply(cluster, WORKERS)
    assert list(cluster.shown("state")) == names(12)


@scenario
async def test_the_old_models_last_workers_stay_and_restart_until_its_answers_have_ended(up):
    cluster = await up()
    cluster.actors["router-0"].running_versions = {0}
    applying = asyncio.create_task(apply(cluster, MODEL))
    await asyncio.sleep(300)
    cluster.actors["decode-0"].death.set()
    await asyncio.sleep(300)
    assert cluster.shown("restarts")["decode-0"] == 1
    assert (routed(cluster), sorted(cluster.told.closed)) == (([1], False), sorted(FIRST))
    assert (cluster.told.role_limits, cluster.told.changes) == (None, Changes(True, 1))
    cluster.actors["router-0"].running_versions = set()
    await applying
    assert (list(cluster.shown("state")), cluster.told.closed) == (names(1), ())
    assert cluster.told.role_limits and cluster.told.changes == Changes(applied=1)


@scenario
async def test_a_broken_link_rolls_back_and_its_generation_is_not_used_again(up):
    cluster = await up()
    cluster.link_failures = ["a canary request on prefill-1-g1 and decode-0-g1 failed. No route."]
    with pytest.raises(ClusterError, match=r"No route\. The change was rolled back$"):
        await apply(cluster, MODEL, KEY)
    assert moves(cluster, "reconfigure") == []
    assert sorted(moves(cluster, "kill")) == [f"kill {name}" for name in sorted(names(1))]
    await apply(cluster, MODEL, KEY)
    assert (list(cluster.shown("state")), routed(cluster)) == (names(2), ([2], True))


@scenario
async def test_a_new_worker_that_dies_once_is_restarted_but_not_one_that_keeps_dying(up):
    cluster, deaths = await up(), {"decode-0-g1": 1, "decode-0-g2": 99}
    view = cluster.view

    def killing(told):
        """Kills a worker as soon as it has loaded, before it answers."""
        seen = view(told)
        for name in seen.alive:
            if deaths.get(name) and not cluster.actors[name].death.is_set():
                deaths[name] -= 1
                cluster.actors[name].death.set()
        alive = [name for name in seen.alive if not cluster.actors[name].death.is_set()]
        return msgspec.structs.replace(seen, alive=alive, checked=alive)

    cluster.view = killing
    await apply(cluster, WORKERS)
    assert cluster.shown("restarts")["decode-0-g1"] == 1
    with pytest.raises(ClusterError, match=r"^decode-0-g2 died: .*rolled back"):
        await apply(cluster, MODEL)
    assert cluster.shown("state") == dict.fromkeys(names(1), "ready")


@scenario
async def test_a_late_failure_brings_the_old_workers_back_as_they_were(up):
    cluster = await up(*PAIRS)
    before, cluster.unloadable = cluster.shown("kv_port"), {"decode-1-g1"}
    with pytest.raises(ConfigError, match=r"^decode-1-g1 has no weights\. The change was rolled"):
        await apply(cluster, *PAIRS, MODEL, KEY, surge=False)
    assert "The new model takes requests." in cluster.events
    assert (cluster.shown("kv_port"), routed(cluster)) == (before, ([0], False))
    assert {each.model_version for each in cluster.told.workers} == {0}
    assert cluster.state.condition == "ready"


@scenario
async def test_the_new_plan_stays_if_the_old_workers_cannot_come_back(up):
    cluster = await up(*PAIRS)
    cluster.unloadable = {"decode-1-g1", "decode-0"}
    with pytest.raises(ConfigError, match="did not come back either"):
        await apply(cluster, *PAIRS, MODEL, surge=False)
    cluster.unloadable = set()
    await asyncio.sleep(60)
    assert cluster.shown("state") == dict.fromkeys(names(1, [*FIRST, "decode-1"]), "ready")
    assert routed(cluster) == ([1], False)


@scenario
async def test_the_dispatcher_always_knows_of_a_decode_worker_to_wait_for(up):
    cluster, counts = await up(), set()
    view = cluster.view

    def counting(told):
        counts.add(sum(e.role == "decode" and not e.is_leaving for e in told.workers))
        return view(told)

    cluster.view = counting
    await apply(cluster, WORKERS, surge=False)
    assert (counts - {2}, moves(cluster, "kill", "load")[2][:4]) == ({1}, "kill")


@scenario
async def test_autoscaling_follows_the_plan_in_force(up):
    cluster = await up()
    await apply(cluster, "autoscale.max_workers=4")
    view, now = cluster.view, {"prefill": 2, "decode": 1}
    decision = ScalingDecision(now, now | {"decode": 2}, now | {"decode": 2})
    cluster.view = lambda told: msgspec.structs.replace(view(told), scaling=decision)
    await asyncio.sleep(10)
    await apply(cluster, "autoscale.max_workers=5", WORKERS)
    assert list(cluster.shown("state")) == names(1, [*FIRST, "decode-1"])
    assert (cluster.told.scaling_limits.max_workers, cluster.state.autoscale.max_workers) == (5, 5)
    await apply(cluster, WORKERS)
    await asyncio.sleep(10)
    assert list(cluster.shown("state")) == names(1)
    assert (cluster.told.scaling_limits, cluster.state.autoscale) == (None, None)


@scenario
async def test_a_new_worker_moves_beside_the_old_ones_when_its_host_is_lost(up):
    keys = "ray.host=10.0.0.1", "prefill.replicas=1"
    cluster = await up(*keys, nodes=2)
    cluster.actors["router-0"].running_versions = {0}
    applying = asyncio.create_task(apply(cluster, *keys, MODEL))
    await asyncio.sleep(20)
    cluster.nodes.find("2").is_alive = False
    for name in ("prefill-0", "prefill-0-g1"):
        cluster.actors[name].death.set()
    await asyncio.sleep(20)
    assert set(cluster.shown("host").values()) == {"10.0.0.1"}
    assert (len(set(cluster.shown("kv_port").values())), cluster.state.condition) == (4, "ready")
    cluster.actors["router-0"].running_versions = set()
    await applying


@scenario
async def test_what_only_the_old_plan_needed_is_released(up):
    cluster = await up()
    await apply(cluster, "prefill.env.A=1", "decode.env.A=1")
    await asyncio.sleep(10)
    assert "spare" not in running(cluster)
    used = {
        part.spec.weights_name(0) or "" for part in cluster.controller.placement.parts_on("local")
    }
    assert cluster.nodes.local.kept_weights == used


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_an_agent_closes_unused_weights_and_removes_old_generations_logs(tmp_path):
    agent, logs = NodeAgent(tmp_path), ["decode-0.log", "decode-0-g1.log.1", "decode-0-g2.log"]
    files = [agent.shared_file(name) for name in ("weights-old-0", "weights-new-0", "cores")]
    for name in (*logs, "router-0.log"):
        (tmp_path / name).touch()
    agent.release_unused({"weights-new-0"}, {2})
    assert list(map(os.path.exists, files)) == [False, True, True]
    assert sorted(os.listdir(tmp_path)) == ["decode-0-g2.log", "router-0.log"]


@scenario
async def test_a_new_supervisor_and_a_new_ray_keep_the_applied_plan(up):
    await apply(cluster := await up(), MODEL, KEY)
    await adopt(cluster, await kill_supervisor(cluster))
    assert moves(cluster, "kill", "load") == []
    await cluster.controller.drain("decode-0")
    record = await kill_supervisor(cluster)
    cluster.state, cluster.plan = State("c", NO_PROCESS, "", "", backend="cpu"), record.plan
    cluster.make_controller(record.secret)
    await cluster.controller.start_again(record)
    assert (list(cluster.shown("state")), routed(cluster)) == (names(1), ([1], True))
    assert cluster.actors["decode-0-g1"].settings.engine.max_model_len == 256
    assert cluster.told.changes == Changes(applied=1)


@pytest.mark.parametrize(
    ("keys", "surge", "after"),
    [
        (["decode.replicas=2", "prefill.replicas=1"], True, ["prefill-0", "decode-0", "decode-1"]),
        ([*PAIRS, MODEL], True, names(1, [*FIRST, "decode-1"])),
        ([*PAIRS, MODEL], False, names(1, [*FIRST, "decode-1"])),
    ],
)
def test_an_apply_is_whole_or_undone_wherever_the_supervisor_dies(up, keys, surge, after):
    async def die_after(last_record):
        """Returns whether the change was made, or None if it writes fewer records than that."""
        cluster = await up(*PAIRS)
        change = apply(cluster, *keys, KEY, surge=surge)
        if not (record := await replace_supervisor_during(cluster, change, last_record)):
            return None
        is_made = record.apply.changes.applied == 1
        workers = after if is_made else [*FIRST, "decode-1"]
        assert cluster.shown("state") == dict.fromkeys(workers, "ready")
        assert running(cluster) == sorted([*workers, *OTHERS])
        assert routed(cluster) == ([int(is_made and MODEL in keys)], is_made)
        assert cluster.told.changes == Changes(False, int(is_made), int(not is_made))
        assert set(cluster.controller.placement.replicas) == set(workers)
        return is_made

    outcomes = []
    while (is_made := run(die_after(1 + 3 * len(outcomes)))) is not None:
        outcomes.append(is_made)
    assert (outcomes, set(outcomes)) == (sorted(outcomes), {False, True})
