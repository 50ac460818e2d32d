"""A cluster with a KV store, through HTTP, while its workers and its store are harmed.

Its prefill worker has two ranks, and hands off over Mooncake beside the store.
"""

import contextlib
import functools
import itertools
import os
import re
import signal
import subprocess

import httpx
import psutil
import pytest

from tests.released import promises
from tests.support import needs
from tests.support.clusters import ROOT, Cluster, eventually, free_ports, is_free, paused
from tests.support.models import random_prompt

MASTER, HOLDER = "pool-master", "pool-holder"
BLOCK_BYTES = 16 * 1536
PUBLISHING = "kvbaton_pool_up", "kvbaton_pool_pending_blocks"


class StoreCluster(Cluster):
    def store(self):
        return self.state()["kv_pool"]

    def growth(self, name, **labels):
        """Returns a function that says how much a counter has grown since this call."""
        before = self.settled(name, **labels)
        return lambda: self.metric(name, **labels) - before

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
        eventually(lambda: (new := self.store())["state"] == "ready" and new["pid"] != old["pid"])
        assert not any(map(psutil.pid_exists, old["pids"].values()))
        self.until_up()

    def check_a_round_trip(self, seed):
        prompt = random_prompt(100, seed)
        assert self.ask(prompt) == 0
        self.forget()
        assert self.ask(prompt) == 96


