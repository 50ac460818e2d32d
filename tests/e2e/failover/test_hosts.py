"""Prefill on one host and decode on another, each a real Ray node in a network namespace."""

import contextlib
import ipaddress
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from cluster.host.processes import ProcessId, kill_trees
from tests.support import gated_hub, needs
from tests.support.clusters import (
    COMMAND,
    SHORT_SILENCE_S,
    Cluster,
    ClusterClient,
    eventually,
)
from tests.support.hosts import two_hosts, up_with_join
from tests.support.models import random_prompt

TOKEN = "the test's own token"
TRACE = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o"]


@pytest.fixture
def hosts(monkeypatch):
    for name in [name for name in os.environ if name.startswith("HF_") or "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    with two_hosts() as hosts, hosts[0].entered():
        yield hosts


@contextlib.contextmanager
def users_ray(head, folder):
    """Starts a Ray as a user might, but keeps it from cloud metadata addresses."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / "token").write_text(TOKEN)
    credentials = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(folder / "token")}
    private = {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0"}
    private["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary:
        command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        command += [
            f"--node-ip-address={head.address}",
            "--include-dashboard=false",
            "--num-cpus=2",
        ]
        command += ['--resources={"TPU": 0, "decode": 1}', f"--temp-dir={temporary}"]
        command += ["--object-store-memory=80000000"]
        command = ["sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh", *command]
        environment = os.environ | private | credentials
        ray = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=subprocess.PIPE, text=True
        )
        try:
            assert any("Ray runtime started" in line for line in ray.stdout)
            yield credentials
            assert ray.poll() is None
        finally:
            kill_trees([ProcessId.of(psutil.Process(ray.pid))])
            ray.wait()


@pytest.mark.parametrize(("transport", "ray"), [("zmq", "ours"), ("mooncake", "the user's")])
def test_a_cut_link_costs_no_answer(hosts, tiny, oracle, tmp_path, transport, ray):
    needs.program("strace")
    if transport == "mooncake":
        needs.mooncake()
    head, other = hosts
    (tmp_path / "other").mkdir()
    settings = {"prefill.resources": {"prefill": 1}, "decode.resources": {"decode": 1}}
    settings["silence_timeout_s"] = SHORT_SILENCE_S
    settings |= {"router.host": "0.0.0.0", "router.replicas": 2, "router.resources.router": 1}
    environment, address = {"KVBATON_JOIN_TOKEN": TOKEN}, f"{head.address}:6379"
    with contextlib.ExitStack() as stack:
        if ray == "ours":
            settings |= {"ray.host": head.address, "ray.resources.decode": 1}
            settings["kv_transfer.transport"] = "zmq"
            environment |= stack.enter_context(gated_hub.gated_hub(tiny, head.address))
            environment["HF_HOME"] = str(tmp_path / "hub")
        else:  # `auto` takes Mooncake here.
            settings |= {"ray.address": "auto", "ray.wait_s": 120}
            settings |= {"kv_pool.size": "16MiB", "kv_pool.fetch": "always"}
            environment |= {"RAY_ADDRESS": address} | stack.enter_context(users_ray(head, tmp_path))
        model = gated_hub.NAME if ray == "ours" else tiny
        cluster = Cluster(tmp_path, model, settings, env=environment)
        traced = [*other.prefix, *TRACE, tmp_path / "trace", COMMAND]
        own = {"KVBATON_JOIN_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "other/hub")}
        node = Cluster(tmp_path / "other", "", command=traced, env=own)
        beside = Cluster(tmp_path / "other", "", command=[*other.prefix, COMMAND])
        stack.callback(beside.run, "down")
        stack.callback(cluster.run, "down")

        offers = "--resources", "prefill=1", "--resources", "router=1"
        joined = up_with_join(cluster, head, node, *offers)
        stack.enter_context(cluster.connected())
        status = cluster.status()
        assert status["transport"] == transport
        assert [worker["host"] for worker in status["workers"]] == [other.address, head.address]
        assert status["workers"][0]["pid"] in other.pids()
        soft, hard = psutil.Process(status["router"]["pid"]).rlimit(psutil.RLIMIT_NOFILE)
        assert soft == hard
        if ray == "ours":
            check_that_the_hubs_token_is_used_and_in_no_file(cluster, node)
        assert [router["host"] for router in status["routers"]] == [head.address, other.address]
        check_the_other_hosts_router(cluster, other, oracle)
        check_a_cut(cluster, other, oracle)
        check_the_other_hosts_router(cluster, other, oracle)
        if "kv_pool.size" in settings:
            check_the_store(cluster, head, oracle)
        if ray == "ours":
            check_that_both_hosts_come_back_from_the_loss_of_ray(cluster, other, oracle)
            check_the_other_hosts_router(cluster, other, oracle)
        else:
            status = cluster.status()
            cluster.replace_supervisor()
            adopted = cluster.status()
            assert all(adopted[key] == status[key] for key in ("workers", "routers", "dispatcher"))
            assert (
                cluster.run("logs", "-w", "prefill-0", "-n", "9999").stdout.count("serves on") == 2
            )
            cluster.end_supervision()

        # It has none of the credentials that `up` had.
        assert Cluster(tmp_path, "").run("down").stderr == ""
        if ray != "ours":  # That Ray goes on, and so does its node.
            processes = (*status["workers"], *status["routers"], status["dispatcher"])
            pids = [process["pid"] for process in processes]
            eventually(lambda: not any(map(psutil.pid_exists, pids)))
            assert joined.poll() is None
            beside.run("down")
        assert "has left" in joined.communicate(timeout=60)[0]
        assert other.pids() == set()
    reached = re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text())
    reached = {ipaddress.ip_address(address.removeprefix("::ffff:")) for address in reached}
    assert {str(a) for a in reached if not a.is_loopback} == {head.address, other.address}


def check_the_other_hosts_router(cluster, other, oracle):
    there, prompt = ClusterClient({}), random_prompt(5, "router")
    assert cluster.pid("router-1") in other.pids()
    with there.connected_to(f"http://{other.address}:{cluster.base}"):
        assert list(there.stream(prompt, 8)) == oracle.greedy(prompt, 8)


def check_that_the_hubs_token_is_used_and_in_no_file(cluster, node):
    assert list(node.home.glob("hub/**/model.safetensors"))
    folders = [cluster.home, *(Path(each.state()["ray_folder"]) for each in (cluster, node))]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    files.remove(cluster.home / "trace")  # The test's own trace shows the start of each request.
    assert [path for path in files if gated_hub.TOKEN.encode() in path.read_bytes()] == []


def check_that_both_hosts_come_back_from_the_loss_of_ray(cluster, other, oracle):
    old, prompt = cluster.pid("prefill-0"), random_prompt(50, "again")
    [gcs] = [process for process in cluster.processes() if process.name() == "gcs_server"]
    gcs.kill()
    for phase in ("starting", "ready"):
        eventually(lambda phase=phase: cluster.state()["phase"] == phase, 240)
    assert cluster.pid("prefill-0") in other.pids()
    assert cluster.tokens(prompt, 8) == oracle.greedy(prompt, 8)
    assert cluster.settled("kvbaton_kv_transfer_bytes_total") >= 50 * 1536
    assert old not in other.pids()
    assert cluster.status()["supervisor"]["detail"] == f"Ray's gcs_server (pid {gcs.pid}) died"


def check_the_store(cluster, head, oracle):
    """The other host's worker published this prompt, and has been replaced since."""
    assert cluster.state()["kv_pool"]["host"] == head.address
    eventually(lambda: cluster.metric("kvbaton_pool_up"))
    first = random_prompt(100, "hosts")
    before = cluster.metric("kvbaton_prefix_hit_tokens_total", source="pool")
    assert cluster.tokens(first, 1) == oracle.greedy(first, 1)
    assert cluster.settled("kvbaton_prefix_hit_tokens_total", source="pool") == before + 96


def check_a_cut(cluster, other, oracle):
    def landed():
        return cluster.metric("kvbaton_kv_transfer_bytes_total")

    first, second, third = (random_prompt(size, "hosts") for size in (100, 1000, 101))
    assert list(cluster.stream(first, 8)) == oracle.greedy(first, 8)
    request_id, before = cluster.last_request_id, cluster.settled("kvbaton_kv_transfer_bytes_total")
    # The head fetches the other host's logs once a second.
    eventually(
        lambda: "prefill-0  prefilled" in cluster.run("logs", "--request", request_id).stdout
    )

    pid, router = cluster.pid("prefill-0"), cluster.pid("router-1")
    other.limit_rate("2mbit")  # The second prompt's KV would take six seconds.
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(cluster.tokens, second, 8)
        eventually(lambda: landed() > before)
        with other.unplugged():
            assert answer.result() == oracle.greedy(second, 8)
            assert landed() < before + 1000 * 1536
            eventually(lambda: "cut off" in cluster.process("prefill-0")["detail"])
            eventually(lambda: "cut off" in cluster.process("router-1")["detail"])
            other.limit_rate(None)
    cluster.wait_for_restart("prefill-0", pid)
    cluster.wait_for_restart("router-1", router)
    assert not psutil.pid_exists(pid) and not psutil.pid_exists(router)

    eventually(lambda: "link         ok" in cluster.run("doctor", check=False).stdout, 90)
    before = cluster.settled("kvbaton_kv_transfer_bytes_total")
    assert cluster.tokens(third, 8) == oracle.greedy(third, 8)
    assert cluster.settled("kvbaton_kv_transfer_bytes_total") == before + 101 * 1536
