"""What the real router answers to heavy requests, and what it still takes."""

import contextlib
import json
import logging
import re
import socket

import httpx
import pytest

from benchmarks.heavy_requests import HEAVY_REQUESTS, agents_chat, post, read_outcome, send
from benchmarks.stand_in import Streams
from router import memory
from router.api import exchange
from router.api.openai.chat import ChatAnswer
from router.api.responses.encoder import ResponsesEncoder
from router.api.server import connections
from router.frontend.tokenizer import Tokenizer
from tests.support.clusters import eventually
from tests.support.stand_in_router import answered, stand_in_router

HEALTH = b"GET /health HTTP/1.1\r\n\r\n"
KEY = {"Authorization": "Bearer secret-key"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with stand_in_router(tmp_path_factory.mktemp("tokenizer"), max_connections=40) as served:
        yield served


@pytest.fixture
def connect(served):
    """Returns a function that opens a connection and sends some bytes."""

    def connect(*pieces):
        connection = socket.create_connection((served[0].host, served[0].port), 30)
        stack.enter_context(connection).sendall(b"".join(pieces))
        return connection

    with contextlib.ExitStack() as stack:
        yield connect


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("an endless header", "431 head_size_limit"),
        ("64 MiB of headers", "431 headers_limit"),
        ("16 MiB of arrays", "400 json_nodes_limit"),
        ("arrays just below the limit", "200"),
        ("floats that are slow to read", "200"),
        ("3 million token ids", "400 json_values_limit"),
        ("an echo of half characters", "200"),
        ("a 10 MB text", "400 context_length_exceeded"),
        ("a huge reply", "400 request_size_limit"),
    ],
)
def test_a_heavy_request_is_answered_or_refused_by_name(served, name, outcome):
    request = HEAVY_REQUESTS[name]
    pieces = request.pieces(0)[:20]
    assert answered(served, lambda: send(served[0], request, pieces, 60)) == outcome


def test_an_agents_longest_chat_is_below_every_limit(served):
    body = agents_chat(128_000)
    reply = httpx.post(f"http://{served[0]}/tokenize", json=body, timeout=60)
    assert reply.json()["count"] > 500_000  # This tokenizer has a token for each byte.


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"prompt": "a", "x": int("9" * 401)}, "json_digits_limit"),
        ({"prompt": ["a" * 100_000] * 50}, "request_tokens_limit"),
        ({"prompt": "a" * 40_000, "echo": True, "n": 128}, "request_tokens_limit"),
        ({"messages": [{"role": "user"}], "chat_template_kwargs": {"a": [0] * 140_000}}, None),
    ],
)
def test_other_limits_are_named(connect, body, code):
    path = "/v1/completions" if code else "/v1/chat/completions"
    assert read_outcome(connect(*post(path, body))) == f"400 {code or 'tool_values_limit'}"


def test_a_text_is_tokenized_only_until_it_is_known_not_to_fit(connect, monkeypatch):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda *given: lengths.append(len(given[1])) or encode(*given)
    )
    outcome = read_outcome(connect(*post("/v1/completions", {"prompt": "a" * 1_500_000})))
    assert outcome == "400 context_length_exceeded"
    assert 1 << 17 < sum(lengths) < 150_000


@pytest.mark.parametrize(("extra", "outcome"), [(0, "200"), (1, "431 head_size_limit")])
def test_a_head_may_have_64_kib(connect, extra, outcome):
    start = b"GET /health HTTP/1.1\r\nX: "
    head = start.ljust((64 << 10) - 4 + extra, b"a") + b"\r\n\r\n"
    assert read_outcome(connect(head)) == outcome


