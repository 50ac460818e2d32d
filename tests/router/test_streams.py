"""The real router, between stand-in workers and a plain HTTP client."""

import asyncio
import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import pytest
from msgspec.structs import replace

from benchmarks.stand_in import Streams
from router.api.responses.body import ResponsesBody
from router.config import ClusterView
from router.frontend.tokenizer import Tokenizer
from router.structured.lark import Lark
from tests.support.models import byte_tokenizer
from tests.support.stand_in_router import stand_in_router

TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    with stand_in_router(folder, max_queued_requests=2, failover_timeout_s=60) as served:
        yield served


def test_each_of_many_streams_gets_its_own_tokens_in_order_one_event_a_step(served):
    address, workers = served
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20}
    completion = {"prompt": [1, 2], "max_tokens": 20, "return_token_ids": True}
    chats = Streams(address, workers, range(1, 100), chat)
    completions = Streams(address, workers, range(100, 200), completion)
    with contextlib.closing(chats), contextlib.closing(completions):
        for _ in range(19):
            chats.step()
            completions.step()
    for seed, events in enumerate(chats.events() + completions.events(), 1):
        choices = [json.loads(event)["choices"][0] for event in events]
        expected = workers.answer(seed, 20)
        if seed in chats.seeds:
            text = "".join(choice["delta"]["content"] for choice in choices)
        else:
            text = "".join(choice["text"] for choice in choices)
            assert [choice["token_ids"] for choice in choices] == [[token] for token in expected]
        assert text == TOKENIZER.decode(expected, skip_special_tokens=True)
        assert [choice["finish_reason"] for choice in choices] == [None] * 19 + ["length"]


def test_a_burst_of_steps_loses_no_token(served):
    address, workers = served
    body = {"prompt": [1], "max_tokens": 300, "seed": 1, "return_token_ids": True}
    replies = []
    client = threading.Thread(
        target=lambda: replies.append(httpx.post(f"http://{address}/v1/completions", json=body))
    )
    client.start()
    workers.admit([1])
    for _ in range(299):
        workers.step([1])
    client.join()
    workers.serve_until(lambda: not workers.running)
    assert replies[0].json()["choices"][0]["token_ids"] == workers.answer(1, 300)


def test_a_hang_up_cancels_the_request_on_its_worker(served):
    address, workers = served
    streams = Streams(address, workers, range(1, 9), {"prompt": "a", "max_tokens": 99})
    streams.step()
    streams.close()
    assert not workers.running


def test_a_client_that_stops_reading_is_taken_off_the_workers_and_loses_nothing(served):
    address, workers = served
    body = {"prompt": [1], "max_tokens": 100_000, "seed": 1, "stream": True}
    with httpx.Client(timeout=60, trust_env=False) as client, ThreadPoolExecutor() as pool:
        url, body = f"http://{address}/v1/completions", body | {"return_token_ids": True}
        opening = pool.submit(
            client.send, client.build_request("POST", url, json=body), stream=True
        )
        workers.admit([1])
        response, made = opening.result(), 1
        while 1 in workers.running:  # The sockets' buffers fill first.
            workers.step([1])
            made += 1
        assert made < 99_000

        def read():
            events = (line.removeprefix("data: ") for line in response.iter_lines() if line)
            for event in events:
                tokens.extend(json.loads(event)["choices"][0]["token_ids"])
                if 1 in workers.running and len(tokens) > len(
                    workers.running[1][0].record.output_ids
                ):
                    return

        tokens = []
        reading = pool.submit(read)
        workers.admit([1])
        while not reading.done():
            workers.serve(10)
            if 1 in workers.running:
                workers.step([1])
        reading.result()
        assert tokens == workers.answer(1, len(tokens))
    workers.serve_until(lambda: not workers.running)


def test_beyond_the_queue_requests_get_429_and_those_in_it_wait_for_a_restart(served):
    address, workers = served
    url, body = f"http://{address}/v1/completions", {"prompt": [1], "max_tokens": 2}
    workers.dispatcher.update(
        ClusterView([replace(entry, state="starting") for entry in workers.entries])
    )
    with ThreadPoolExecutor() as pool:
        replies = [
            pool.submit(httpx.post, url, json=body | {"seed": s}, timeout=60) for s in (1, 2, 3)
        ]
        refused = next(as_completed(replies)).result()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        workers.dispatcher.update(ClusterView(list(workers.entries)))
        while not all(reply.done() for reply in replies):
            workers.serve(10)
            workers.step([seed for seed, (_, position) in workers.running.items() if position == 1])
    assert sorted(reply.result().status_code for reply in replies) == [200, 200, 429]
    workers.serve_until(lambda: not workers.running)


