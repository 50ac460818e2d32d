"""Several routers and their dispatcher, on the stand-ins of test_controller.py."""

import asyncio
import socket
import sys

import pytest
from msgspec.structs import replace

from cluster.config.loader import load_config
from cluster.config.values import PortRange
from cluster.host.free_ports import check_router_free, claim_router_port, find_dispatcher_port
from cluster.host.machine import Machine, ephemeral_ports
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.offers import NodeOffer
from cluster.planning.routers import router_shortfall
from cluster.planning.settings import served_model
from cluster.supervisor.state import ClusterError
from engine.errors import ConfigError
from engine.protocol.address import Address
from router.config import RouterConfig
from tests.cluster import test_adoption, test_controller
from tests.cluster.test_adoption import adopt, kill_supervisor, running, scenario
from tests.support.clusters import ROOT, free_ports
from tests.support.virtual_time import now

make, up = test_controller.make, test_adoption.up
HOSTS = ("ray.host=10.0.0.1", "router.host=0.0.0.0", "router.resources.slot=2")


def changed(plan, **keys):
    config = plan.resources.config
    config = replace(config, router=replace(config.router, **keys))
    return replace(plan, resources=replace(plan.resources, config=config))


def reconfigure(cluster, models=(), **keys):
    return cluster.controller.routers.reconfigure(changed(cluster.plan, **keys), models)


def shown(cluster, field):
    return [getattr(router, field) for router in cluster.state.routers]


def limits(cluster):
    """Returns the `max_connections` that each running process has."""
    servers = (a for a in cluster.in_ray.values() if a.name.startswith(("router", "dispatcher")))
    return {actor.name: actor.settings.config.max_connections for actor in servers}


@scenario
async def test_a_dead_dispatcher_is_replaced_by_its_spare_and_every_router_hears_of_it(up):
    cluster = await up("router.replicas=2")
    assert cluster.actors["router-1"].settings.model.tokenizer.definition
    assert not cluster.actors["dispatcher"].settings.model.tokenizer.definition
    cluster.actors["dispatcher"].death.set()
    await asyncio.sleep(1.01)  # A stand-in takes a second to load.
    assert cluster.events[:2] == ["kill dispatcher", "spare-dispatcher becomes dispatcher"]
    address = cluster.actors["dispatcher"].address
    assert [cluster.actors[name].dispatcher for name in shown(cluster, "name")] == [address] * 2
    assert address.host == "127.0.0.1"
    assert (shown(cluster, "restarts"), cluster.told.dispatcher_restarts) == ([0, 0], 1)


@scenario
async def test_a_frozen_router_delays_no_other_restart(up):
    cluster = await up("router.replicas=3", "silence_timeout_s=6")
    cluster.actors["router-0"].is_frozen, frozen_at = True, now()
    await asyncio.sleep(1)
    for name in ("router-1", "dispatcher", "decode-0"):
        cluster.actors[name].death.set()
    await asyncio.sleep(2)
    assert (shown(cluster, "restarts"), cluster.state.condition) == ([0, 1, 0], "ready")
    while "kill router-0" not in cluster.events:
        await asyncio.sleep(0.01)
    assert 6 <= now() - frozen_at < 6.6
    await asyncio.sleep(2)
    assert shown(cluster, "detail")[0] == "router-0 froze: it was silent for 6 s"
    assert [(r.is_ready, r.restarts) for r in cluster.told.routers] == [(1, 1), (1, 1), (1, 0)]


@scenario
async def test_only_the_last_routers_failure_ends_the_cluster(up):
    cluster = await up("router.replicas=2")
    cluster.unloadable = {"router-0", "router-1"}
    cluster.actors["router-1"].death.set()
    await asyncio.sleep(100)
    assert (shown(cluster, "state"), cluster.state.condition) == (["ready", "failed"], "degraded")
    cluster.controller.routers.require_service()

    cluster.unloadable = {"router-0"}
    await cluster.controller.drain("router-1")
    assert cluster.state.condition == "ready"
    cluster.unloadable = {"router-0", "router-1"}
    for name in cluster.unloadable:
        cluster.actors[name].death.set()
    await asyncio.sleep(100)
    with pytest.raises(ClusterError, match="router-0 has no weights"):
        cluster.controller.routers.require_service()


