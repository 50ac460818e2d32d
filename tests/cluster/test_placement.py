"""Which node each worker gets, on nodes that we describe."""

import pytest

from cluster.config.loader import load_config
from cluster.host.gpu_probe import Gpu, Gpus
from cluster.host.machine import Machine
from cluster.host.node_agent import NodeAgent
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.node.facts import LOCAL_NODE
from cluster.planning.node.slots import engine_ids
from cluster.planning.offers import NodeOffer, shortfall
from cluster.planning.placement import FactsNeeded, Placement, place, release
from cluster.planning.settings import StartupInfo, rank_settings
from engine.errors import ConfigError
from engine.models.spec import part_of
from engine.protocol.address import Address
from tests.support import needs
from tests.support.clusters import ROOT

CORES = tuple((cpu,) for cpu in range(8))
SPANS = "ray.host=10.0.0.1"
MASTER = Address("10.0.0.1", 28800)


class Planner:
    def __init__(self, tiny, tmp_path, nodes, *overrides):
        """A node is its resources, where `GPU` counts GPUs and `memory` is in GiB."""
        keys = [f"model={tiny}", "max_model_len=512", "kv_transfer.transport=zmq", *overrides]
        self.config = load_config(str(ROOT / "deploy/2p1d.yaml"), keys)
        self.plan = plan_deployment(plan_resources(self.config, Machine(CORES, 16 << 30)))
        self.placement, self.offers, self.facts = Placement.of(self.plan), [], {}
        for number, node in enumerate(nodes, 1):
            gpus = tuple(Gpu(str(i), "H100", 80 << 30, (9, 0)) for i in range(node.get("GPU", 0)))
            found = Gpus(gpus) if gpus else Gpus()
            machine = Machine(CORES, int(node.get("memory", 16) * 2**30), lambda _, f=found: f)
            node_id, address = LOCAL_NODE if number == 1 else str(number), f"10.0.0.{number}"
            self.offers.append(NodeOffer(node_id, address, {"CPU": 1} | node))
            agent, backend = NodeAgent(tmp_path, machine), self.config.backend or "cpu"
            try:
                self.facts[node_id] = agent.facts(self.plan, backend, address, 0)
            except ConfigError as error:
                self.facts[node_id] = str(error)
        self.facts |= {node_id: each.facts for node_id, each in self.placement.layouts.items()}

    def scale(self, prefill, decode):
        """Returns the addresses of the workers that were added."""
        counts, before = {"prefill": prefill, "decode": decode}, self.placement.replicas
        wanted = {name: role for role in counts for name in engine_ids(role, counts[role])}
        on_gpu = self.config.backend == "triton"
        self.placement = place(self.plan, self.placement, wanted, self.offers, self.facts, on_gpu)
        self.workers = {name: each.first for name, each in self.placement.replicas.items()}
        return {n: str(self.workers[n].address) for n in sorted(self.workers) if n not in before}

    def hosts(self):
        """Returns the number of each rank's host, as one string for each replica."""
        replicas = self.placement.replicas.items()
        return {name: "".join(a.host[-1] for a in each.addresses) for name, each in replicas}

    def settings(self, name):
        replica, startup = self.placement.replicas[name], StartupInfo("", store_master=MASTER)
        meeting = replica.meeting("start", "file")
        parts = replica.parts.values()
        return [rank for part in parts for rank in rank_settings(self.plan, part, startup, meeting)]


def test_the_roles_take_different_hosts_and_each_host_has_its_own_ports(tiny, tmp_path):
    planner = Planner(tiny, tmp_path, [{}] * 4, SPANS)
    assert planner.scale(3, 2) == {
        "decode-0": "10.0.0.1:28400",
        "decode-1": "10.0.0.3:28400",
        "prefill-0": "10.0.0.2:28000",
        "prefill-1": "10.0.0.4:28000",
        "prefill-2": "10.0.0.2:28100",
    }
    workers = [planner.workers[name] for name in ("decode-0", "prefill-0")]
    assert [worker.engine_settings().threads for worker in workers] == [8, 4]
    assert [worker.spec.transfer_settings().peers for worker in workers] == [3, 2]


def test_only_the_nodes_that_get_workers_are_asked_for_their_facts(tiny, tmp_path):
    planner = Planner(tiny, tmp_path, [{"CPU": 0}, {}, {}, {}], SPANS)
    planner.facts = {"2": "it does not answer"}
    with pytest.raises(FactsNeeded) as needed:
        planner.scale(0, 1)
    assert needed.value.node_ids == ["3"]


