"""Starting and stopping, and what is left when something goes wrong."""

import ipaddress
import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import openai
import pytest

from kvtransfer.transports import mooncake_setup
from tests.support import needs
from tests.support.clusters import COMMAND, ROOT, Cluster, eventually, free_ports, full_disk, paused
from tests.support.models import random_prompt

FILE = ROOT / "deploy/2p1d.yaml"


@pytest.fixture
def cluster(tiny, tmp_path):
    cluster = Cluster(
        tmp_path, FILE, {"model": tiny, "served_model_name": "tiny", "prefill.replicas": 1}
    )
    yield cluster
    cluster.run("down")


def state(cluster):
    path = cluster.home / "2p1d/state.json"
    return json.loads(path.read_text()) if path.exists() else {}


def assert_nothing_is_left(cluster):
    assert cluster.leftovers() == []
    assert cluster.run("status", check=False).returncode == 1


def start_in_foreground(cluster, *more_arguments):
    launcher = cluster.spawn("up", *cluster.arguments, *more_arguments)
    assert any("Ctrl-C stops it" in line for line in launcher.stdout)
    assert len(cluster.processes()) >= 6
    return launcher


def long_stream(cluster, max_tokens=3000):
    options = {"extra_body": {"ignore_eos": True}, "stream": True, "temperature": 0}
    return iter(
        cluster.client.completions.create(
            model="tiny", prompt="a", max_tokens=max_tokens, **options
        )
    )


def test_ctrl_c_finishes_the_running_stream_and_cleans_up_whichever_supervisor_dies(cluster):
    launcher = start_in_foreground(cluster)
    ray_folder = Path(state(cluster)["ray_folder"])
    assert ray_folder.is_dir()
    for pid in (launcher.pid, *(process.pid for process in cluster.processes())):
        os.kill(pid, signal.SIGHUP)
    cluster.replace_supervisor()
    assert any("the supervisor is ready again" in line for line in launcher.stdout)
    again = cluster.run("up", *cluster.arguments, check=False)
    assert (again.returncode, "already running" in again.stderr) == (1, True)
    with cluster.connected():
        with paused(cluster.pid("decode-0")):
            stream = long_stream(cluster)  # Its first token comes from the prefill worker.
            launcher.send_signal(signal.SIGINT)
            eventually(lambda: cluster.http.get("/ready").status_code == 503)
            os.kill(state(cluster)["supervisor"][0], signal.SIGKILL)
            eventually(lambda: state(cluster)["supervision"]["restarts"] == 2)
        assert len(list(stream)) == 3000
    output, _ = launcher.communicate(timeout=60)
    assert (launcher.returncode, output.splitlines()[-1]) == (0, "2p1d is down.")
    assert_nothing_is_left(cluster)
    assert not ray_folder.exists()
    assert list(cluster.home.glob("*/*.json")) == []
    assert "Draining" in cluster.run("logs").stdout


@pytest.mark.parametrize("progress", ["Starting Ray", "Starting the workers"])
def test_ctrl_c_during_the_start_cleans_up(cluster, progress):
    launcher = cluster.spawn("up", *cluster.arguments)
    eventually(
        lambda: state(cluster).get("progress") == progress and len(cluster.processes()) > 1, 90
    )
    launcher.send_signal(signal.SIGINT)
    output, _ = launcher.communicate(timeout=60)
    assert "Traceback" not in output
    assert_nothing_is_left(cluster)


def test_a_start_fails_and_leaves_nothing_if_its_supervisor_is_killed(cluster):
    launcher = cluster.spawn("up", *cluster.arguments)
    eventually(lambda: any(process.name() == "gcs_server" for process in cluster.processes()), 90)
    os.kill(state(cluster)["supervisor"][0], signal.SIGKILL)
    output, _ = launcher.communicate(timeout=60)
    assert (launcher.returncode, "the supervisor ended with status -9" in output) == (1, True)
    assert_nothing_is_left(cluster)


def test_down_during_the_start_is_no_error(cluster):
    launcher = cluster.spawn("up", *cluster.arguments)
    eventually(lambda: len(cluster.processes()) > 1, 90)
    cluster.run("down")
    output, _ = launcher.communicate(timeout=60)
    assert (launcher.returncode, output.splitlines()[-1]) == (0, "2p1d is down.")
    assert_nothing_is_left(cluster)


def test_after_the_launcher_is_killed_down_cleans_up_and_up_works_without_failover(cluster, oracle):
    launcher = start_in_foreground(cluster, "--set", "prefill.replicas=0")
    launcher.kill()
    launcher.communicate()
    cluster.run("down")
    assert_nothing_is_left(cluster)
    # A start takes many seconds, so the second one also serves to test `failover: false`.
    cluster.arguments += ["--set", "failover=false"]
    with cluster.up():
        assert "prefill-0" in cluster.run("logs").stdout
        assert "decode-0" in (earlier := cluster.run("logs", "--run", "1").stdout)
        assert "prefill-0" not in earlier
        with full_disk(cluster.home / "2p1d"):
            check_that_dead_workers_cost_a_detour_or_a_clear_error(cluster, oracle)
        eventually(lambda: cluster.process("decode-0")["state"] == "failed")
        check_that_the_loss_of_ray_ends_the_cluster_with_its_cause(cluster)