@scenario
async def test_the_last_working_router_is_not_removed(up):
    cluster = await up("router.replicas=2")
    cluster.unloadable = {"router-0"}
    cluster.actors["router-0"].death.set()
    await asyncio.sleep(100)
    with pytest.raises(ClusterError, match="router-0 has no weights"):
        await reconfigure(cluster, replicas=1)
    assert shown(cluster, "state") == ["failed", "ready"]


@scenario
async def test_a_drained_router_finishes_its_requests_and_the_only_one_cannot_be_drained(up):
    cluster = await up("router.replicas=2")
    cluster.actors["router-1"].running_versions = {0}
    draining = asyncio.create_task(cluster.controller.drain("router-1"))
    await asyncio.sleep(100)
    assert (cluster.events, shown(cluster, "state")) == (["leave router-1"], ["ready", "draining"])
    cluster.actors["router-1"].running_versions = set()
    await draining
    assert shown(cluster, "restarts") == [0, 1]
    await reconfigure(cluster, replicas=1)
    with pytest.raises(ConfigError, match="router-0 is the only router that is ready"):
        await cluster.controller.drain("router-0")


@scenario
async def test_routers_take_new_settings_in_place_and_a_removed_one_finishes_its_requests(up):
    cluster = await up()
    await reconfigure(cluster, replicas=3, max_connections=5)
    assert cluster.events[:2] == ["reconfigure dispatcher", "reconfigure router-0"]
    assert (shown(cluster, "state"), set(limits(cluster).values())) == (["ready"] * 3, {5})

    cluster.actors["router-2"].running_versions = {0}
    shrinking = asyncio.create_task(reconfigure(cluster, replicas=1))
    await asyncio.sleep(100)
    assert dict(zip(shown(cluster, "name"), shown(cluster, "state"), strict=True)) == {
        "router-0": "ready",
        "router-2": "draining",
    }
    cluster.actors["router-2"].is_frozen = True
    await shrinking
    assert (shown(cluster, "restarts"), sorted(limits(cluster))) == (
        [0],
        ["dispatcher", "router-0"],
    )


@scenario
async def test_a_change_that_any_process_refuses_is_undone_everywhere(up):
    cluster = await up("router.replicas=2")
    before = limits(cluster)
    for name in ("dispatcher", "router-1", "router-3"):
        cluster.unloadable = {name}
        with pytest.raises(ConfigError, match=name):
            await reconfigure(cluster, replicas=4, max_connections=5)
        assert (limits(cluster), shown(cluster, "state")) == (before, ["ready"] * 2)
    cluster.actors["router-0"].death.set()
    await asyncio.sleep(5)
    assert (limits(cluster), shown(cluster, "restarts")) == (before, [1, 0])


@scenario
async def test_a_router_that_restarts_during_a_change_comes_back_with_the_new_settings(up):
    cluster = await up()
    for connections, death_s in enumerate((-0.5, 0.5, 1.5), start=1):
        asyncio.get_running_loop().call_later(1 + death_s, cluster.actors["router-0"].death.set)
        await asyncio.sleep(1)
        await reconfigure(cluster, max_connections=connections)
        assert limits(cluster) == {"dispatcher": connections, "router-0": connections}
        await asyncio.sleep(100)
    assert shown(cluster, "restarts") == [3]


@scenario
async def test_a_model_version_is_listed_until_no_router_has_a_request_of_it(up):
    cluster = await up("router.replicas=2")
    old, new = (served_model(cluster.plan, version) for version in (0, 1))
    await reconfigure(cluster, [old, new])
    cluster.actors["router-1"].running_versions = {0}
    await reconfigure(cluster, [new])
    await asyncio.sleep(10)
    assert cluster.controller.routers.model_versions == {0, 1}
    cluster.actors["router-1"].running_versions = set()
    await asyncio.sleep(1)
    assert cluster.controller.routers.model_versions == {1}


@scenario
async def test_a_new_supervisor_undoes_a_change_at_whichever_moment_the_last_one_died(up):
    for moment_s in (0.5, 1.5, 2.5, 3.5):
        cluster = await up("router.replicas=2")
        before, pids = (limits(cluster), running(cluster)), shown(cluster, "pid")
        changing = asyncio.create_task(reconfigure(cluster, replicas=3, max_connections=5))
        await asyncio.sleep(moment_s)
        await adopt(cluster, await kill_supervisor(cluster))
        assert changing.done()
        assert (limits(cluster), running(cluster)) == before
        assert (shown(cluster, "pid"), shown(cluster, "restarts")) == (pids, [0, 0])
        await kill_supervisor(cluster)