def test_resources_place_the_roles_and_a_shortfall_is_named(tiny, tmp_path):
    needs = ["prefill.resources={Big: 1}", "decode.resources={fast: 0.5}"]
    planner = Planner(
        tiny, tmp_path, [{"CPU": 0, "Big": 9}, {"fast": 1}, {"Big": 1}], SPANS, *needs
    )
    assert "prefill.resources: each worker needs 1 of Big" in shortfall(
        planner.config, planner.offers
    )
    shared = Planner(
        tiny, tmp_path, [{"a": 2}, {"a": 1}], "prefill.resources.a=1", "decode.resources.a=1"
    )
    assert "decode.resources" in shortfall(shared.config, shared.offers[:1])
    assert shortfall(shared.config, shared.offers) is None
    with pytest.raises(ConfigError, match=r"decode.resources: each worker needs 0.5 of fast"):
        planner.scale(1, 3)
    assert list(planner.scale(1, 2).values()) == [
        "10.0.0.2:28400",
        "10.0.0.2:28500",
        "10.0.0.3:28000",
    ]


def test_a_host_without_the_memory_or_the_gpu_is_passed_over(tiny, tmp_path, monkeypatch):
    small = Planner(tiny, tmp_path, [{"memory": 0.5}, {}], SPANS)
    assert {address[:8] for address in small.scale(1, 1).values()} == {"10.0.0.2"}
    monkeypatch.delenv("TRITON_INTERPRET")
    planner = Planner(tiny, tmp_path, [{}, {"GPU": 1}, {"GPU": 1}], SPANS, "backend=triton")
    planner.scale(2, 1)
    shares = {name: (w.host[-1], w.gpu_share) for name, w in planner.workers.items()}
    assert shares == {"decode-0": ("2", 1), "prefill-0": ("3", 0.5), "prefill-1": ("3", 0.5)}
    with pytest.raises(ConfigError):  # The running workers' shares cannot shrink.
        planner.scale(3, 1)


def test_running_workers_keep_their_ports_and_a_full_range_is_refused(tiny, tmp_path):
    planner = Planner(tiny, tmp_path, [{}], "prefill.kv_port=28000-28059", "decode.kv_port=29000")
    assert (
        planner.scale(2, 1) == {}
    )  # `cluster up` has placed these, and they are not planned again.
    assert list(planner.workers.values()) == planner.plan.workers
    assert str(planner.workers["prefill-1"].address) == "127.0.0.1:28030"
    with pytest.raises(ConfigError, match="28000-28059 is full with 2 workers of 30 ports"):
        planner.scale(3, 2)
    assert planner.scale(2, 2) == {"decode-1": "127.0.0.1:29100"}  # A base port has no end.
    for name, address in (("prefill-1", "127.0.0.1:28030"), ("prefill-0", "127.0.0.1:28000")):
        planner.placement = release(planner.plan, planner.placement, [name])
        assert planner.scale(2, 2) == {name: address}


def test_the_workers_that_stay_get_the_cores_of_those_that_leave(tiny, tmp_path):
    planner = Planner(tiny, tmp_path, [{}])
    assert planner.placement.affinity("decode-0", LOCAL_NODE).cpus == (4, 5, 6, 7)
    alone = release(planner.plan, planner.placement, ["prefill-0", "prefill-1"])
    assert alone.affinity("decode-0", LOCAL_NODE).cpus == tuple(range(8))


def sized(role, dp_size, tp_size):
    return [f"{role}.data_parallel_size={dp_size}", f"{role}.tensor_parallel_size={tp_size}"]


@pytest.mark.parametrize(
    ("gpus", "prefill", "decode", "expected"),
    [
        ([2, 4, 4], (2, 2), (2, 1), {"prefill-0": "2222", "decode-0": "11"}),
        ([3, 3, 2], (3, 2), (2, 1), {"prefill-0": "112233", "decode-0": "12"}),
        ([2, 2, 2], (1, 4), (2, 1), {"prefill-0": "1122", "decode-0": "33"}),
        ([3, 1, 2], (3, 2), (1, 1), None),
        # Only the group that fits nowhere is split.
        ([3, 3, 1], (3, 2), (1, 1), {"prefill-0": "112212", "decode-0": "3"}),
        # If decode came first, it would leave no host whole.
        ([4, 2], (1, 4), (2, 1), {"prefill-0": "1111", "decode-0": "22"}),
    ],
)
def test_a_group_is_split_only_if_no_host_holds_it(
    tiny, tmp_path, monkeypatch, gpus, prefill, decode, expected
):
    monkeypatch.delenv("TRITON_INTERPRET")
    keys = [SPANS, "backend=triton", *sized("prefill", *prefill), *sized("decode", *decode)]
    planner = Planner(tiny, tmp_path, [{"GPU": count} for count in gpus], *keys)
    if not expected:
        with pytest.raises(ConfigError, match="each rank takes a whole GPU"):
            planner.scale(1, 1)
        return
    planner.scale(1, 1)
    assert planner.hosts() == expected
    assert release(planner.plan, planner.placement, expected) == Placement({}, {})


