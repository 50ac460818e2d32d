"""Which host each worker gets, on hosts that we describe, and how a restart backs off."""

import asyncio

import pytest
import yaml

from cluster.config.loader import load_config
from cluster.host.gpu_probe import Gpu, Gpus
from cluster.host.machine import Machine
from cluster.host.node_agent import ModelOrder, NodeAgent
from cluster.planning.deployment import plan_resources
from cluster.planning.placement import Placement
from cluster.ray_runtime.nodes import Node
from cluster.supervisor.restarts import MAX_FAILED_STARTS, restart_delay_s
from engine.errors import ConfigError
from engine.models.hf_config import describe_model
from tests.support.clusters import ROOT

CORES = tuple((cpu,) for cpu in range(8))
SPANS = "ray.host=10.0.0.1"


class Planner:
    def __init__(self, tiny, tmp_path, hosts, *overrides):
        """A host is its resources, where `GPU` counts GPUs and `memory` is in GiB."""
        config = load_config(str(ROOT / "deploy/2p1d.yaml"), overrides)
        model = ModelOrder(str(tiny), describe_model(tiny), 512, None, None)
        self.placement, self.sites = Placement(config, "zmq", model), []
        self.totals, self.workers = {"prefill": 0, "decode": 0}, {}
        for number, host in enumerate(hosts, 1):
            gpus = tuple(Gpu(str(i), "H100", 80 << 30, (9, 0)) for i in range(host.get("GPU", 0)))
            found = Gpus(gpus) if gpus else Gpus()
            machine = Machine(CORES, int(host.get("memory", 16) * 2**30), lambda f=found: f)
            agent = NodeAgent(tmp_path, machine)
            self.sites.append(Node(str(number), f"10.0.0.{number}", {"CPU": 1} | host, agent))

    def add(self, prefill=0, decode=0):
        more = {"prefill": prefill, "decode": decode}
        totals = {role: self.totals[role] + more[role] for role in more}
        names = {r: [f"{r}-{i}" for i in range(self.totals[r], totals[r])] for r in more}
        added = asyncio.run(self.placement.assign(names, totals, self.sites))
        self.totals, self.workers = totals, self.workers | added
        return {name: str(added[name].settings.address) for name in sorted(added)}


def test_the_roles_take_different_hosts_and_each_host_has_its_own_ports(tiny, tmp_path):
    planner = Planner(tiny, tmp_path, [{}] * 4, SPANS)
    assert planner.add(prefill=3, decode=2) == {
        "decode-0": "10.0.0.1:28400",
        "decode-1": "10.0.0.3:28400",
        "prefill-0": "10.0.0.2:28000",
        "prefill-1": "10.0.0.4:28000",
        "prefill-2": "10.0.0.2:28100",
    }
    settings = {name: worker.settings for name, worker in planner.workers.items()}
    assert [settings[name].engine.threads for name in ("decode-0", "prefill-0")] == [8, 4]
    assert [settings[name].transfer.peers for name in ("decode-0", "prefill-0")] == [3, 2]


def test_resources_place_the_roles_and_a_shortfall_is_named(tiny, tmp_path):
    needs = ["prefill.resources={Big: 1}", "decode.resources={fast: 0.5}"]
    planner = Planner(
        tiny, tmp_path, [{"CPU": 0, "Big": 9}, {"fast": 1}, {"Big": 1}], SPANS, *needs
    )
    assert "prefill.resources: each worker needs 1 of Big" in planner.placement.shortfall(
        planner.sites
    )
    shared = Planner(
        tiny, tmp_path, [{"a": 2}, {"a": 1}], "prefill.resources.a=1", "decode.resources.a=1"
    )
    assert "decode.resources" in shared.placement.shortfall(shared.sites[:1])
    assert shared.placement.shortfall(shared.sites) is None
    with pytest.raises(ConfigError, match=r"decode.resources: each worker needs 0.5 of fast"):
        planner.add(prefill=1, decode=3)
    assert list(planner.add(prefill=1, decode=2).values()) == [
        "10.0.0.2:28400",
        "10.0.0.2:28500",
        "10.0.0.3:28000",
    ]


def test_a_host_without_the_memory_or_the_gpu_is_passed_over(tiny, tmp_path, monkeypatch):
    small = Planner(tiny, tmp_path, [{"memory": 0.5}, {}], SPANS)
    assert {address[:8] for address in small.add(1, 1).values()} == {"10.0.0.2"}
    monkeypatch.delenv("TRITON_INTERPRET")
    planner = Planner(tiny, tmp_path, [{}, {"GPU": 1}, {"GPU": 1}], SPANS, "backend=triton")
    planner.add(prefill=2, decode=1)
    shares = {name: (w.site.address[-1], w.gpu_share) for name, w in planner.workers.items()}
    assert shares == {"decode-0": ("2", 1), "prefill-0": ("3", 0.5), "prefill-1": ("3", 0.5)}
    with pytest.raises(ConfigError):  # The running workers' shares cannot shrink.
        planner.add(prefill=1)


def test_running_workers_keep_their_ports_and_a_full_range_is_refused(tiny, tmp_path):
    planner = Planner(tiny, tmp_path, [{}], "prefill.kv_port=28000-28059", "decode.kv_port=29000")
    assert planner.add(2, 1)["prefill-1"] == "127.0.0.1:28030"
    with pytest.raises(ConfigError, match="28000-28059 is full with 2 workers of 30 ports"):
        planner.add(prefill=1, decode=1)
    assert planner.add(decode=1) == {"decode-1": "127.0.0.1:29100"}  # A base port has no end.
    planner.placement.release(planner.sites[0], "prefill-1")
    asyncio.run(planner.placement.replan(planner.sites[0]))
    planner.totals["prefill"] = 1
    assert planner.add(prefill=1) == {"prefill-1": "127.0.0.1:28030"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["ray.host=0.0.0.0"], "ray.host: expected one address of this machine"),
        (["ray.address=ray://head:10001"], "ray.address: expected a host and a port"),
        ([SPANS, "ray.address=head"], "Pick one"),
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


def test_the_kuberay_manifests_cluster_file_asks_for_what_its_groups_offer(tmp_path):
    files, ray, _ = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    (tmp_path / "cluster.yaml").write_text(files["data"]["cluster.yaml"])
    config = load_config(str(tmp_path / "cluster.yaml"))
    assert plan_resources(config, Machine(CORES, 1 << 34)).ports == []
    for group in ray["spec"]["workerGroupSpecs"]:
        section = getattr(config, group["groupName"])
        offered = yaml.safe_load(yaml.safe_load(group["rayStartParams"]["resources"]))
        assert (section.resources, section.replicas) == (offered, group["replicas"])


def test_restarts_back_off_and_outlast_mooncakes_minute():
    assert [restart_delay_s(deaths, 0) for deaths in (1, 2, 3, 6, 5000)] == [0, 0.25, 0.5, 4, 4]
    assert sum(restart_delay_s(1, failed) for failed in range(MAX_FAILED_STARTS)) > 60