@pytest.mark.parametrize(
    ("data", "outcome"),
    [
        (b"\x16\x03\x01 this is TLS", "400 invalid_http"),
        (b"\r\n" * 40_000, "431 head_size_limit"),
        (b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz", "400 invalid_http"),
        (
            b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: "
            + b"a" * 80_000,
            "431 head_size_limit",
        ),
    ],
    ids=["not HTTP", "blank lines", "a broken chunk", "an endless trailer"],
)
def test_what_is_no_request_gets_an_error_in_json(connect, data, outcome):
    assert read_outcome(connect(data)) == outcome


def test_a_body_in_tiny_chunks_and_pipelined_requests_are_answered_in_order(connect):
    body = json.dumps({"prompt": "a" * 30_000}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    first = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks
    last = b"GET /ready HTTP/1.1\r\nConnection: close\r\n\r\n"
    replies = read_all(connect(first, HEALTH * 600, *post("/tokenize", {"prompt": "a"}), last))
    found = re.findall(rb'"count":(\d+)|"status":"(\w+)"', replies)
    assert [b"".join(each) for each in found] == [b"30001", *[b"alive"] * 600, b"2", b"ready"]


def test_slow_heads_and_bodies_time_out_but_a_running_stream_does_not(served, connect, monkeypatch):
    with contextlib.closing(Streams(*served, [1], {"prompt": [1], "max_tokens": 2})) as stream:
        monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 0.3)
        monkeypatch.setattr(exchange, "BODY_TIMEOUT_S", 0.3)
        silent, slow_head = connect(), connect(HEALTH[:-2])
        slow_body = connect(*post("/v1/completions", b"{", missing_bytes=1))
        assert read_outcome(slow_head) == "408 head_time_limit"
        assert read_all(silent) == b""
        assert b"body_time_limit" in read_all(slow_body)  # The connection is closed too.
        stream.step()
    assert len(stream.events()[0]) == 2


def test_silent_connections_make_room_and_busy_ones_do_not(served, connect):
    silent = [connect() for _ in range(60)]
    assert read_outcome(connect(HEALTH)) == "200"
    assert read_outcome(silent[0]) == "429 connections_limit"
    for connection in silent:
        connection.close()
    body = {"prompt": [1], "max_tokens": 2}
    with contextlib.closing(Streams(*served, range(1, 41), body)) as streams:
        assert read_outcome(connect()) == "429 connections_limit"
        streams.step()
    assert all(len(events) == 2 for events in streams.events())


def test_unfinished_heads_share_a_limit(connect, monkeypatch):
    monkeypatch.setattr(connections, "MAX_BUFFERED_BYTES", 100_000)
    heads = [connect(HEALTH[:-2], b"X: ", b"a" * 60_000) for _ in range(2)]
    for head in heads:
        head.settimeout(1)
    assert sorted(map(read_outcome, heads)) == ["429 head_memory_limit", "open"]


def test_unfinished_uploads_are_refused_and_then_give_way(served, connect, monkeypatch):
    monkeypatch.setattr(memory, "_STALLED_AFTER_S", 3600)
    head = post("/v1/completions", b"", 16 << 20)[0].replace(b"Host: a", b"Expect: 100-continue")
    uploads = []
    while (upload := connect(head)).recv(12) == b"HTTP/1.1 100":
        uploads.append(upload)
        upload.recv(13)
    assert len(uploads) == 14
    assert upload.recv(999).startswith(b" Too Many Requests")
    assert read_outcome(connect(*post("/tokenize", {"prompt": "a" * 100_000}))) == "200"
    monkeypatch.setattr(memory, "_STALLED_AFTER_S", 0)
    assert connect(head).recv(12) == b"HTTP/1.1 100"
    assert read_outcome(uploads[0]) == "429 request_memory_limit"


def test_a_reply_is_limited_as_it_grows_and_an_unread_stream_too(tmp_path, monkeypatch):
    with stand_in_router(tmp_path, request_memory=1 << 20) as served:
        address, workers = served
        # The choices share one copy of their prompt, or they would not fit.
        url, body = f"http://{address}/v1/completions", {"prompt": "a" * 10_000, "n": 20}
        body |= {"echo": True, "return_token_ids": True, "max_tokens": 1}
        reply = answered(served, lambda: httpx.post(url, json=body, timeout=60)).json()
        assert [len(choice["prompt_token_ids"]) for choice in reply["choices"]] == [10_001] * 20
        assert all(choice["text"].startswith(body["prompt"]) for choice in reply["choices"])

        monkeypatch.setattr(ChatAnswer, "add", lambda *given: 100_000)
        url, body = f"http://{address}/v1/chat/completions", {"messages": [{"role": "user"}]}
        reply = answered(served, lambda: httpx.post(url, json=body, timeout=60))
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "request_size_limit")

        # A response's stream ends with the whole reply, so it grows as well.
        monkeypatch.setattr(ResponsesEncoder, "token_bytes", 100_000)
        url, body = f"http://{address}/v1/responses", {"input": "a", "stream": True}
        reply = answered(served, lambda: httpx.post(url, json=body, timeout=60))
        assert "request_size_limit" in reply.text and "response.failed" in reply.text

        with socket.socket() as unread:
            unread.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            unread.connect((address.host, address.port))
            body = {"prompt": [1], "max_tokens": 100_000, "stream": True, "seed": 1}
            unread.sendall(b"".join(post("/v1/completions", body)))
            workers.admit([1])
            while workers.running:
                workers.step([1])
            unread.settimeout(30)
            with contextlib.suppress(ConnectionError):
                assert not read_all(unread).endswith(b"0\r\n\r\n")


def test_every_request_has_an_access_line_with_no_prompt_or_key(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with stand_in_router(tmp_path, api_key="secret-key") as served:
        url, body = f"http://{served[0]}/v1/completions", {"prompt": "private", "max_tokens": 1}

        def ask(caller_id, **options):
            headers = KEY | {"X-Request-Id": caller_id} | options.pop("headers", {})
            options = {"json": body, "headers": headers, "timeout": 60} | options
            return answered(served, lambda: httpx.post(f"{url}?key=secret-key", **options))

        whole = ask("mine-1")
        streamed = ask("not an id", json=body | {"stream": True})
        refused = ask("mine-2", headers={"Authorization": "Bearer secret-guess"})
        too_long = ask("mine-3", headers={"Cookie": "secret" * 20_000})

    def lines():
        return [each.message for each in caplog.records if each.name == "router.access"]

    eventually(lambda: len(lines()) == 4)
    own_id = streamed.headers["x-request-id"]
    assert streamed.text.startswith(f'data: {{"id":"cmpl-{own_id}"')
    endings = [" caller_id=mine-1", "", " error=invalid_api_key caller_id=mine-2"]
    endings.append(" error=head_size_limit caller_id=mine-3")
    for line, reply, end in zip(
        lines(), (whole, streamed, refused, too_long), endings, strict=True
    ):
        start = r'request [0-9a-f]{32} 127\.0\.0\.1:\d+ "POST /v1/completions"'
        assert re.fullmatch(rf"{start} {reply.status_code} {len(reply.content)} B \S+ s{end}", line)
        assert reply.headers["x-request-id"] in line
    ours = "".join(each.message for each in caplog.records if not each.name.startswith("httpx"))
    assert "secret" not in ours and "private" not in ours