def test_up_waits_for_a_gpu_for_every_rank(tiny, tmp_path):
    keys = [SPANS, "prefill.replicas=1", *sized("prefill", 1, 2), *sized("decode", 4, 1)]
    planner = Planner(tiny, tmp_path, [{"GPU": 2}] * 3, *keys)
    lack = shortfall(planner.config, planner.offers[:2], on_gpu=True)
    assert lack.startswith("decode.data_parallel_size: ") and "2 hosts have 4 GPUs" in lack
    assert shortfall(planner.config, planner.offers, on_gpu=True) is None


def test_memory_spreads_a_replica_too(tiny, tmp_path):
    keys = [SPANS, *sized("decode", 4, 1), "decode.kv_cache_memory_bytes=1GiB"]
    planner = Planner(tiny, tmp_path, [{"memory": 5.5}] * 2, *keys)
    planner.scale(0, 1)
    assert planner.hosts() == {"decode-0": "1112"}


def test_the_ranks_of_a_replica_on_two_hosts_know_each_other_and_share_no_port(tiny, tmp_path):
    needs.mooncake()
    keys = [SPANS, *sized("prefill", 2, 2), "prefill.resources.p=1", *sized("decode", 3, 1)]
    keys += ["kv_transfer.transport=mooncake", "kv_pool.size=16MiB"]
    planner = Planner(tiny, tmp_path, [{"p": 1.5}, {"p": 0.5}], *keys)
    planner.scale(1, 1)
    ranks = planner.settings("prefill-0")
    addresses = [*(Address("10.0.0.1", 28000 + n) for n in range(3)), Address("10.0.0.2", 28000)]
    assert [rank.address for rank in ranks] == addresses
    assert [rank.engine_id for rank in ranks] == ["prefill-0-dp0"] * 2 + ["prefill-0-dp1"] * 2
    ports = [Address("10.0.0.1", 28003)]
    for number, rank in enumerate(ranks):
        replica, shard, host = rank.engine.replica, rank.engine.shard, rank.address.host
        assert (replica.group, shard.rank) == divmod(number, 2)
        assert (replica.rendezvous, replica.host, replica.start_id) == (ports[0], host, "start")
        assert (list(replica.leaders), rank.transfer.peers) == (addresses[::2], 3)
        assert rank.rank_address(1 - shard.rank) == addresses[number ^ 1]
        transport, store = rank.transfer.transport, rank.kv_pool
        own = [rank.address.port, *range(transport.first_port, transport.last_port + 1)]
        offsets = part_of(store.last_port + 1 - store.first_port, shard.rank, shard.ranks)
        ports += [Address(host, port) for port in own + [store.first_port + n for n in offsets]]
    assert sorted(ports, key=str) == [
        Address(host, port) for host in ("10.0.0.1", "10.0.0.2") for port in range(28000, 28100)
    ]
    for rank in planner.settings("decode-0"):  # It is on one host, so it opens no more ports.
        replica = rank.engine.replica
        assert (replica.rendezvous, replica.host) == (None, "127.0.0.1")
        assert (rank.engine.shard.rendezvous_file, rank.transfer.peers) == ("file", 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["ray.host=0.0.0.0"], "ray.host: expected one address of this machine"),
        (["ray.address=ray://head:10001"], "ray.address: expected a host and a port"),
        ([SPANS, "ray.address=head"], "Pick one"),
        ([SPANS, "ray.resources.a=1.5"], "Ray offers only whole numbers"),
        (["ray.min_hosts=2"], "set `ray.host`"),
        ([SPANS, "ray.port=28410"], "it is also ray.port"),
        ([SPANS, "kv_transfer.host=10.0.0.1"], "each worker has its Ray node's address"),
        (["kv_transfer.advertise_host='::'"], "advertise_host: expected auto, or one address"),
        (["decode.resources={GPU: 1}"], "see `threads` and `gpus`"),
        (["decode.resources={fast: 0}"], "expected a number above 0"),
    ],
)
def test_what_no_hosts_could_run_is_refused(overrides, message):
    with pytest.raises(ConfigError, match=message):
        plan_resources(
            load_config(str(ROOT / "deploy/2p1d.yaml"), overrides), Machine(CORES, 1 << 34)
        )
