"""Whether, where and in which steps new workers start, on nodes that we describe."""

import itertools
import shutil
from collections import Counter

import pytest
from msgspec.structs import replace

from cluster.config.loader import load_config
from cluster.config.values import PortRange
from cluster.host.gpu_probe import Gpu
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.node import host_memory
from cluster.planning.node.backend import BackendChoice
from cluster.planning.node.facts import LOCAL_NODE, NodeFacts
from cluster.planning.node.slots import generation_of, named_replicas, without_generation
from cluster.planning.offers import NodeOffer
from cluster.planning.placement import Placement, place
from cluster.planning.rollout.neighbors import Neighbors
from cluster.planning.rollout.ports import own_ports
from cluster.planning.rollout.schedule import Target, plan_steps
from engine.errors import ConfigError
from tests.support import needs
from tests.support.clusters import ROOT
from tests.support.models import edit_config

CORES = tuple((cpu,) for cpu in range(8))
SPANS = "ray.host=10.0.0.1"
ANY_CHANGE = "decode.max_num_seqs=8"


def replicas(prefill, decode):
    return f"prefill.replicas={prefill}", f"decode.replicas={decode}"


class Hosts:
    def __init__(self, model, *overrides, nodes=({},), file="2p1d"):
        """A node is its Ray resources, and `memory` in bytes."""
        self.file, self.keys = file, [f"model={model}", "max_model_len=512", *overrides]
        self.offers, self.facts, self.on_gpu = [], {}, any("GPU" in node for node in nodes)
        for number, node in enumerate(nodes, 1):
            node_id, address = LOCAL_NODE if number == 1 else str(number), f"10.0.0.{number}"
            gpus = tuple(Gpu(str(i), "H100", 80 << 30, (9, 0)) for i in range(node.get("GPU", 0)))
            backend = BackendChoice("cpu", shares_weights=True)
            if self.on_gpu:
                backend = BackendChoice("triton", gpus=gpus)
            memory, ephemeral = node.get("memory", 64 << 30), PortRange(32768, 60999)
            self.offers.append(NodeOffer(node_id, address, {"CPU": 1} | node))
            self.facts[node_id] = NodeFacts(address, CORES, memory, ephemeral, backend, 0)
        self.generation, self.plan = 0, self.planned()
        self.placement = self.placed(Placement({}, {}), self.plan.resources.replicas)

    def planned(self, *overrides):
        config = load_config(str(ROOT / f"deploy/{self.file}.yaml"), [*self.keys, *overrides])
        return plan_deployment(plan_resources(config, Machine(CORES, 64 << 30), True))

    def placed(self, current, counts):
        wanted = named_replicas(counts, self.generation)
        return place(self.plan, current, wanted, self.offers, self.facts, self.on_gpu).only(wanted)

    def roll(self, *overrides, bound=(), **options):
        """Returns each step in short, as in "-p1 +p0", and checks what must hold for any."""
        plan = self.planned(*overrides or [ANY_CHANGE])
        wanted = named_replicas(plan.resources.replicas, self.generation + 1)
        old = Neighbors(self.plan.resources.config, self.placement, {LOCAL_NODE: bound})
        target = Target(plan, wanted, self.offers, self.facts, self.on_gpu)
        schedule = plan_steps(old, target, **options)
        self.check(schedule, wanted)
        self.plan, self.placement, self.generation = plan, schedule.placement, self.generation + 1

        def short(sign, name):
            return sign + name[0] + without_generation(name).rpartition("-")[2]

        return [
            " ".join([*(short("-", n) for n in step.stop), *(short("+", n) for n in step.start)])
            for step in schedule.steps
        ]

    def check(self, schedule, wanted):
        assert sorted(name for step in schedule.steps for name in step.start) == sorted(wanted)
        assert list(schedule.placement.replicas) == list(wanted)
        old, new = dict(self.placement.replicas), {}
        for step in schedule.steps:
            old = {name: old[name] for name in old if name not in step.stop}
            new |= {name: schedule.placement.replicas[name] for name in step.start}
            assert {each.first.role for each in new.values()} == set(wanted.values())
            roles = {each.first.role for each in old.values()}
            assert roles in (set(), set(self.placement.roles.values()))
            for offer in self.offers:
                parts = Placement({}, old | new).parts_on(offer.node_id)
                ports = [port for part in parts for port in own_ports(part.assignment.ports)]
                assert len(ports) == len(set(ports))
                shares = sum(part.gpu_share * len(part.ranks) for part in parts)
                assert shares <= offer.resources.get("GPU", 0) + 1e-6

    def ports(self, name):
        return self.placement.replicas[name].first.assignment.ports

    def kv_ports(self):
        return [each.first.address.port for each in self.placement.replicas.values()]

    def hosts(self):
        return "".join(a.host[-1] for r in self.placement.replicas.values() for a in r.addresses)


