"""The supervisor's part in autoscaling, on stand-ins for Ray, its processes and the router."""

import asyncio

import pytest
from msgspec.structs import replace

from cluster.cli.autoscale_status import describe_autoscale
from cluster.ray_runtime.demand import HostDemand
from engine.errors import ConfigError
from router.config import ScalingDecision
from tests.cluster import test_controller
from tests.support.virtual_time import run

make = test_controller.make
TWO_A_HOST = ["ray.host=10.0.0.1", "prefill.resources.slot=1", "decode.resources.slot=1"]


@pytest.fixture
def up(make, monkeypatch):
    """The cluster's router asks for `target`, and `asked` has each request to Ray."""

    async def up(*keys, nodes=1):
        cluster = make("prefill.replicas=1", "autoscale.max_workers=8", *keys, nodes=nodes)
        view, cluster.asked = cluster.view, []
        cluster.target, cluster.seen = {"prefill": 1, "decode": 1}, None

        def deciding(told):
            current = cluster.seen or cluster.controller.replicas()
            decision = ScalingDecision(current, cluster.target, cluster.target)
            return replace(view(told), scaling=decision)

        async def at_once(call, *arguments):  # The virtual clock would not wait for a thread.
            return call(*arguments)

        cluster.view = deciding
        monkeypatch.setattr(asyncio, "to_thread", at_once)
        monkeypatch.setattr(HostDemand, "_replace", lambda _, *asked: cluster.asked.append(asked))
        await cluster.up()
        return cluster

    return up


def scenario(test):
    return lambda up: run(test(up))


async def want(cluster, prefill, decode, for_s=10):
    cluster.target = {"prefill": prefill, "decode": decode}
    await asyncio.sleep(for_s)
    return tuple(cluster.controller.replicas().values())


@scenario
async def test_either_role_reaches_the_maximum_on_the_default_ports_and_drains_to_shrink(up):
    cluster = await up()
    assert await want(cluster, 1, 7) == (1, 7)
    assert set(cluster.shown("state").values()) == {"ready"}
    assert await want(cluster, 1, 1) == (1, 1)
    assert cluster.events.index("drain decode-6") < cluster.events.index("kill decode-1")
    assert await want(cluster, 7, 1) == (7, 1)
    progress, limits = cluster.told.scaling_progress, cluster.told.scaling_limits
    assert (progress.ups, progress.downs, progress.obstacle, cluster.asked) == (2, 1, None, [])
    assert 1 <= limits.start_s < 2  # A stand-in loads for a second.


@scenario
async def test_a_stale_decision_is_dropped_and_a_command_must_keep_to_the_limits(up):
    cluster = await up()
    cluster.seen = {"prefill": 2, "decode": 1}
    assert await want(cluster, 3, 1) == (1, 1)
    for counts in ((0, 1), (5, 4)):
        with pytest.raises(ConfigError, match="must have 2 to 8"):
            await cluster.scale(*counts)
    await cluster.scale(1, 2)
    assert cluster.controller.replicas() == {"prefill": 1, "decode": 2}


@scenario
async def test_ray_is_asked_for_what_has_no_room_until_a_host_joins_or_the_need_ends(up):
    cluster = await up(*TWO_A_HOST, nodes=1)
    later = test_controller.FakeNodes(2, cluster.nodes.local.agent._logs).find("2")
    bundles = [{"slot": 1, "CPU": 0.01}]
    assert await want(cluster, 3, 2) == (1, 1)
    assert cluster.asked == [([bundles] * 3, ["1"])]
    assert "but no host has room for more: " in describe_autoscale(cluster.state.autoscale)
    cluster.nodes._known["2"] = later
    assert sum(await want(cluster, 3, 2)) == 4
    assert cluster.asked[1:] == [([bundles], ["1", "2"])]
    await want(cluster, *cluster.controller.replicas().values(), for_s=40)
    assert cluster.asked[2:] == [([], [])] and not cluster.state.autoscale.held_by

    assert later.is_in_use
    await want(cluster, 1, 1, for_s=20)
    assert not later.is_in_use
    await want(cluster, 4, 4)
    assert len(cluster.asked[-1][0]) == 4
    cluster.state.phase = "draining"
    await asyncio.sleep(2)
    assert cluster.asked[-1] == ([], [])


@scenario
async def test_a_start_that_fails_is_tried_again_ever_later(up):
    cluster = await up()
    cluster.unloadable = {"decode-1"}
    assert await want(cluster, 1, 2, for_s=300) == (1, 1)
    assert cluster.events.count("kill decode-1") == 3
    assert cluster.told.scaling_progress.obstacle == "failed_start"
    assert describe_autoscale(cluster.state.autoscale).endswith("decode-1 has no weights")
    cluster.unloadable = set()
    assert await want(cluster, 1, 2, for_s=200) == (1, 2)
    assert not cluster.state.autoscale.held_by
