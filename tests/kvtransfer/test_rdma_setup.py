"""`protocol: rdma` is refused wherever Mooncake would use TCP instead."""

import subprocess
import sys

import pytest

from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_resources
from engine.config import TransportSettings
from engine.errors import ConfigError
from kvtransfer.transports import mooncake_setup
from tests.support import needs
from tests.support.clusters import ROOT, free_ports

MACHINE = Machine(((0,), (1,)), 8 << 30)


@pytest.fixture
def adapters(tmp_path, monkeypatch):
    """A function that gives this host some of three adapters, as Linux shows them."""
    needs.mooncake()
    for name in ("RDMA_FOLDER", "VERBS_FOLDER", "DEVICE_FILES"):
        monkeypatch.setattr(mooncake_setup, name, tmp_path / name)

    def write(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def install(names):
        for number, name in enumerate(names):
            state = "1: DOWN\n" if name == "down" else "4: ACTIVE\n"
            write(mooncake_setup.RDMA_FOLDER / name / "ports/1/state", state)
            write(mooncake_setup.VERBS_FOLDER / f"uverbs{number}/ibdev", f"{name}\n")
            if name != "withheld":
                write(mooncake_setup.DEVICE_FILES / f"uverbs{number}", "")

    return install


def plan(file, device):
    keys = f"kv_transfer={{transport: mooncake, protocol: rdma, device: '{device}'}}"
    return plan_resources(load_config(str(ROOT / "deploy" / file), [keys]), MACHINE)


@pytest.mark.parametrize(
    ("present", "device", "message"),
    [
        ([], "", "no RDMA device"),
        (["down"], "", "no port of down is active"),
        (["withheld", "down"], "", "withheld has no file in"),
        (["good", "down"], "down", "no port of down is active"),
        (["good", "withheld"], "withheld", "withheld has no file in"),
        (["good"], "good,mlx5_9", "there is no 'mlx5_9'.* use: good"),
    ],
)
def test_the_plan_and_each_start_refuse_a_host_with_no_usable_adapter(
    adapters, present, device, message
):
    adapters(present)
    for file in ("2p1d.yaml", "2p1d-pool.yaml"):
        with pytest.raises(ConfigError, match=message):
            plan(file, device)
    with pytest.raises(ConfigError, match=message):
        mooncake_setup.start_engine("127.0.0.1", TransportSettings("", 1, 2, "rdma", device))


@pytest.mark.parametrize("device", ["", "good", "down,good"])
def test_one_usable_adapter_is_enough(adapters, device):
    adapters(["down", "good", "withheld"])
    assert "over rdma" in plan("2p1d.yaml", device).transport_note


def test_mooncake_does_not_fall_back_to_tcp_if_it_rejects_an_adapter_that_looked_usable():
    needs.mooncake()
    base = free_ports()
    start = f"""
from engine.config import TransportSettings
from kvtransfer.transports import mooncake_setup as setup
setup.rdma_problem = lambda named: None
setup.start_engine("127.0.0.1", TransportSettings("", {base}, {base + 9}, "rdma", "no_such_0"))
"""
    result = subprocess.run([sys.executable, "-c", start], cwd=ROOT, capture_output=True, text=True)
    assert "Mooncake did not start over rdma" in result.stderr