def test_a_name_tells_its_generation():
    assert list(named_replicas({"prefill": 1, "decode": 1}, 12)) == [
        "prefill-0-g12",
        "decode-0-g12",
    ]
    names = ["decode-1", "decode-1-g12-dp3.1.log", "router-1", "pool-master"]
    assert list(map(generation_of, names)) == [0, 12, None, None]
    assert without_generation(names[1]) == "decode-1-dp3.1.log"


@pytest.mark.parametrize("file", ["2p1d", "colocated", "2p1d-mooncake", "2p1d-pool"])
def test_a_shipped_file_rolls_all_at_once_however_often(tiny, file):
    if file.startswith("2p1d-"):
        needs.mooncake()
    hosts = Hosts(tiny, file=file)
    first = hosts.kv_ports()
    for _ in range(3):
        assert len(hosts.roll()) == 1
        assert hosts.kv_ports() == [port + 1 for port in first]
        assert len(hosts.roll()) == 1
        assert hosts.kv_ports() == first


def test_a_range_that_is_full_rolls_too_and_scales_afterwards(tiny):
    hosts = Hosts(tiny, *replicas(4, 1))
    assert hosts.roll() == ["+p0 +d0 +p1 +p2 +p3"]
    hosts.placement = hosts.placed(hosts.placement, {"prefill": 4, "decode": 4})
    assert hosts.kv_ports() == [28001, 28101, 28201, 28301, 28401, 28500, 28600, 28700]


@pytest.mark.parametrize(
    ("overrides", "ports"),
    [
        (["decode.kv_port=29000-29099"], (29000,)),
        (["decode.kv_port=28100-28199", "prefill.kv_port=28400-28599"], (28101,)),
        (["decode.tensor_parallel_size=2"], (28401, 28402)),
        (["decode.data_parallel_size=2", "decode.kv_port=28399-28499", "prefill.kv_port=27000"],
         (28401, 28402)),
    ],
)  # fmt: skip
def test_new_ranks_take_free_ports_in_whatever_range_they_get(tiny, overrides, ports):
    hosts = Hosts(tiny)
    hosts.roll(*overrides)
    assert hosts.ports("decode-0-g1").ranks == ports


def test_new_ports_avoid_those_that_an_old_transport_has_chosen(tiny):
    needs.mooncake()
    hosts = Hosts(tiny, "kv_transfer.transport=mooncake", "kv_pool.size=64MiB")
    assert hosts.ports("prefill-0").store == PortRange(28096, 28099)
    hosts.roll(bound=[28001, 28095])
    ports = hosts.ports("prefill-0-g1")
    assert (ports.ranks, ports.store) == ((28002,), PortRange(28091, 28094))
    assert ports.transport == PortRange(28003, 28090)
    hosts.roll()
    ports = hosts.ports("prefill-0-g2")
    assert (ports.ranks, ports.transport) == ((28000,), PortRange(28003, 28090))


