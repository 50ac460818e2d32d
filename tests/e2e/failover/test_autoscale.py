"""A live cluster asks Ray for a host, grows onto it under load, and leaves it again."""

import contextlib
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.e2e.failover import test_hosts
from tests.support.clusters import COMMAND, ROOT, Cluster, eventually, paused

hosts = test_hosts.hosts
SEEDED = {"temperature": 1, "seed": 3, "repetition_penalty": 1.2}
DASHBOARD = "deploy/monitoring/grafana/dashboards/optional/autoscale.json"
# This prints what Ray's autoscaler reads: for each line of input, the bundles that wait for a host.
WATCH_DEMAND = """
import sys
from ray._raylet import GcsClient
from ray.autoscaler.v2.sdk import get_cluster_resource_state

client = GcsClient(sys.argv[1])
for _ in sys.stdin:
    gangs = get_cluster_resource_state(client).pending_gang_resource_requests
    print([sorted(each.resources_bundle) for gang in gangs for each in gang.requests], flush=True)
"""


@contextlib.contextmanager
def watching_demand(address, token):
    environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", WATCH_DEMAND, address]
    with subprocess.Popen(command, env=environment, **pipes) as watcher:

        def pending():
            time.sleep(0.5)  # Asking more often would only keep Ray's head busy.
            print(file=watcher.stdin, flush=True)
            return watcher.stdout.readline().strip()

        yield pending


@contextlib.contextmanager
def repeating(*calls):
    def repeat(call):
        while not is_over.is_set():
            call()

    is_over = threading.Event()
    with ThreadPoolExecutor(len(calls)) as pool:
        running = [pool.submit(repeat, call) for call in calls]
        try:
            yield
        finally:
            is_over.set()
        [each.result() for each in running]


def metric_names(text):
    return set(re.findall(r"kvbaton_autoscale_\w+", text))


def test_it_grows_onto_a_host_that_it_asked_for_and_shrinks_with_every_answer_right(
    hosts, tiny, tmp_path
):
    head, other = hosts
    address, environment = f"{head.address}:6379", {"KVBATON_JOIN_TOKEN": test_hosts.TOKEN}
    settings = {
        "autoscale": {"min_workers": 1, "max_workers": 2, "scale_down_delay_s": 2},
        "ray": {"host": head.address, "resources": {"slot": 1}},
        "kv_transfer.transport": "zmq",
        "prefill.replicas": 0,
        "decode.resources.slot": 1,
        "decode.max_num_seqs": 2,
        "decode.cudagraph_capture_sizes": [2],
    }
    (tmp_path / "other").mkdir()
    node = Cluster(tmp_path / "other", "", command=[*other.prefix, COMMAND], env=environment)
    with (
        Cluster(tmp_path, tiny, settings, env=environment).up() as cluster,
        watching_demand(address, test_hosts.TOKEN) as pending,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(node.run, "down")

        def states():
            return {worker["host"]: worker["state"] for worker in cluster.state()["workers"]}

        def ask():
            assert cluster.tokens([1, 2, 3], 100, **SEEDED) == expected

        def hold_up():
            """A worker that mostly stands still keeps its rows full, and takes little CPU time."""
            with paused(pid):
                time.sleep(0.4)
            time.sleep(0.05)

        def actors():
            time.sleep(0.5)  # Listing the processes is slow too.
            there, listed = other.pids(), psutil.process_iter(["cmdline"])
            return [p for p in listed if p.pid in there and "ServiceActor" in str(p.info)]

        expected, pid = cluster.tokens([1, 2, 3], 100, **SEEDED), cluster.pid("decode-0")
        assert pending() == "[]"
        with repeating(hold_up, ask, ask, ask):
            eventually(lambda: pending() == "[['CPU', 'slot']]", 90)
            eventually(lambda: cluster.metric("kvbaton_autoscale_held", reason="no_room"))
            assert "no host has room" in cluster.run("status").stdout
            node.run("join", address, "--resources", "slot=1", "--detach")
            eventually(lambda: states() == {head.address: "ready", other.address: "ready"}, 120)
            rows = "kvbaton_decode_rows_total"
            eventually(lambda: cluster.metric(rows, engine_id="decode-1") > 100)
            assert pending() == "[]" and actors()

        def has_shrunk():
            ask()
            time.sleep(2)
            return states() == {head.address: "ready"}

        eventually(has_shrunk, 180)
        eventually(lambda: not actors())
        for direction in ("up", "down"):
            assert cluster.metric("kvbaton_autoscale_scalings_total", direction=direction) == 1
        served = metric_names(cluster.http.get("/metrics").text)
        for path in (DASHBOARD, "docs/autoscaling.md"):
            assert metric_names((ROOT / path).read_text()) == served