def check_that_the_loss_of_ray_ends_the_cluster_with_its_cause(cluster):
    [gcs] = [process for process in cluster.processes() if process.name() == "gcs_server"]
    gcs.kill()
    eventually(lambda: not cluster.leftovers())
    status = cluster.run("status", check=False)
    assert (status.returncode, f"gcs_server (pid {gcs.pid}) died" in status.stderr) == (1, True)
    assert "raylet.out: " in (cluster.home / "2p1d/logs/ray.log").read_text()


def check_that_dead_workers_cost_a_detour_or_a_clear_error(cluster, oracle):
    requests = [(random_prompt(40, i), 10) for i in range(4)]
    with paused(cluster.pid("decode-0")):
        stream = long_stream(cluster, 100)
        os.kill(cluster.pid("prefill-0"), signal.SIGKILL)
    assert len(list(stream)) == 100
    assert cluster.tokens_at_once(requests) == [oracle.greedy(*r) for r in requests]

    pid, stream = cluster.pid("decode-0"), long_stream(cluster)
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(openai.APIError, match="No decode worker"):
        list(stream)
    assert [cluster.http.get(p).status_code for p in ("/health", "/ready")] == [200, 503]
    assert cluster.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
    eventually(lambda: [w["state"] for w in cluster.status()["workers"]] == ["failed"] * 2)
    assert cluster.status()["state"] == "degraded"


@pytest.mark.parametrize("fault", ["key", "port", "model", "weights"])
def test_a_failed_start_gives_one_message_and_leaves_nothing(cluster, tiny, fault):
    broken = shutil.copytree(tiny, cluster.home / "broken")
    (broken / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    override, message = {
        "key": ("decode.kv_role=kv_consumer", "kv_role: this vLLM setting is not supported"),
        "port": (
            f"decode.kv_port={cluster.base + 5}-{cluster.base + 6}",
            f"decode-0's port {cluster.base + 5} is in use",
        ),
        "model": ("hf_overrides.model_type=gpt2", "'gpt2' is not supported"),
        "weights": ("model=broken", "cannot read"),
    }[fault]
    with socket.create_server(("127.0.0.1", cluster.base + 5)):
        overrides = "--set", override, "--set", "model_impl=native"
        result = cluster.run("up", *cluster.arguments, *overrides, check=False)
    [line] = result.stderr.splitlines()
    assert (result.returncode, line.startswith("error: "), message in line) == (2, True, True), line
    assert_nothing_is_left(cluster)


def test_a_worker_that_cannot_import_says_why(cluster):
    (cluster.home / "torch.py").write_text("raise ImportError('libfoo is missing')")
    broken = f"decode.env.PYTHONPATH={cluster.home}{os.pathsep}{ROOT}"
    result = cluster.run("up", *cluster.arguments, "--set", broken, check=False)
    assert (result.returncode, "decode-0 failed: libfoo is missing" in result.stderr) == (1, True)
    assert_nothing_is_left(cluster)


def test_check_prints_the_plan_and_starts_nothing(cluster):
    printed = cluster.run("check", *cluster.arguments).stdout
    assert re.search(rf"decode-0 +{cluster.base + 70}-{cluster.base + 99} .* MiB", printed)
    assert "memory     up to" in printed
    assert list(cluster.home.iterdir()) == []
    broken = cluster.run(
        "check", *cluster.arguments, "--set", "chat_template='{% if %}'", check=False
    )
    assert (broken.returncode, broken.stderr.startswith("error: chat_template: ")) == (2, True)


def test_a_cluster_talks_to_loopback_alone_from_an_awkward_folder(smollm, tmp_path):
    """The folder has packages named like ours, and the temporary folder's path is long.

    The command's parent looks like `uv run`, under which a stock Ray uploads the working folder.
    """
    needs.program("strace")
    for name in ("engine", "router", "cluster", "decode"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    (temporary := tmp_path / ("t" * 150)).mkdir()
    settings = {"prefill.replicas": 1}  # The file names the hub's model, which is in the cache.
    if not mooncake_setup.missing_reason():
        settings["kv_pool"] = {"size": "128MiB", "port": free_ports()}
    script = 'c=$1; shift; "$c" up -d "$@" && "$c" chat -m hi --max-tokens 3'
    script += "; echo $? >partial; mv partial status"
    trace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o"]
    (tmp_path / "run").write_text(script)
    (tmp_path / "uv").symlink_to(shutil.which("sh"))
    command, env = [*trace, "up.trace", "./uv", "run", COMMAND], {"TMPDIR": str(temporary)}
    cluster = Cluster(tmp_path, FILE, settings, command, env)
    # `down` is traced apart, since strace may fail if one of its processes is killed as it stops.
    stopper = Cluster(tmp_path, FILE, settings, [*trace, "down.trace", COMMAND], env)
    traced = cluster.spawn(*cluster.arguments)
    try:
        eventually((tmp_path / "status").exists, 240)
    finally:
        stopper.run("down")
    printed, _ = traced.communicate(timeout=60)
    assert (tmp_path / "status").read_text().split() == ["0"], printed
    calls = (tmp_path / "up.trace").read_text() + (tmp_path / "down.trace").read_text()
    addresses = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)
    reached = {address.removeprefix("::ffff:") for address in addresses}
    assert reached
    assert all(ipaddress.ip_address(address).is_loopback for address in reached), reached
