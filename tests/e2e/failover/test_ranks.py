"""Tensor-parallel workers, whose ranks are killed and frozen in the middle of an answer."""

import itertools
import os
import signal

import psutil
import pytest

from tests.support import needs
from tests.support.clusters import SHORT_SILENCE_S, Cluster
from tests.support.models import Oracle, random_prompt, write_checkpoint


@pytest.mark.parametrize(
    ("architecture", "transport", "tp_sizes", "faults"),
    [
        (
            "deepseek_v3",
            "mooncake",
            (2, 2),
            [(1, signal.SIGKILL, "decode-0.1 died")],
        ),
        (
            "qwen3_next",
            "zmq",
            (1, 2),
            [(0, signal.SIGKILL, "decode-0 died"), (1, signal.SIGSTOP, "rank 1 froze")],
        ),
    ],
    ids=["latents", "states"],
)
def test_ranks_over_ipv6_restart_together_and_their_answers_resume(
    architecture, transport, tp_sizes, faults, tmp_path
):
    needs.ipv6()
    if transport == "mooncake":
        needs.mooncake()
    folder = write_checkpoint(tmp_path / architecture, architecture, shard_size="200KB")
    settings = {
        "router.host": "::1",
        "silence_timeout_s": SHORT_SILENCE_S,
        "kv_transfer.transport": transport,
        "poison_free_blocks": True,
        "prefill.tensor_parallel_size": tp_sizes[0],
        "decode.tensor_parallel_size": tp_sizes[1],
        "decode.block_size": 8,
        "decode.cudagraph_capture_sizes": [2, 8],
    }
    oracle = Oracle(folder)
    requests = [(random_prompt(size, 0), 10) for size in (1, 16, 17, 128, 129, 513)]
    with Cluster(tmp_path, folder, settings).up() as cluster:
        status = cluster.status()
        assert (status["name"], status["url"]) == (architecture, f"http://[::1]:{cluster.base}")
        for worker, tp_size in zip(status["workers"], tp_sizes, strict=True):
            assert (worker["host"], worker["rank_pids"][0]) == ("::1", worker["pid"])
            assert len(worker["rank_pids"]) == tp_size
            for port, pid in enumerate(worker["rank_pids"], worker["kv_port"]):
                assert ("::1", port) in [c.laddr for c in psutil.Process(pid).net_connections()]
        for _ in ("cold", "warm"):
            assert cluster.tokens_at_once(requests) == [oracle.greedy(*r) for r in requests]
        assert cluster.settled("kvbaton_kv_transfer_bytes_total", transport=transport) > 0
        assert cluster.metric("kvbaton_decode_steps_total", mode="eager") == 0

        expected, decode = cluster.tokens([1, 2], 300), status["workers"][1]
        assert expected[:40] == oracle.greedy([1, 2], 40)
        for rank, fault, cause in faults:
            pids, stream = decode["rank_pids"], cluster.stream([1, 2], 300)
            tokens = list(itertools.islice(stream, 3))
            os.kill(pids[rank], fault)
            assert tokens + list(stream) == expected
            decode = cluster.wait_for_restart("decode-0", pids[0])
            assert not any(map(psutil.pid_exists, pids)) and len(decode["rank_pids"]) == 2
            assert cause in decode["detail"]
        assert cluster.metric("kvbaton_requests_resumed_total", cause="worker_lost") == len(faults)
        assert cluster.metric("kvbaton_prefill_tokens_total", role="decode") == 0
        cluster.wait_until_clean()
    assert not any(map(psutil.pid_exists, decode["rank_pids"]))