@contextlib.contextmanager
def store_cluster(home, tiny, oracle):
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
    with StoreCluster(home, ROOT / "deploy/2p1d-pool.yaml", settings).up() as cluster:
        cluster.oracle, cluster.store_ports = oracle, range(base, base + 100)
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory, tiny, oracle):
    """A function that returns the cluster. After its `cache_clear`, it starts a new one."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda: stack.enter_context(
                store_cluster(tmp_path_factory.mktemp("home"), tiny, oracle)
            )
        )


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster().until_up()
    return shared_cluster()


def store_processes(cluster):
    ranks = map(psutil.Process, cluster.process("prefill-0")["rank_pids"])
    clients = [child for rank in ranks for child in rank.children()]
    return [*map(psutil.Process, cluster.store()["pids"].values()), *clients]


def test_its_ports_are_those_of_the_plan_and_only_loopback_reaches_them(cluster):
    needs.program("ss")
    master, segment_server, *clients = store_processes(cluster)
    first = cluster.base + 62  # The store's clients have the last eight of the worker's ports.
    planned = {master: cluster.store_ports[:2], segment_server: cluster.store_ports[2:]}
    listed = subprocess.run(["ss", "-Hltunp"], capture_output=True, text=True).stdout.splitlines()
    for process in (master, segment_server, *clients):
        ends = [line.split()[4].rpartition(":") for line in listed if f"pid={process.pid}," in line]
        assert len(ends) == 2
        for host, _, port in ends:
            assert host == "127.0.0.1" or host.endswith("%lo")
            assert int(port) in planned.get(process, range(first, first + 8))
    assert len(clients) == 2
    assert f"{HOLDER} has pid {segment_server.pid}" in cluster.run("status").stdout
    shown = cluster.status()["kv_pool"]
    assert (shown["state"], shown["pids"]) == (
        "ready",
        {MASTER: master.pid, HOLDER: segment_server.pid},
    )
    assert "holds 16777216 bytes" in cluster.run("logs", "--worker", HOLDER).stdout


def test_the_released_status_keys_and_metrics_are_all_there(cluster):
    assert promises.broken("status.txt", promises.status_lines(cluster.status())) == []
    served = promises.metric_lines(cluster.metric_families())
    assert promises.broken("kv-store-metrics.txt", served) == []


def test_the_dashboard_and_the_manual_name_every_metric_of_the_store(cluster):
    def names(text):
        return set(re.findall(r"kvbaton_pool_\w+", text))

    served = names(cluster.http.get("/metrics").text)
    for path in ("deploy/monitoring/grafana/dashboards/optional/kv-pool.json", "docs/kv-pool.md"):
        assert names((ROOT / path).read_text()) == served != set()


def test_a_prefix_outlives_its_worker_and_stays_with_its_tenant(cluster):
    prompt = random_prompt(200, "outlives")
    published_bytes = cluster.growth("kvbaton_pool_published_bytes_total")
    assert cluster.ask(prompt, cache_salt="ours") == 0
    assert published_bytes() == 12 * BLOCK_BYTES
    cluster.forget()
    clients = store_processes(cluster)[2:]
    os.kill(pid := cluster.pid("prefill-0"), signal.SIGKILL)
    cluster.wait_for_restart("prefill-0", pid)
    assert all(map(has_ended, clients))
    assert cluster.ask([*prompt[:100], 1, 2], cache_salt="ours") == 96
    assert cluster.ask(prompt, cache_salt="ours") == 192
    # The new worker's counters began at zero.
    assert cluster.metric("kvbaton_prefix_hit_tokens_total", source="pool") == 192
    assert cluster.metric("kvbaton_pool_fetched_bytes_total") == 12 * BLOCK_BYTES
    assert cluster.metric("kvbaton_prefix_hit_tokens_total", source="local", role="prefill") == 96
    assert cluster.ask(prompt, cache_salt="theirs") == 0


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


def test_a_corrupt_store_costs_one_recompute(cluster):
    prompt, store = random_prompt(100, "corrupt"), cluster.store()
    failures = cluster.growth("kvbaton_pool_failures_total", cause="corrupt")
    with httpx.Client(base_url=f"http://127.0.0.1:{store['port'] + 1}", trust_env=False) as master:
        older = set(master.get("/get_all_keys").text.split())
        assert cluster.ask(prompt) == 0
        keys = set(master.get("/get_all_keys").text.split()) - older
        places = [master.get("/query_key", params={"key": key}).text for key in keys]
    assert len(places) == 12
    with open(f"/proc/{store['pids'][HOLDER]}/mem", "r+b", 0) as memory:
        for place in places:
            address = int(re.search(r'"buffer_address_?": ?(\d+)', place)[1])
            os.pwrite(memory.fileno(), b"damage", address + 100)
    for cached in (0, 96):
        cluster.forget()
        assert cluster.ask(prompt) == cached
    assert failures() == 1


def test_a_frozen_master_is_skipped_and_loses_nothing(cluster):
    prompt = random_prompt(100, "thawed")
    assert cluster.ask(prompt) == 0
    cluster.forget()
    with paused(cluster.store()["pids"][MASTER]):
        assert cluster.ask(random_prompt(100, "frozen")) == 0
        cluster.until_up(False)
    cluster.until_up()
    assert cluster.ask(prompt) == 96


def test_a_frozen_segment_server_is_replaced(cluster):
    prompt, old = random_prompt(100, "held"), cluster.store()
    assert cluster.ask(prompt) == 0
    cluster.forget()
    os.kill(old["pids"][HOLDER], signal.SIGSTOP)
    assert cluster.ask(prompt) == 0
    skips = cluster.metric("kvbaton_pool_skips_total", reason="down")
    assert cluster.ask(random_prompt(100, "skipped")) == 0
    assert cluster.metric("kvbaton_pool_skips_total", reason="down") == skips + 1
    cluster.until_restarted(old)
    assert f"{HOLDER} froze" in cluster.store()["detail"]


@pytest.mark.parametrize("name", [MASTER, HOLDER])
def test_a_killed_process_is_replaced_and_the_worker_reconnects(cluster, name):
    old = cluster.store()
    os.kill(old["pids"][name], signal.SIGKILL)
    assert cluster.ask(random_prompt(100, f"without {name}")) == 0
    cluster.until_restarted(old)
    assert f"{name} died" in cluster.store()["detail"]
    cluster.check_a_round_trip(name)
    cluster.wait_until_clean()


def test_a_full_store_makes_room_for_newer_prompts(cluster):
    oldest = random_prompt(100, "oldest")
    published_bytes = cluster.growth("kvbaton_pool_published_bytes_total")
    cluster.ask(oldest)
    prompts = (random_prompt(370, seed) for seed in itertools.count())
    eventually(lambda: cluster.tokens(next(prompts), 1) and published_bytes() > 20 << 20, 120)
    assert cluster.settled("kvbaton_pool_up") == 1
    assert cluster.ask(oldest) < 96
    cluster.check_a_round_trip("newest")


def test_draining_restarts_the_store(cluster):
    old = cluster.store()
    cluster.run("drain", "--worker", MASTER)
    new = cluster.store()
    assert (new["state"], new["restarts"]) == ("ready", old["restarts"] + 1)
    assert not set(new["pids"].values()) & set(old["pids"].values())


def test_the_store_and_a_replica_of_two_ranks_outlive_their_supervisor(cluster):
    prompt, before = random_prompt(100, "adopted"), cluster.state()
    assert cluster.ask(prompt) == 0
    cluster.replace_supervisor()
    cluster.forget()
    assert cluster.ask(prompt) == 96
    for key in ("kv_pool", "workers", "routers", "dispatcher"):
        assert cluster.state()[key] == before[key]
    os.kill(before["kv_pool"]["pids"][HOLDER], signal.SIGKILL)
    cluster.until_restarted(before["kv_pool"])


def test_it_serves_on_without_supervisor_and_standby_until_down_cleans_up(cluster, shared_cluster):
    shared_cluster.cache_clear()
    processes = eventually(lambda: len(found := store_processes(cluster)) == 4 and found)
    cluster.end_supervision()
    cluster.check_a_round_trip("unsupervised")
    status = cluster.run("status", check=False)
    assert (status.returncode, "End them with `cluster down" in status.stderr) == (1, True)
    processes[1].suspend()
    cluster.run("down")
    assert all(map(has_ended, processes))
    assert all(map(is_free, cluster.store_ports[:2]))
    assert cluster.leftovers() == []
    assert cluster.run("status", check=False).returncode == 1
