"""A cluster with a shared pool, through HTTP, while its workers and its pool are harmed.

Its prefill worker has two ranks, and hands off over Mooncake beside the store. The tests share it,
and the last one kills it.
"""

import functools
import itertools
import os
import re
import signal
import subprocess

import httpx
import psutil
import pytest

from tests.support import needs
from tests.support.clusters import ROOT, Cluster, eventually, free_ports, is_free, paused
from tests.support.models import random_prompt

MASTER, HOLDER = "pool-master", "pool-holder"
BLOCK_BYTES = 16 * 1536
PUBLISHING = "kvbaton_pool_up", "kvbaton_pool_pending_blocks"


class PoolCluster(Cluster):
    def pool(self):
        return self.state()["kv_pool"]

    def hits(self):
        return self.metric("kvbaton_prefix_hit_tokens_total", source="pool")

    def ask(self, prompt, **fields):
        """Checks the answer, waits for the publishing, and returns the cached tokens."""
        computed = functools.partial(self.metric, "kvbaton_prefill_tokens_total", role="prefill")
        before = computed()
        reply = self.complete(prompt, 4, **fields)
        assert reply["choices"][0]["token_ids"] == self.oracle.greedy(prompt, 4)
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        eventually(lambda: computed() >= before + len(prompt) - cached)
        eventually(lambda: not all(map(self.metric, PUBLISHING)))
        return cached

    def forget(self):
        """Empties the workers' caches, with one prompt that fills them."""
        self.ask(random_prompt(380, "filler"))

    def until_up(self, is_up=True):
        eventually(lambda: self.metric("kvbaton_pool_up") == is_up)

    def until_restarted(self, old):
        eventually(lambda: (new := self.pool())["state"] == "ready" and new["pid"] != old["pid"])
        assert not any(map(psutil.pid_exists, old["pids"].values()))
        self.until_up()

    def check_a_round_trip(self, seed):
        prompt = random_prompt(100, seed)
        assert self.ask(prompt) == 0
        self.forget()
        assert self.ask(prompt) == 96


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny, oracle):
    needs.mooncake()
    base = free_ports()
    settings = {
        "model": tiny,
        "max_model_len": 384,
        "poison_free_blocks": True,
        "kv_transfer.transport": "mooncake",
        "router.local_prefill_steps": 0,
        "kv_pool": {"size": "16MiB", "port": base, "fetch": "always", "timeout_s": 2},
        "prefill.replicas": 1,
        "prefill.tensor_parallel_size": 2,
        "prefill.kv_cache_memory_bytes": 24 * BLOCK_BYTES // 2,
        "decode.kv_cache_memory_bytes": 24 * BLOCK_BYTES,
        "decode.cudagraph_capture_sizes": [1],
    }
    home = tmp_path_factory.mktemp("home")
    with PoolCluster(home, ROOT / "deploy/2p1d-pool.yaml", settings).up() as cluster:
        cluster.oracle, cluster.pool_ports = oracle, range(base, base + 100)
        yield cluster


def pool_processes(cluster):
    ranks = map(psutil.Process, cluster.process("prefill-0")["rank_pids"])
    couriers = [child for rank in ranks for child in rank.children()]
    return [*map(psutil.Process, cluster.pool()["pids"].values()), *couriers]


def test_its_ports_are_those_of_the_plan_and_only_loopback_reaches_them(cluster):
    needs.program("ss")
    master, holder, *couriers = pool_processes(cluster)
    first = cluster.base + 62  # The last eight of the worker's share.
    planned = {master: cluster.pool_ports[:2], holder: cluster.pool_ports[2:]}
    listed = subprocess.run(["ss", "-Hltunp"], capture_output=True, text=True).stdout.splitlines()
    for process in (master, holder, *couriers):
        ends = [line.split()[4].rpartition(":") for line in listed if f"pid={process.pid}," in line]
        assert len(ends) == 2
        for host, _, port in ends:
            assert host == "127.0.0.1" or host.endswith("%lo")
            assert int(port) in planned.get(process, range(first, first + 8))
    assert len(couriers) == 2
    assert f"{HOLDER} has pid {holder.pid}" in cluster.run("status").stdout
    shown = cluster.status()["kv_pool"]
    assert (shown["state"], shown["pids"]) == ("ready", {MASTER: master.pid, HOLDER: holder.pid})
    assert "holds 16777216 bytes" in cluster.run("logs", "--worker", HOLDER).stdout


def test_the_dashboard_and_the_manual_name_every_metric_of_the_pool(cluster):
    def names(text):
        return set(re.findall(r"kvbaton_pool_\w+", text))

    served = names(cluster.http.get("/metrics").text)
    for path in ("deploy/monitoring/grafana/dashboards/optional/kv-pool.json", "docs/kv-pool.md"):
        assert names((ROOT / path).read_text()) == served != set()


