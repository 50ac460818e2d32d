"""Other models and other shapes of cluster, each started as a user would."""

import itertools
import json
import os
import re
import signal

import psutil
import pytest

from tests.support import needs
from tests.support.clusters import ROOT, Cluster
from tests.support.models import SMOLLM, Oracle, random_prompt, write_checkpoint

DEPLOY = ROOT / "deploy"


def test_the_shipped_cluster_streams_a_real_answer_to_the_official_client(smollm, tmp_path):
    with Cluster(tmp_path, DEPLOY / "2p1d.yaml").up() as cluster:
        graph_steps = cluster.settled("kvbaton_decode_steps_total", mode="graph")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = cluster.client.chat.completions.create(
            model=SMOLLM, messages=question, temperature=0, stream=True
        )
        choices = [chunk.choices[0] for chunk in stream]
        assert "".join(c.delta.content for c in choices) == "The capital of France is Paris."
        assert choices[-1].finish_reason == "stop"
        steps = cluster.settled("kvbaton_decode_steps_total", mode="graph") - graph_steps
        assert steps == len(choices) - 1
        assert cluster.metric("kvbaton_prefill_tokens_total", role="decode") == 0
        city = {"properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
        reply = cluster.client.chat.completions.create(
            model=SMOLLM,
            messages=[{"role": "user", "content": "What is the weather in Paris?"}],
            tools=[{"type": "function", "function": {"name": "weather", "parameters": city}}],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
        )
        [call] = reply.choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "weather",
            {"city": "Paris"},
        )
        assert cluster.metric("kvbaton_kv_transfer_bytes_total", transport="zmq") > 30 * 23040
        for shown in (cluster.url, "prefill-1", "decode-0", f"curl {cluster.url}/v1/chat"):
            assert shown in cluster.started.stdout
        # Tokenizing is the router's job alone, and it does so without torch.
        raylet = psutil.Process(cluster.status()["workers"][0]["pid"]).parent()
        loaded = [" ".join(m.path for m in p.memory_maps()) for p in raylet.children()]
        assert sorted(
            ("libtorch" in paths, "tokenizers" in paths) for paths in loaded if "zmq" in paths
        ) == [
            (False, True),
            *[(True, False)] * 3,
        ]


def test_the_real_model_in_float32_gives_transformers_tokens(smollm_oracle, tmp_path):
    needs.mooncake()  # The test above takes it over ZMQ.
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
    with Cluster(tmp_path, DEPLOY / "2p1d-mooncake.yaml", settings).up() as cluster:
        for _ in ("cold", "warm"):
            assert cluster.tokens_at_once(requests) == [smollm_oracle.greedy(*r) for r in requests]
        assert cluster.settled("kvbaton_prefix_hit_tokens_total", role="decode") > 0


@pytest.mark.parametrize(
    ("family", "transport", "degrees", "blows"),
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
    family, transport, tp_sizes, blows, tmp_path
):
    needs.ipv6()
    if transport == "mooncake":
        needs.mooncake()
    folder = write_checkpoint(tmp_path / family, family, shard_size="200KB")
    settings = {
        "router.host": "::1",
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
        assert (status["name"], status["url"]) == (family, f"http://[::1]:{cluster.base}")
        for worker, degree in zip(status["workers"], tp_sizes, strict=True):
            assert (worker["host"], worker["rank_pids"][0]) == ("::1", worker["pid"])
            assert len(worker["rank_pids"]) == degree
            for port, pid in enumerate(worker["rank_pids"], worker["kv_port"]):
                assert ("::1", port) in [c.laddr for c in psutil.Process(pid).net_connections()]
        for _ in ("cold", "warm"):
            assert cluster.tokens_at_once(requests) == [oracle.greedy(*r) for r in requests]
        assert cluster.settled("kvbaton_kv_transfer_bytes_total", transport=transport) > 0
        assert cluster.metric("kvbaton_decode_steps_total", mode="eager") == 0

        expected, decode = cluster.tokens([1, 2], 300), status["workers"][1]
        assert expected[:40] == oracle.greedy([1, 2], 40)
        for rank, blow, cause in blows:
            pids, stream = decode["rank_pids"], cluster.stream([1, 2], 300)
            tokens = list(itertools.islice(stream, 3))
            os.kill(pids[rank], blow)
            assert tokens + list(stream) == expected
            decode = cluster.wait_for_restart("decode-0", pids[0])
            assert not any(map(psutil.pid_exists, pids)) and len(decode["rank_pids"]) == 2
            assert cause in decode["detail"]
        assert cluster.metric("kvbaton_requests_resumed_total", cause="worker_lost") == len(blows)
        assert cluster.metric("kvbaton_prefill_tokens_total", role="decode") == 0
        cluster.wait_until_clean()
    assert not any(map(psutil.pid_exists, decode["rank_pids"]))


def test_colocated_behind_an_api_key_with_a_pool_smaller_than_the_context(tiny, oracle, tmp_path):
    settings = {
        "model": tiny,
        "router.api_key": "s3cret",
        "decode.kv_cache_memory_bytes": 160 * 1536,
    }
    with Cluster(tmp_path, DEPLOY / "colocated.yaml", settings).up() as cluster:
        assert "the pool holds 160 tokens" in cluster.started.stderr
        requests = [(random_prompt(size, 0), 30) for size in (66, 98, 130, 1)]
        assert cluster.tokens_at_once(requests) == [oracle.greedy(*r) for r in requests]
        assert cluster.settled("kvbaton_kv_transfer_bytes_total") == 0
        too_long = cluster.http.post(
            "/v1/completions", json={"prompt": [1] * 131, "max_tokens": 30}
        )
        assert too_long.json()["error"]["code"] == "context_length_exceeded"
        fields = {"n": 2, "echo": True, "logprobs": 0, "guided_regex": "[a-f]{4}"}
        for choice in cluster.complete("ab" * 20, 9, **fields)["choices"]:
            assert re.fullmatch("(ab){20}[a-f]{4}", choice["text"])
            assert len(choice["logprobs"]["tokens"]) == 46

        guarded, wrong = (
            ["/v1/models", "/openapi.json", "/tokenize"],
            {"Authorization": "Bearer s3cre"},
        )
        paths = [*guarded, "/health", "/ready", "/metrics", "/dashboard", "/dashboard/data"]
        assert [cluster.http.get(p, headers=wrong).status_code for p in paths] == [401] * 3 + [
            200
        ] * 5
        printed = (
            cluster.started.stdout
            + cluster.run("status", "--json").stdout
            + cluster.run("logs").stdout
        )
        assert "s3cret" not in printed
        cluster.run("chat", "-m", "hi", "--max-tokens", "2")