@pytest.mark.parametrize(
    ("depth", "message"), [(63, "does not exist"), (64, "nested more"), (10**5, "nested more")]
)
def test_a_body_may_be_nested_64_deep(served, depth, message):
    content = f'{{"model": "other", "prompt": "a", "x": {"[" * depth}{"]" * depth}}}'
    assert message in httpx.post(f"http://{served[0]}/v1/completions", content=content).text


def test_a_body_that_says_it_is_too_large_is_refused_unread(served):
    address, _ = served
    with socket.create_connection((address.host, address.port), 30) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    ("owner", "work", "route", "body"),
    [
        (
            ResponsesBody,
            "base_request",
            "/v1/responses",
            {"input": "a" * 300_000, "model": "other"},
        ),
        (Tokenizer, "names", "/tokenize", {"prompt": "a", "return_token_strs": True}),
        (Tokenizer, "offsets", "/v1/completions", {"prompt": "a", "max_tokens": 0, "echo": True}),
    ],
)
def test_work_that_grows_with_a_request_is_kept_off_the_event_loop(
    served, monkeypatch, owner, work, route, body
):
    address, workers = served
    loops, real = [], getattr(owner, work)

    def watched(*arguments):
        loops.append(asyncio._get_running_loop())
        return real(*arguments)

    monkeypatch.setattr(owner, work, watched)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(httpx.post, f"http://{address}{route}", json=body, timeout=60)
        workers.serve_until(reply.done)
    assert (reply.result().status_code, loops) == (404 if "model" in body else 200, [None])


def test_too_large_a_schema_is_refused_before_it_is_rewritten(served, monkeypatch):
    monkeypatch.delattr(Lark, "json")
    body = {"prompt": "a", "guided_json": {"anyOf": [{}] * 200_000}}
    reply = httpx.post(f"http://{served[0]}/v1/completions", json=body, timeout=60)
    assert reply.json()["error"]["message"] == "`guided_json` is larger than 512 KiB."


def test_cache_hits_are_counted_together_with_their_queries(served, monkeypatch):
    address, workers = served

    def counts():
        lines = httpx.get(f"http://{address}/metrics").text.splitlines()
        return [float(line.split()[1]) for line in lines if line.startswith("vllm:prefix_cache")]

    token = workers._token
    monkeypatch.setattr(workers, "_token", lambda *given: replace(token(*given), cached_tokens=2))
    queries, hits = counts()
    with contextlib.closing(Streams(address, workers, [1], {"prompt": [1, 2, 3], "max_tokens": 9})):
        assert counts() == [queries + 3, hits + 2]
    assert counts() == [queries + 3, hits + 2]


@pytest.fixture
def commenting(tmp_path):
    with stand_in_router(tmp_path, sse_keep_alive_interval=0.01) as served:
        yield served


def test_without_comments_a_stream_that_waits_keeps_its_status(tmp_path):
    options = {"sse_keep_alive_interval": 0, "failover_timeout_s": 0.2}
    with stand_in_router(tmp_path, **options) as (address, workers):
        workers.dispatcher.update(
            ClusterView([replace(entry, state="starting") for entry in workers.entries])
        )
        body = {"prompt": [1], "stream": True}
        assert httpx.post(f"http://{address}/v1/completions", json=body).status_code == 503


@pytest.mark.parametrize("ending", [b'"finish_reason":"length"', b'data: {"error"'])
def test_a_stream_that_waits_gets_comments_and_then_its_answer_or_error(commenting, ending):
    address, workers = commenting
    workers.dispatcher.update(
        ClusterView([replace(entry, state="starting") for entry in workers.entries])
    )
    body = {"prompt": [1], "max_tokens": 1, "stream": True}
    with httpx.stream("POST", f"http://{address}/v1/completions", json=body, timeout=60) as reply:
        pieces = reply.iter_bytes()
        assert next(pieces).startswith(b": keep-alive\n\n")
        state = "failed" if b"error" in ending else "serving"
        workers.dispatcher.update(
            ClusterView([replace(entry, state=state) for entry in workers.entries])
        )
        with ThreadPoolExecutor() as pool:
            workers.serve_until((rest := pool.submit(b"".join, pieces)).done)
    assert ending in rest.result() and rest.result().endswith(b"data: [DONE]\n\n")
