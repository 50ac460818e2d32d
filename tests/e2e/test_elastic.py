"""One elastic cluster on Ray: what it shares, and what moves in it while it serves."""

import itertools
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from engine.backends.cpu.shared_memory import can_share
from tests.support import needs
from tests.support.clusters import ROOT, Cluster, eventually, paused
from tests.support.models import random_prompt

SEEDED = {"temperature": 1, "seed": 3, "repetition_penalty": 1.2}


@pytest.fixture(scope="module")
def cluster(tiny, tmp_path_factory):
    needs.mooncake()
    settings = {
        "model": tiny,
        "elastic": True,
        "slo.itl": "1s",
        "poison_free_blocks": True,
        "kv_transfer.transport": "mooncake",
        "prefill.kv_port": "27400-27599",
        "prefill.max_num_batched_tokens": 32,
        "decode.kv_port": "27600-27799",
        "decode.speculative_config.num_speculative_tokens": 2,
        "decode.cudagraph_capture_sizes": [1, 4, 8],
        "decode.max_num_seqs": 8,
    }
    with Cluster(
        tmp_path_factory.mktemp("home"), ROOT / "deploy/2p1d.yaml", settings
    ).up() as cluster:
        yield cluster
        cluster.wait_until_clean()
    assert cluster.leftovers() == []


def test_the_workers_map_one_copy_of_the_weights(cluster):
    def weight_files(name):
        maps = Path(f"/proc/{cluster.pid(name)}/maps").read_text()
        return frozenset(re.findall(r"(\d+) +/memfd:weights", maps))

    [inodes] = set(map(weight_files, ("prefill-0", "prefill-1", "decode-0")))
    assert len(inodes) == can_share()


@pytest.mark.skipif(len(psutil.Process().cpu_affinity()) < 2, reason="there is no core to lend")
def test_both_roles_borrow_cores_for_a_lone_request(cluster, oracle):
    assert cluster.tokens(prompt := random_prompt(300, "lone"), 40) == oracle.greedy(prompt, 40)
    for role in ("prefill", "decode"):
        eventually(
            lambda role=role: cluster.metric("kvbaton_borrowed_core_seconds_total", role=role)
        )
    assert cluster.metric("kvbaton_offloaded_tokens_total") == 0


def test_decode_takes_prompts_from_prefill_workers_that_are_held_up(cluster, oracle):
    cluster.tokens(random_prompt(300, "timing"), 2)
    cluster.wait_until_clean()
    prompts = [random_prompt(400, f"offload {index}") for index in range(8)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        with paused(cluster.pid("prefill-0")), paused(cluster.pid("prefill-1")):
            answers = [pool.submit(cluster.tokens, prompt, 10) for prompt in prompts]
            eventually(lambda: any(answer.done() for answer in answers))
        assert [each.result() for each in answers] == [oracle.greedy(p, 10) for p in prompts]
    assert cluster.settled("kvbaton_offloaded_tokens_total") >= 400


def test_a_worker_changes_its_role_in_its_process_and_every_answer_stays_right(cluster):
    expected, pid = cluster.tokens([1, 2, 3], 300, **SEEDED), cluster.pid("prefill-1")
    has_switched = threading.Event()

    def keep_asking():
        while not has_switched.is_set():
            assert cluster.tokens([1, 2, 3], 300, **SEEDED) == expected

    def new_decode_worker_serves():
        states = {worker["engine_id"]: worker["state"] for worker in cluster.state()["workers"]}
        is_ready = states == dict.fromkeys(["prefill-0", "decode-0", "decode-1"], "ready")
        return is_ready and cluster.metric("kvbaton_decode_rows_total", engine_id="decode-1") > 300

    with ThreadPoolExecutor(12) as pool:
        clients = [pool.submit(keep_asking) for _ in range(12)]
        try:
            eventually(new_decode_worker_serves, 120)
        finally:
            has_switched.set()
        [client.result() for client in clients]
    decode = cluster.process("decode-1")
    assert (decode["pid"], decode["kv_port"], decode["restarts"]) == (pid, 27700, 0)
    assert cluster.metric("kvbaton_role_switches_total") == 1
    assert cluster.metric("kvbaton_decode_steps_total", engine_id="decode-1", mode="graph") > 0
    assert "decode-1 serves on" in cluster.run("logs", "--worker", "decode-1").stdout

    # It is an ordinary decode worker now, which a restart brings back in that role.
    streams = [cluster.stream([1, 2, 3], 300, **SEEDED) for _ in range(2)]
    begun = [list(itertools.islice(stream, 2)) for stream in streams]
    os.kill(pid, signal.SIGKILL)
    assert [first + list(rest) for first, rest in zip(begun, streams, strict=True)] == [
        expected
    ] * 2
    assert cluster.wait_for_restart("decode-1", pid)["role"] == "decode"
