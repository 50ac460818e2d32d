"""`cluster up` with nothing but the name of a model that embeds, and the OpenAI SDK."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from sentence_transformers import SentenceTransformer

from engine.models.hub import find_model
from tests.support.clusters import Cluster, eventually
from tests.support.collector import attributes, http_receiver
from tests.support.pooling import EMBEDDER

TEXTS = ["A relay race.", "", "Çà et là, 東京 😀", *(f"Lap {n}. " * n for n in range(1, 40))]
TRACE_ID = "12" * 16


@pytest.fixture(scope="module")
def collector():
    with http_receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, collector):
    settings = {
        "router.api_key": "operator-key",
        "router.tenants": {"small": {"api_key": "small-key", "tokens_per_minute": 10}},
        "otlp_traces_endpoint": collector.url,
    }
    home, env = tmp_path_factory.mktemp("pooling"), {"OTEL_BSP_SCHEDULE_DELAY": "100"}
    with Cluster(home, EMBEDDER, settings, env=env).up() as running:
        yield running


@pytest.fixture(scope="module")
def reference(cluster):
    return SentenceTransformer(str(find_model(EMBEDDER, None)), device="cpu")


def embed(client, texts, **options):
    reply = client.embeddings.create(model=EMBEDDER, input=texts, **options)
    return np.array([each.embedding for each in reply.data])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_embeddings_match_sentence_transformers(cluster, reference):
    expected = reference.encode(TEXTS)
    assert_close(embed(cluster.client, TEXTS), expected)
    assert_close(embed(cluster.client, TEXTS[0], encoding_format="float"), expected[:1])
    with ThreadPoolExecutor(8) as clients:
        singly = clients.map(lambda text: embed(cluster.client, text)[0], TEXTS[:8])
        assert_close(list(singly), expected[:8])

    long = "Pass the baton. " * 100
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256 tokens"):
        embed(cluster.client, long)
    cut = embed(cluster.client, long, extra_body={"truncate_prompt_tokens": -1})
    assert_close(cut, reference.encode([long]))


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_an_embedder_ranks_documents_too(cluster, path):
    body = {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}
    assert [each["index"] for each in cluster.http.post(path, json=body).json()["results"]] == [
        1,
        0,
    ]


@pytest.mark.parametrize("path", ["completions", "chat/completions", "responses", "messages"])
def test_a_route_that_generates_says_that_this_model_does_not(cluster, path):
    chat = [{"role": "user", "content": "Hi"}]
    body = {"responses": {"input": "Hi"}, "completions": {"prompt": "Hi"}}.get(path)
    response = cluster.http.post(f"/v1/{path}", json=body or {"messages": chat, "max_tokens": 1})
    assert response.status_code == 400
    assert "does not generate text" in response.json()["error"]["message"]


def test_a_request_is_counted_traced_and_charged_to_its_tenant(cluster, collector):
    client = cluster.client.with_options(api_key="small-key")
    headers = {"traceparent": f"00-{TRACE_ID}-{'34' * 8}-01"}
    usage = client.embeddings.create(model=EMBEDDER, input=TEXTS, extra_headers=headers).usage
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute"):
        embed(client, "One more.")
    assert cluster.metric("kvbaton_tenant_tokens_total", tenant="small") == usage.total_tokens

    eventually(lambda: "llm_request" in [span.name for span in collector.spans(TRACE_ID)])
    request, *stages = collector.spans(TRACE_ID)
    assert attributes(request)["gen_ai.usage.prompt_tokens"] == usage.prompt_tokens
    assert {span.name for span in stages} == {"preprocess", "queue", "attempt", "prefill"}


def test_the_commands_know_that_there_is_no_decode_worker(cluster):
    status = cluster.status()
    assert (status["task"], [w["engine_id"] for w in status["workers"]]) == ("embed", ["prefill-0"])
    assert "/v1/embeddings" in cluster.started.stdout
    assert cluster.http.get("/ready").status_code == 200
    assert cluster.http.get("/dashboard/data").json()["pools"]
    assert "prefill-0 answers in" in cluster.run("doctor", status["name"]).stdout
    assert "only prefill workers" in cluster.run("scale", "--decode", "1", check=False).stderr


def test_a_request_survives_the_death_of_the_dispatcher_and_of_the_only_worker(cluster, reference):
    expected, worker = reference.encode(TEXTS), cluster.pid("prefill-0")
    with ThreadPoolExecutor(1) as client:

        def held_request():
            cluster.wait_until_clean()
            os.kill(worker, signal.SIGSTOP)
            request = client.submit(embed, cluster.client, TEXTS)
            eventually(lambda: cluster.metric("kvbaton_worker_requests"))
            return request

        request = held_request()
        os.kill(cluster.pid("dispatcher"), signal.SIGKILL)
        os.kill(worker, signal.SIGCONT)
        assert_close(request.result(), expected)
        assert cluster.metric("kvbaton_requests_resumed_total", cause="dispatcher_lost")

        request = held_request()
        os.kill(worker, signal.SIGKILL)
        assert_close(request.result(), expected)
        assert cluster.metric("kvbaton_requests_resumed_total", cause="worker_lost")
