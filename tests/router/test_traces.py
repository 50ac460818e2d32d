"""The spans that the real router sends to a collector."""

import contextlib
import itertools
import secrets
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from cluster.config.loader import load_config
from cluster.planning.traces import find_collector
from engine.errors import ConfigError
from engine.protocol.messages import Returned
from router.config import Collector, TenantConfig
from tests.support.clusters import eventually
from tests.support.collector import attributes, grpc_receiver, http_receiver
from tests.support.stand_in_router import answered, stand_in_router

PARENT_ID = "00f067aa0ba902b7"
BODY = {"prompt": "a private prompt", "max_tokens": 5, "temperature": 0.5, "seed": 7}


@pytest.fixture(scope="module", autouse=True)
def environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
            patch.delenv(name, raising=False)
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@contextlib.contextmanager
def traced_router(folder, url):
    tenants, key = {"team": TenantConfig("private-key")}, {"x-api-key": "private-key"}
    with (
        stand_in_router(folder, find_collector(url), tenants=tenants) as served,
        httpx.Client(base_url=f"http://{served[0]}", headers=key, trust_env=False) as http,
    ):
        http.timeout = 60
        yield served, http


@pytest.fixture(scope="module", params=[grpc_receiver, http_receiver])
def traced(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    with request.param() as receiver, traced_router(folder, receiver.url) as (served, http):
        yield served, http, receiver


def post(http, trace_id, flags="01", **fields):
    headers = {"traceparent": f"00-{trace_id}-{PARENT_ID}-{flags}", "tracestate": "vendor=1"}
    return http.post("/v1/completions", json=BODY | fields, headers=headers)


def whole_trace(receiver, trace_id):
    eventually(lambda: any(span.name == "llm_request" for span in receiver.spans(trace_id)))
    return receiver.spans(trace_id)


def test_a_resumed_request_continues_its_callers_trace_with_each_attempt(traced):
    served, http, receiver = traced
    workers, trace_id, started_ns = served[1], secrets.token_hex(16), time.time_ns()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(post, http, trace_id)
        workers.admit([7])
        workers.step([7])
        workers._send(workers._decode, Returned(workers.running[7][0].key, "preempted"))
        workers.serve_until(lambda: 7 in workers.running and workers.running[7][0].key.attempt)
        reply = answered(served, reply.result)

    request, *spans = whole_trace(receiver, trace_id)
    assert (request.parent_span_id.hex(), request.trace_state) == (PARENT_ID, "vendor=1")
    assert started_ns < request.start_time_unix_nano < request.end_time_unix_nano < time.time_ns()

    def children(parent):
        own = [span for span in spans if span.parent_span_id == parent.span_id]
        starts = [span.start_time_unix_nano for span in own] + [parent.end_time_unix_nano]
        assert starts == [parent.start_time_unix_nano] + [span.end_time_unix_nano for span in own]
        return own

    stages = children(request)
    assert [span.name for span in stages] == ["preprocess", *["queue", "attempt"] * 2]
    for attempt in stages[2::2]:
        assert [span.name for span in children(attempt)] == ["prefill", "transfer", "decode"]
    route = {"kvbaton.workers": ["prefill-0", "decode-0"]}
    assert [attributes(span) for span in stages[2::2]] == [
        route | {"kvbaton.attempt": 1, "kvbaton.interrupted_by": "preempted"},
        route | {"kvbaton.attempt": 2},
    ]
    given = attributes(request)
    assert given.items() >= {
        ("gen_ai.request.id", reply.headers["x-request-id"]),
        ("gen_ai.request.temperature", 0.5),
        ("gen_ai.usage.prompt_tokens", reply.json()["usage"]["prompt_tokens"]),
        ("gen_ai.usage.completion_tokens", 5),
        ("kvbaton.tenant", "team"),
    }
    assert 0 < given["gen_ai.latency.time_to_first_token"] < given["gen_ai.latency.e2e"]
    assert "private" not in str(receiver.batches)


def test_a_refusal_is_an_error_span_and_an_unsampled_or_broken_parent_does_no_harm(traced):
    served, http, receiver = traced
    unsampled, refused = secrets.token_hex(16), secrets.token_hex(16)
    for trace_id, flags in ((unsampled, "00"), ("not hex", "01")):
        assert answered(served, lambda t=trace_id, f=flags: post(http, t, f)).status_code == 200
    assert post(http, refused, model="a private name").status_code == 404
    [span] = whole_trace(receiver, refused)
    assert (span.status.code, attributes(span)["error.type"]) == (2, "model_not_found")
    assert not receiver.spans(unsampled) and "private" not in str(receiver.batches)


def test_a_collector_that_never_answers_holds_up_no_request(tmp_path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "600")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "8")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "8")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1/traces"
        with traced_router(tmp_path, url) as (served, http):
            for trace_id in itertools.repeat(secrets.token_hex(16), 10):
                assert answered(served, lambda t=trace_id: post(http, t)).status_code == 200
            connection, _ = silent.accept()
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n")
            connection.shutdown(socket.SHUT_WR)
            failed = 'kvbaton_trace_export_failures_total{model_name="m"} 1.0'
            eventually(lambda: failed in http.get("/metrics").text)
            connection.close()


@pytest.mark.parametrize(
    ("endpoint", "variable", "url", "protocol"),
    [
        ("grpc://jaeger:4317", "", "http://jaeger:4317", "grpc"),
        ("jaeger:4317", "", "http://jaeger:4317", "grpc"),
        ("https://jaeger/", "", "https://jaeger", "grpc"),
        ("http://[::1]:4318", "", "http://[::1]:4318/v1/traces", "http/protobuf"),
        ("https://tempo/otlp?a=b", "", "https://tempo/otlp?a=b", "http/protobuf"),
        ("http://tempo:9", "http/protobuf", "http://tempo:9/v1/traces", "http/protobuf"),
        ("http://tempo:4318", "grpc", "http://tempo:4318", "grpc"),
    ],
)
def test_the_endpoint_and_vllms_variable_choose_the_protocol(
    monkeypatch, endpoint, variable, url, protocol
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", variable)
    config = load_config("org/m", [f"otlp_traces_endpoint={endpoint}"])
    assert find_collector(config.otlp_traces_endpoint) == Collector(url, protocol)


def test_a_bad_endpoint_an_unknown_protocol_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(ConfigError, match="otlp_traces_endpoint: expected a URL"):
        load_config("org/m", ["otlp_traces_endpoint=jaeger"])
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc", None)
    with pytest.raises(ConfigError, match=r"pip install 'kvbaton\[otel\]'"):
        find_collector("grpc://jaeger:4317")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(ConfigError, match="expected grpc or http/protobuf"):
        find_collector("grpc://jaeger:4317")