def test_a_range_with_no_port_to_spare_is_named_and_another_gives_room(tiny):
    ranges = "prefill.kv_port=28000-28001", "decode.kv_port=28002-28003"
    hosts = Hosts(tiny, *ranges, *replicas(2, 2), "kv_transfer.transport=zmq")
    with pytest.raises(ConfigError, match=r"no room.*prefill.kv_port: .*wider range.*--no-surge"):
        hosts.roll()
    assert hosts.roll(*replicas(2, 2), "prefill.kv_port=29000", "decode.kv_port=29400") == [
        "+p0 +d0 +p1 +d1"
    ]


def needed_bytes(hosts):
    ranks = [(part.spec, 0) for part in hosts.placement.parts_on(LOCAL_NODE)]
    return host_memory.node_bytes(ranks, on_gpu=False)


def test_memory_for_a_few_more_workers_makes_a_rollout_go_in_steps(tiny):
    needed = needed_bytes(Hosts(tiny, *replicas(4, 2)))
    hosts = Hosts(tiny, *replicas(4, 2), nodes=[{"memory": needed + (900 << 20)}])
    threads = [part.assignment.cpu.threads for part in hosts.placement.parts_on(LOCAL_NODE)]
    assert hosts.roll() == ["+p0 +d0", "-d1 -p3 +p1 +p2", "-p1 -p2 +d1 +p3"]
    assert [part.assignment.cpu.threads for part in hosts.placement.parts_on(LOCAL_NODE)] == threads
    with pytest.raises(ConfigError, match=r"no room.* memory: .* together, but .* is available"):
        Hosts(tiny, *replicas(4, 2), nodes=[{"memory": needed + (500 << 20)}]).roll()


def test_only_the_same_weights_are_shared_between_generations(tiny, tmp_path):
    edit_config(other := shutil.copytree(tiny, tmp_path / "other"), rms_norm_eps=0.5)

    def names_after(*overrides):
        (hosts := Hosts(tiny)).roll(*overrides)
        return {part.spec.weights_name(0) for part in hosts.placement.parts_on(LOCAL_NODE)}

    changes = [ANY_CHANGE, "elastic=false", f"model={other}", "dtype=bfloat16", "quantization=int8"]
    names = [names_after(change).pop() for change in changes]
    assert list(map(names.index, names)) == [0, 0, 2, 3, 4]


WHOLE_GPUS = "prefill.gpus=1", "decode.gpus=1"


@pytest.mark.parametrize(
    ("gpus", "steps"),
    [
        (8, ["+p0 +d0 +p1 +d1"]),
        (7, ["+p0 +d0 +p1", "-p1 -d1 +d1"]),
        (6, ["+p0 +d0", "-p1 -d1 +p1 +d1"]),
    ],
)
def test_as_many_start_at_once_as_there_are_free_gpus(tiny, gpus, steps):
    assert Hosts(tiny, *replicas(2, 2), *WHOLE_GPUS, nodes=[{"GPU": gpus}]).roll() == steps


def test_with_every_gpu_taken_old_workers_must_stop_first(tiny):
    hosts = Hosts(tiny, *replicas(2, 2), *WHOLE_GPUS, nodes=[{"GPU": 4}])
    with pytest.raises(ConfigError, match=r"have 4 of the host's 4 GPUs, .* need 2\. .*--no-surge"):
        hosts.roll()
    assert hosts.roll(surge=False, is_new_model=True) == ["-p1 -d1 +p0 +d0", "-p0 -d0 +p1 +d1"]


def test_a_lone_replica_without_a_surge_pauses_the_service_but_only_for_the_same_model(tiny):
    hosts = Hosts(tiny, nodes=[{"GPU": 1}])
    with pytest.raises(ConfigError, match=r"--no-surge, so that requests wait"):
        hosts.roll()
    with pytest.raises(ConfigError, match=r"Make room, or run `cluster down`"):
        hosts.roll(is_new_model=True)
    with pytest.raises(ConfigError, match="a request cannot wait for another model"):
        hosts.roll(surge=False, is_new_model=True)
    assert hosts.roll(surge=False) == ["-p0 -p1 -d0 +p0 +p1 +d0"]
    assert hosts.kv_ports() == [28000, 28100, 28400]


