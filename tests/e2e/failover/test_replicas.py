"""DP 2 x TP 2 prefill and DP 4 decode with divided experts, on one host and across two.

A start costs many seconds, so the two clusters share the faults between them. Each kind of rank is
killed in one and frozen in the other.
"""

import contextlib
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import needs
from tests.support.clusters import COMMAND, SHORT_SILENCE_S, Cluster, eventually
from tests.support.drafters import add_mtp
from tests.support.hosts import two_hosts, up_with_join
from tests.support.models import Oracle, in_block_fp8, random_prompt, write_checkpoint

pytestmark = pytest.mark.timeout(600)  # Each test starts 20 ranks, counting the restarts.
SETTINGS = {
    "dtype": "float32",
    "silence_timeout_s": SHORT_SILENCE_S,
    "poison_free_blocks": True,
    "prefill.data_parallel_size": 2,
    "prefill.tensor_parallel_size": 2,
    "prefill.enable_expert_parallel": True,
    "prefill.kv_cache_memory_bytes": "4MiB",
    "decode.data_parallel_size": 4,
    "decode.enable_expert_parallel": True,
    "decode.kv_cache_memory_bytes": "4MiB",
    "decode.cudagraph_capture_sizes": [2, 8],
}
REQUESTS = [(random_prompt(size, "replicas"), 8) for size in (1, 16, 17, 40, 129, 300)]
LONG_ANSWER = [1, 2], 60


def check_the_tokens(cluster, oracle):
    assert cluster.tokens_at_once(REQUESTS) == [oracle.greedy(*each) for each in REQUESTS]
    assert cluster.settled("kvbaton_prefill_tokens_total", role="decode") == 0
    assert cluster.metric("kvbaton_decode_steps_total", mode="eager") == 0
    assert cluster.metric("kvbaton_worker_up") == 2 + 4


@contextlib.contextmanager
def restarting(cluster, name, cause):
    """Yields the pids of a replica's ranks. All of them must then give way to new ones."""
    pids = cluster.process(name)["rank_pids"]
    yield pids
    replica = cluster.wait_for_restart(name, pids[0])
    assert not any(map(psutil.pid_exists, pids)) and len(replica["rank_pids"]) == 4
    assert any(each in replica["detail"] for each in cause.split("|")), replica["detail"]


def check_a_decode_fault(cluster, oracle, rank, fault, cause):
    resumed = cluster.metric("kvbaton_requests_resumed_total", cause="worker_lost")
    with restarting(cluster, "decode-0", cause) as pids:
        stream = cluster.stream(*LONG_ANSWER)
        tokens = list(itertools.islice(stream, 4))
        os.kill(pids[rank], fault)
        assert tokens + list(stream) == oracle.greedy(*LONG_ANSWER)
    assert cluster.metric("kvbaton_requests_resumed_total", cause="worker_lost") == resumed + 1


def check_a_prefill_fault(cluster, oracle, rank, fault, cause):
    """The rank is held still first, so that the prompt is stuck in the replica when it fails."""
    request = random_prompt(50, cause), 8
    with restarting(cluster, "prefill-0", cause) as pids, ThreadPoolExecutor() as pool:
        os.kill(pids[rank], signal.SIGSTOP)
        answer = pool.submit(cluster.tokens, *request)
        eventually(lambda: cluster.metric("vllm:num_requests_running"))
        os.kill(pids[rank], fault)
        assert answer.result() == oracle.greedy(*request)


