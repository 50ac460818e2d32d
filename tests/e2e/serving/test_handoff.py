"""Greedy float32 tokens through 2P1D equal transformers', with free blocks poisoned."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import needs
from tests.support.clusters import ROOT, eventually, paused
from tests.support.models import random_prompt
from tests.support.plain import PlainCluster

pytestmark = pytest.mark.runs_on("ipc", "mooncake")

TOKEN_BYTES = 1536
# These sizes lie around both block sizes, and around one to four chunks.
SIZES = [1, 2, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 95, 96, 97, 127, 128, 129]


def assert_greedy(oracle, requests, answers):
    """Checks each answer in one forward pass, which is much quicker than generating it."""
    for (prompt, count), answer in zip(requests, answers, strict=True):
        assert answer == oracle.logits(prompt + answer[:-1])[-count:].argmax(1).tolist()
        assert len(answer) == count


@pytest.mark.parametrize("size", SIZES)
def test_cold_warm_and_part_warm_prompts(cluster, oracle, size):
    prompt, cached = random_prompt(size, "edge"), []
    for _ in range(3):
        reply = cluster.complete(prompt, 12)
        assert reply["choices"][0]["token_ids"] == oracle.greedy(prompt, 12)
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    on_prefill, on_decode = (size - 1) // 16 * 16, (size - 1) // 8 * 8
    warm = on_decode if cluster.decode_finishes and on_decode >= 0.75 * size else on_prefill
    assert cached == [0, warm, warm]
    for other in (prompt + random_prompt(9, size), prompt[: size // 2] + random_prompt(5, size)):
        assert cluster.tokens(other, 12) == oracle.greedy(other, 12)


def test_only_what_decode_lacks_is_sent_and_decode_computes_none_of_it(cluster):
    def moved():
        return cluster.settled("kvbaton_kv_transfer_bytes_total", transport=cluster.transport)

    prompt, before = random_prompt(100, "bytes"), moved()
    cluster.tokens(prompt, 1)
    assert moved() == before
    cluster.tokens(prompt, 2)
    assert moved() - before == 100 * TOKEN_BYTES
    computed = cluster.metric("kvbaton_prefill_tokens_total", role="decode")
    cluster.tokens(prompt + random_prompt(50, "more"), 2)
    assert moved() - before == 154 * TOKEN_BYTES
    assert cluster.metric("kvbaton_prefill_tokens_total", role="decode") == computed


def test_a_batch_shrinks_from_above_the_largest_bucket(cluster, oracle):
    def steps():
        name = "kvbaton_decode_steps_total"
        return [cluster.settled(name, mode="graph"), cluster.metric(name, mode="eager")]

    before = steps()
    cluster.tokens([1], 10)
    assert steps() == [before[0] + 9, before[1]]
    requests = [(random_prompt(2, i), 40 + 2 * i) for i in range(24)]

    def outgrows_the_buckets():
        """On a busy machine, early answers can end before nine requests have joined."""
        with ThreadPoolExecutor(1) as pool, paused(cluster.pid("decode-0")):
            answers = pool.submit(cluster.tokens_at_once, requests)
            eventually(lambda: cluster.metric("vllm:num_requests_running") == len(requests))
        assert_greedy(oracle, requests, answers.result())
        graph, eager = steps()
        assert graph > before[0] + 9
        return eager > before[1]

    eventually(outgrows_the_buckets)


def test_preempted_requests_resume_with_the_same_tokens(cluster, oracle):
    before = cluster.settled("kvbaton_preemptions_total")
    requests = [(random_prompt(30, i), 300) for i in range(6)]
    assert_greedy(oracle, requests, cluster.tokens_at_once(requests))
    assert cluster.settled("kvbaton_preemptions_total") > before


def test_a_seed_gives_one_answer_alone_in_a_crowd_and_through_preemption(cluster):
    requests = [(random_prompt(30, i), 300) for i in range(6)]
    sampling = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "seed": 7}
    alone = [cluster.tokens(*request, **sampling) for request in requests]
    assert cluster.tokens_at_once(requests, **sampling) == alone
    assert cluster.tokens(*requests[0], **sampling | {"seed": 8}) != alone[0]
    assert len({tuple(cluster.tokens([1], 20, temperature=1)) for _ in range(3)}) == 3


def test_the_longest_request_fits(cluster, oracle):
    prompt = random_prompt(510, 0)
    assert cluster.tokens(prompt, 2) == oracle.greedy(prompt, 2)


def test_a_cache_salt_keeps_prefixes_apart(cluster):
    prompt = random_prompt(40, "salt")
    usages = [cluster.complete(prompt, 2, cache_salt=salt)["usage"] for salt in "aaab"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32, 32, 0]


def test_each_worker_listens_within_its_own_share_of_the_ports(cluster):
    for name, offset in (("prefill-0", 10), ("prefill-1", 40), ("decode-0", 70)):
        sockets = psutil.Process(cluster.pid(name)).net_connections()
        ports = {s.laddr.port - cluster.base for s in sockets if s.status == psutil.CONN_LISTEN}
        assert len(ports) == (3 if cluster.transport == "mooncake" else 1)
        assert offset in ports and ports <= set(range(offset, offset + 30))


def test_the_real_model_in_float32_gives_transformers_tokens(smollm_oracle, tmp_path):
    needs.mooncake()  # tests/e2e/test_shipped.py takes this model over IPC.
    settings = {
        "dtype": "float32",
        "poison_free_blocks": True,
        "prefill.replicas": 1,
        "prefill.max_num_batched_tokens": 64,
    }
    requests = [
        (random_prompt(size, "real", 49152), 12 - i)
        for i, size in enumerate([15, 16, 17, 63, 64, 65, 129])
    ]
    with PlainCluster(tmp_path, ROOT / "deploy/2p1d-mooncake.yaml", settings).up() as cluster:
        cold = cluster.tokens_at_once(requests)
        assert_greedy(smollm_oracle, requests, cold)
        assert cluster.tokens_at_once(requests) == cold
        assert cluster.settled("kvbaton_prefix_hit_tokens_total", role="decode") > 0
