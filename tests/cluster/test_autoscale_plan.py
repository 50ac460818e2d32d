"""What `cluster check` makes of `autoscale`, for machines that we describe."""

import pytest

from cluster.config.loader import load_config
from cluster.host.gpu_probe import Gpu, Gpus
from cluster.host.machine import Machine
from cluster.planning.autoscale import replica_bundles, scaling_limits
from cluster.planning.deployment import plan_deployment, plan_resources
from engine.errors import ConfigError
from tests.support.clusters import ROOT

ONE_EACH = "prefill.replicas=1"


def resources(*keys, cores=2, gpus=0, memory_bytes=64 << 30):
    found = Gpus(tuple(Gpu(str(index), "H100", 80 << 30, (9, 0)) for index in range(gpus)))
    machine = Machine(tuple((cpu,) for cpu in range(cores)), memory_bytes, lambda backend: found)
    keys = [f"backend={'triton' if gpus else 'cpu'}", "kv_transfer.transport=zmq", *keys]
    return plan_resources(load_config(str(ROOT / "deploy/2p1d.yaml"), keys), machine)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["autoscale.min_workers=2"], "autoscale.max_workers: it is missing"),
        (["autoscale={min_workers: 5, max_workers: 4}"], "autoscale.min_workers: 5 is more than"),
        (["autoscale.max_workers=2"], "autoscale.max_workers: it is 2, but .* starts with 3"),
        (["autoscale={min_workers: 4, max_workers: 8}"], "min_workers: it is 4, but .* with 3"),
        (
            ["autoscale.max_workers=8", "decode.kv_port=28400-28403"],
            "decode.kv_port: .* Write `kv_port: 28400-29099`, or lower autoscale.max_workers",
        ),
        (["autoscale.max_workers=8", "prefill.kv_port=28000"], "overlaps prefill.kv_port"),
    ],
)
def test_limits_that_cannot_work_are_refused_with_the_key(keys, message):
    with pytest.raises(ConfigError, match=message):
        resources(*keys)


def test_one_hosts_gpus_must_hold_the_most_workers(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ConfigError, match=r"autoscale\.max_workers: this host has no room for 5"):
        resources("autoscale.max_workers=5", gpus=4)
    assert resources("autoscale.max_workers=4", gpus=4).layout
    halves = resources("autoscale.max_workers=8", "prefill.gpus=0.5", "decode.gpus=0.5", gpus=4)
    assert scaling_limits(halves.config, halves.layout, 0).most_for_speed == 4
    assert not resources("autoscale.max_workers=5", "ray.host=10.0.0.1", gpus=4).layout


@pytest.mark.parametrize(
    ("keys", "cores", "most"),
    [
        ([ONE_EACH], 2, 3),
        ([], 2, 3),
        ([ONE_EACH], 32, 3),
        ([ONE_EACH, "prefill.threads=4", "decode.threads=4"], 32, 8),
        ([ONE_EACH, "prefill.threads=1", "decode.threads=1"], 2, 3),
    ],
)
def test_the_cores_say_how_many_workers_add_speed(keys, cores, most):
    plan = resources("autoscale.max_workers=8", *keys, cores=cores)
    limits = scaling_limits(plan.config, plan.layout, 0)
    assert (limits.min_workers, limits.most_for_speed) == (2, most)


def test_what_will_stop_it_before_the_maximum_is_a_warning(tiny):
    keys = f"model={tiny}", "autoscale.max_workers=8"
    shared, memory = plan_deployment(resources(*keys, memory_bytes=3 << 30)).warnings
    assert "more than 3 workers would only share this host's cores" in shared
    assert "1 prefill and 7 decode workers would not fit" in memory
    spread = resources(*keys, "ray.host=10.0.0.1", "decode.resources.slot=1").warnings
    assert [text.split(":")[0] for text in spread if "autoscale" in text] == ["prefill.resources"]


def test_ray_is_asked_for_each_ranks_gpu_and_resources():
    keys = "decode={tensor_parallel_size: 2, resources: {slot: 1}}", "prefill.gpus=0.5"
    config = load_config(str(ROOT / "deploy/2p1d.yaml"), keys)
    assert replica_bundles(config, "decode", True) == [{"slot": 0.5, "CPU": 0.005, "GPU": 1}] * 2
    assert replica_bundles(config, "prefill", True) == [{"CPU": 0.01, "GPU": 0.5}]
    assert replica_bundles(config, "prefill", False) == [{"CPU": 0.01}]