def test_shares_of_a_gpu_count_by_the_gpu_that_they_are_on(tiny):
    hosts = Hosts(tiny, *replicas(1, 1), "prefill.gpus=0.6", "decode.gpus=0.6", nodes=[{"GPU": 2}])
    with pytest.raises(ConfigError, match="no room"):
        hosts.roll("prefill.gpus=0.5", "decode.gpus=0.25")
    assert hosts.roll("prefill.gpus=0.4", "decode.gpus=0.4") == ["+p0 +d0"]


def test_the_first_new_workers_get_the_shares_of_the_whole_plan(tiny):
    hosts = Hosts(tiny, *replicas(4, 2), nodes=[{"GPU": 4}])
    shares = [part.gpu_share for part in hosts.placement.parts_on(LOCAL_NODE)]
    assert len(hosts.roll(surge=False)) > 1
    assert [part.gpu_share for part in hosts.placement.parts_on(LOCAL_NODE)] == shares


def test_a_plan_that_would_not_fit_alone_gets_its_own_error(tiny):
    with pytest.raises(ConfigError, match=r"^decode.tensor_parallel_size: each rank takes a whole"):
        Hosts(tiny, nodes=[{"GPU": 2}]).roll("decode.tensor_parallel_size=2", surge=False)


def test_a_worker_that_is_not_ready_is_not_among_the_last_to_serve(tiny):
    hosts = Hosts(tiny, *replicas(2, 2))
    assert hosts.roll(surge=False, unready={"decode-0"})[0].startswith("-p1 -d0 ")


SLOTS = "prefill.resources.slot=1", "decode.resources.slot=1", SPANS, "kv_transfer.transport=zmq"


def test_a_free_host_gives_the_surge(tiny):
    hosts = Hosts(tiny, *SLOTS, *replicas(2, 2), nodes=[{"slot": 2}] * 2)
    with pytest.raises(ConfigError, match=r"offers Ray 2 of slot.* \(on 10\.0\.0\.1\)"):
        hosts.roll()
    hosts.offers.append(NodeOffer("3", "10.0.0.3", {"CPU": 1, "slot": 2}))
    hosts.facts["3"] = replace(hosts.facts["2"], host="10.0.0.3")
    assert hosts.roll() == ["+p0 +d0", "-p1 -d1 +p1 +d1"]
    assert hosts.hosts() == "3231"


def test_a_wider_replica_waits_until_enough_old_ones_have_stopped(tiny):
    hosts = Hosts(tiny, SPANS, *replicas(4, 4), *WHOLE_GPUS, nodes=[{"GPU": 4}] * 3)
    wider = "prefill.tensor_parallel_size=2", "decode.tensor_parallel_size=2", *replicas(3, 3)
    steps = hosts.roll(*wider)
    assert steps[0] == "+p0 +d0" and steps[-1].count("-") >= 2
    assert Counter(hosts.hosts()) == {"1": 4, "2": 4, "3": 4}


@pytest.mark.parametrize("hosts", [1, 3])
@pytest.mark.parametrize("surge", [True, False])
def test_any_counts_roll_with_both_roles_on_both_sides(tiny, hosts, surge):
    counts = [(0, 2), (2, 2), (4, 2)]
    for before, after in itertools.product(counts, counts):
        gpus = -(-(max(sum(before), sum(after)) + 2 * surge) // hosts)
        cluster = Hosts(tiny, *WHOLE_GPUS, *replicas(*before), nodes=[{"GPU": gpus}] * hosts)
        steps = cluster.roll(*replicas(*after), surge=surge, is_new_model=True)
        assert not (surge and "-" in steps[0])