def test_a_prefix_outlives_its_worker_and_stays_with_its_tenant(cluster):
    prompt = random_prompt(200, "outlives")
    assert cluster.ask(prompt, cache_salt="ours") == 0
    assert cluster.metric("kvbaton_pool_published_bytes_total") == 12 * BLOCK_BYTES
    cluster.forget()
    couriers = pool_processes(cluster)[2:]
    os.kill(pid := cluster.pid("prefill-0"), signal.SIGKILL)
    cluster.wait_for_restart("prefill-0", pid)
    assert all(map(has_ended, couriers))
    assert cluster.ask([*prompt[:100], 1, 2], cache_salt="ours") == 96
    assert cluster.ask(prompt, cache_salt="ours") == 192
    assert cluster.hits() == 192
    assert cluster.metric("kvbaton_pool_fetched_bytes_total") == 12 * BLOCK_BYTES
    assert cluster.metric("kvbaton_prefix_hit_tokens_total", source="local", role="prefill") == 96
    assert cluster.ask(prompt, cache_salt="theirs") == 0


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


def test_a_corrupt_pool_costs_one_recompute(cluster):
    prompt, pool = random_prompt(100, "corrupt"), cluster.pool()
    with httpx.Client(base_url=f"http://127.0.0.1:{pool['port'] + 1}", trust_env=False) as master:
        older = set(master.get("/get_all_keys").text.split())
        assert cluster.ask(prompt) == 0
        keys = set(master.get("/get_all_keys").text.split()) - older
        places = [master.get("/query_key", params={"key": key}).text for key in keys]
    assert len(places) == 12
    with open(f"/proc/{pool['pids'][HOLDER]}/mem", "r+b", 0) as memory:
        for place in places:
            address = int(re.search(r'"buffer_address_?": ?(\d+)', place)[1])
            os.pwrite(memory.fileno(), b"damage", address + 100)
    for cached in (0, 96):
        cluster.forget()
        assert cluster.ask(prompt) == cached
    assert cluster.metric("kvbaton_pool_failures_total", cause="corrupt") == 1


def test_a_frozen_master_is_skipped_and_loses_nothing(cluster):
    prompt = random_prompt(100, "thawed")
    assert cluster.ask(prompt) == 0
    cluster.forget()
    with paused(cluster.pool()["pids"][MASTER]):
        assert cluster.ask(random_prompt(100, "frozen")) == 0
        cluster.until_up(False)
    cluster.until_up()
    assert cluster.ask(prompt) == 96


def test_a_frozen_holder_is_replaced(cluster):
    prompt, old = random_prompt(100, "thawed"), cluster.pool()
    cluster.forget()
    os.kill(old["pids"][HOLDER], signal.SIGSTOP)
    assert cluster.ask(prompt) == 0
    skips = cluster.metric("kvbaton_pool_skips_total", reason="down")
    assert cluster.ask(random_prompt(100, "skipped")) == 0
    assert cluster.metric("kvbaton_pool_skips_total", reason="down") == skips + 1
    cluster.until_restarted(old)
    assert f"{HOLDER} froze" in cluster.pool()["detail"]


@pytest.mark.parametrize("name", [MASTER, HOLDER])
def test_a_killed_process_is_replaced_and_the_worker_reconnects(cluster, name):
    old = cluster.pool()
    os.kill(old["pids"][name], signal.SIGKILL)
    assert cluster.ask(random_prompt(100, f"without {name}")) == 0
    cluster.until_restarted(old)
    assert f"{name} died" in cluster.pool()["detail"]
    cluster.check_a_round_trip(name)
    cluster.wait_until_clean()


def test_a_full_pool_makes_room_for_newer_prompts(cluster):
    def published():
        return cluster.metric("kvbaton_pool_published_bytes_total")

    oldest, before = random_prompt(100, "oldest"), published()
    cluster.ask(oldest)
    prompts = (random_prompt(370, seed) for seed in itertools.count())
    eventually(lambda: cluster.tokens(next(prompts), 1) and published() > before + (20 << 20), 120)
    assert cluster.settled("kvbaton_pool_up") == 1
    assert cluster.ask(oldest) < 96
    cluster.check_a_round_trip("newest")


def test_draining_restarts_the_pool(cluster):
    old = cluster.pool()
    cluster.run("drain", "--worker", MASTER)
    new = cluster.pool()
    assert (new["state"], new["restarts"]) == ("ready", old["restarts"] + 1)
    assert not set(new["pids"].values()) & set(old["pids"].values())


def test_a_killed_supervisor_leaves_no_process_or_port(cluster):
    processes = eventually(lambda: len(found := pool_processes(cluster)) == 4 and found)
    processes[1].suspend()
    os.kill(cluster.state()["supervisor"][0], signal.SIGKILL)
    eventually(lambda: all(map(has_ended, processes)))
    assert all(map(is_free, cluster.pool_ports[:2]))