@scenario
async def test_routers_spread_over_the_hosts_and_move_or_wait_when_one_is_lost(up):
    cluster = await up(*HOSTS, "router.replicas=3", nodes=3)
    assert shown(cluster, "host") == ["10.0.0.1", "10.0.0.2", "10.0.0.3"]
    assert cluster.actors["router-2"].dispatcher.host == "10.0.0.1"
    with pytest.raises(ConfigError, match="the hosts have room for 3 of 4"):
        await reconfigure(cluster, replicas=5)
    await adopt(cluster, await kill_supervisor(cluster))

    for number in (2, 3):
        cluster.nodes.find(str(number)).answers = False
        cluster.actors[f"router-{number - 1}"].is_frozen = True
        await asyncio.sleep(200)
    assert shown(cluster, "host")[:2] == ["10.0.0.1"] * 2
    assert shown(cluster, "state") == ["ready", "ready", "restarting"]
    assert "no host that answers has the router.resources" in shown(cluster, "detail")[2]
    cluster.nodes.find("2").answers = True
    await asyncio.sleep(10)
    assert (shown(cluster, "host")[2], shown(cluster, "state")[2]) == ("10.0.0.2", "ready")


def plan(tiny, *overrides, memory_bytes=16 << 30):
    keys = [f"model={tiny}", "backend=cpu", "kv_transfer.transport=zmq", *overrides]
    config = load_config(str(ROOT / "deploy/2p1d.yaml"), keys)
    return plan_deployment(plan_resources(config, Machine(((0,), (1,)), memory_bytes)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["router.replicas=0"], "router.replicas"),
        (["router.replicas=200"], "router.replicas: with 200 routers the cluster needs"),
        (HOSTS[1:], "this cluster has only one"),
        ([HOSTS[0], HOSTS[2]], "127.0.0.1 does not reach them all"),
        ([*HOSTS, "decode.resources.slot=1"], "decode.resources also asks for slot"),
        ([*HOSTS, "router.resources.CPU=1"], "router.resources: expected"),
        (["router.dispatcher_port=8000"], "8000 is also router.port"),
        (["router.dispatcher_port=28001"], "it is also router.dispatcher_port"),
    ],
)
def test_what_cannot_work_is_refused(tiny, overrides, message):
    with pytest.raises(ConfigError, match=message):
        plan(tiny, *overrides)


def test_the_first_router_needs_no_resources():
    config, offers = RouterConfig(replicas=3, resources={"a": 0.5}), [NodeOffer("n", "", {"a": 1})]
    assert router_shortfall(config, offers) is None
    assert "room for 2 of 3" in router_shortfall(replace(config, replicas=4), offers)


def test_the_dispatchers_port_is_in_no_configured_range():
    offered = ephemeral_ports()
    taken = PortRange(offered.first, (offered.first + offered.last) // 2)
    assert all(find_dispatcher_port("127.0.0.1", [taken]) > taken.last for _ in range(20))
    with pytest.raises(ConfigError, match=r"router\.dispatcher_port"):
        find_dispatcher_port("127.0.0.1", [PortRange(1, 65535)])


@pytest.mark.skipif(sys.platform != "linux", reason="it needs abstract sockets")
def test_only_the_routers_of_one_cluster_share_a_port():
    address = Address("127.0.0.1", free_ports())
    with claim_router_port(address, "ours"):  # It is not listening yet.
        with pytest.raises(ConfigError, match="is in use"):
            check_router_free(address)
        for host in ("127.0.0.1", "0.0.0.0"):
            with pytest.raises(ConfigError, match="is in use"):
                claim_router_port(Address(host, address.port), "theirs")
        claim_router_port(Address("127.0.0.2", address.port), "theirs").close()
    with (
        socket.create_server((address.host, address.port), reuse_port=True),
        pytest.raises(ConfigError, match="is in use"),
    ):
        claim_router_port(address, "ours")
    claim_router_port(address, "theirs").close()