def test_quantised_latents_with_mtp_on_one_host(tmp_path):
    needs.mooncake()
    plain = write_checkpoint(tmp_path / "plain", "deepseek_v3")
    add_mtp(plain, tmp_path / "mtp", "deepseek_v3")
    folder, exact = in_block_fp8(plain, tmp_path / "fp8")
    mtp = {"method": "deepseek_mtp", "num_speculative_tokens": 1}
    settings = {"prefill.speculative_config": mtp, "decode.speculative_config": mtp}
    cluster = Cluster(tmp_path, folder, SETTINGS | settings | {"kv_transfer.transport": "mooncake"})
    cluster.arguments += ["--set", f"prefill.kv_port={cluster.base + 1}-{cluster.base + 44}"]
    cluster.arguments += ["--set", f"decode.kv_port={cluster.base + 45}-{cluster.base + 99}"]
    oracle = Oracle(exact)
    with cluster.up():
        prefill, decode = cluster.status()["workers"]
        assert [group["engine_id"] for group in prefill["groups"]] == [
            "prefill-0-dp0",
            "prefill-0-dp1",
        ]
        assert [group["pid"] for group in prefill["groups"]] == prefill["rank_pids"][::2]
        assert [group["pid"] for group in decode["groups"]] == decode["rank_pids"]
        assert "DP 2 x TP 2" in cluster.started.stdout
        check_the_tokens(cluster, oracle)
        logs = cluster.run("logs", "--worker", "prefill-0").stdout
        assert "prefill-0-dp1.1 |" in logs and "decode-0-dp0 |" not in logs

        check_a_decode_fault(cluster, oracle, 0, signal.SIGKILL, "decode-0-dp0 died")
        check_a_decode_fault(cluster, oracle, 2, signal.SIGSTOP, "dp2 froze|group 2 was silent")
        check_a_prefill_fault(cluster, oracle, 3, signal.SIGSTOP, "dp1 failed: its rank 1 froze")
        cluster.wait_until_clean()
    assert cluster.leftovers() == []


def test_grouped_queries_with_eplb_across_two_hosts(tmp_path):
    folder = write_checkpoint(tmp_path / "model", "qwen3_moe")
    oracle, token = Oracle(folder), {"KVBATON_JOIN_TOKEN": "the test's own token"}
    (tmp_path / "other").mkdir()
    with two_hosts() as (head, other), head.entered(), contextlib.ExitStack() as stack:
        settings = SETTINGS | {"ray.host": head.address, "kv_transfer.transport": "zmq"}
        # The other host has resources for only half of a prefill group, so that group is split.
        settings |= {"prefill.resources.p": 2, "decode.resources.d": 1}
        settings["decode.enable_eplb"] = True
        settings["decode.eplb_config"] = {"step_interval": 20, "num_redundant_experts": 4}
        settings |= {"ray.resources": {"p": 3, "d": 2}}
        cluster = Cluster(tmp_path, folder, settings, env=token)
        node = Cluster(tmp_path / "other", "", command=[*other.prefix, COMMAND], env=token)
        stack.callback(node.run, "down")
        stack.callback(cluster.run, "down")
        joined = up_with_join(cluster, head, node, "--resources", "p=1", "--resources", "d=2")
        stack.enter_context(cluster.connected())

        prefill, decode = cluster.status()["workers"]
        assert prefill["rank_hosts"] == [head.address] * 3 + [other.address]
        assert decode["rank_hosts"] == [head.address] * 2 + [other.address] * 2
        assert {prefill["rank_pids"][3], *decode["rank_pids"][2:]} <= other.pids()
        listening = [c.laddr for c in psutil.Process(prefill["pid"]).net_connections()]
        assert (head.address, prefill["kv_port"] + 3) in listening  # The ranks met there.
        check_the_tokens(cluster, oracle)

        check_a_decode_fault(cluster, oracle, 0, signal.SIGSTOP, "dp0 froze|group 0 was silent")
        check_a_decode_fault(cluster, oracle, 3, signal.SIGKILL, "decode-0-dp3 died")
        # A restarted worker has no such sample until it has reported on its experts.
        name = "kvbaton_expert_rebalances_total"
        eventually(lambda: any(each.name == name and each.value for each in cluster.samples()))
        check_a_prefill_fault(cluster, oracle, 3, signal.SIGKILL, "prefill-0-dp1.1 died")
        cluster.wait_until_clean()
        cluster.run("down")
        assert "has left" in joined.communicate(timeout=60)[0]
        assert other.pids() == set()
