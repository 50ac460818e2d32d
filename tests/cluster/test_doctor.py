"""`cluster doctor`, on this machine and on machines that we describe."""

import resource
import socket

import pytest

from cluster.cli.doctor import examine
from cluster.config.loader import load_config
from cluster.host.gpu_probe import Gpu, Gpus
from cluster.host.machine import Machine
from engine.backends.cpu import native
from kvtransfer.transports import mooncake_setup
from tests.support.clusters import ROOT, Cluster

RDMA = ["kv_transfer.transport=mooncake", "kv_transfer.protocol=rdma"]
H100 = Gpus((Gpu("0", "H100", 80 << 30, (9, 0)),), "")


@pytest.fixture
def findings(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("KVBATON_HOME", str(tmp_path))
    monkeypatch.setattr(mooncake_setup, "RDMA_FOLDER", tmp_path / "infiniband")
    monkeypatch.setattr(mooncake_setup, "missing_reason", lambda: None)
    ports = Cluster(tmp_path, "").arguments[2::2]

    def find(*overrides, gpus=None):
        config = load_config(str(ROOT / "deploy/2p1d.yaml"), [*ports, *overrides])
        machine = Machine(((0,), (1,)), 8 << 30, lambda backend: gpus or Gpus())
        return {f.subject: f"{f.verdict}: {f.detail}" for f in examine(config, machine)}

    return find


def test_the_command_names_a_port_in_use_and_its_fix(tmp_path):
    cluster = Cluster(tmp_path, ROOT / "deploy/2p1d.yaml")
    lines = cluster.run("doctor", *cluster.arguments).stdout.splitlines()
    assert [line[:12].strip() for line in lines] == [
        "CPU kernels",
        "GPU",
        "Mooncake",
        "RDMA",
        "ports",
    ]
    with socket.create_server(("127.0.0.1", cluster.base + 70)):
        result = cluster.run("doctor", *cluster.arguments, check=False)
    assert result.returncode == 1
    assert f"decode-0's port {cluster.base + 70} is in use. Free it, or move" in result.stdout
    assert cluster.run("doctor", "--set", "router.port=1", check=False).returncode == 2


def test_what_is_lacking_is_a_problem_only_if_the_cluster_needs_it(findings, monkeypatch):
    assert findings()["GPU"].startswith("absent: there is no NVIDIA driver. Install one")
    assert findings("backend=triton")["GPU"].startswith("problem")
    assert findings(gpus=Gpus((), "torch lacks CUDA", True))["GPU"] == "problem: torch lacks CUDA"
    assert findings(gpus=H100)["GPU"] == "ok: 0: H100, 80 GiB"
    assert findings("prefill.gpus=1", gpus=H100)["plan"].startswith("problem: prefill.gpus")

    monkeypatch.setattr(native, "missing_reason", lambda: "not built")
    assert findings()["CPU kernels"] == "problem: not built"
    assert findings(gpus=H100)["CPU kernels"] == "absent: not built"

    monkeypatch.setattr(mooncake_setup, "missing_reason", lambda: "no libibverbs")
    assert findings()["Mooncake"] == "absent: no libibverbs"
    assert findings(RDMA[0])["Mooncake"] == "problem: no libibverbs"


def test_rdma_needs_a_device_an_active_port_and_lockable_memory(findings, monkeypatch):
    assert findings()["RDMA"].startswith("absent: there is no device")
    assert findings(*RDMA)["RDMA"].startswith("problem: there is no device")
    port = mooncake_setup.RDMA_FOLDER / "mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text("1: DOWN\n")
    assert findings(*RDMA)["RDMA"].startswith("problem: no port of mlx5_0 is active")
    (port / "state").write_text("4: ACTIVE\n")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64 << 10, 64 << 10))
    assert "ulimit -l" in findings(*RDMA)["RDMA"]
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert findings(*RDMA)["RDMA"] == "ok: mlx5_0"
