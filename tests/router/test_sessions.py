"""Several real routers and a real dispatcher, which come and go under running requests."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import zmq
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.stand_in import Streams, _post
from engine.errors import ConfigError
from engine.protocol.address import Address
from router.config import ClusterView, TenantConfig
from tests.support.clusters import free_ports
from tests.support.stand_in_router import answered, stand_in_router

COMPLETION = {"prompt": [1, 2], "max_tokens": 6, "return_token_ids": True}


@pytest.fixture
def served(tmp_path):
    with stand_in_router(tmp_path) as served:
        yield served


def with_config(settings, **keys):
    return replace(settings, config=replace(settings.config, **keys))


def second_router(workers):
    """It has a port of its own, so that a test can choose its router."""
    workers.start_router(with_config(workers.settings, port=(port := free_ports())))
    return Address("127.0.0.1", port)


def ask(served, address, path="/v1/completions", body=COMPLETION | {"seed": 1}, **options):
    url = f"http://{address}{path}"
    return answered(served, lambda: httpx.post(url, json=body, timeout=60, **options))


def metric(address, name, **labels):
    text = httpx.get(f"http://{address}/metrics", timeout=60).text
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def token_ids(streams):
    return [
        [token for event in events for token in json.loads(event)["choices"][0]["token_ids"]]
        for events in streams.events()
    ]


def replace_dispatcher(workers):
    workers.stop(workers.dispatcher)
    workers.running.clear()  # A real worker drops its requests when it meets a new dispatcher.
    workers.start_dispatcher()


def test_the_routers_of_a_host_share_its_port(served):
    address, workers = served
    workers.start_router()
    with contextlib.closing(streams := Streams(address, workers, range(1, 41), COMPLETION)):
        shares = [len(router._dispatcher._submissions.live) for router in workers.routers]
        for _ in range(5):
            streams.step()
    assert (sum(shares), 0 in shares) == (40, False)
    assert token_ids(streams) == [workers.answer(seed, 6) for seed in streams.seeds]


def test_streams_go_on_from_their_last_token_under_a_new_dispatcher(served):
    address, workers = served
    with contextlib.closing(streams := Streams(address, workers, [1, 2], COMPLETION)):
        streams.step()
        replace_dispatcher(workers)
        workers.serve_until(lambda: len(workers.running) == 2)
        resumed = [order.record.output_ids for order, _ in workers.running.values()]
        assert resumed == [tuple(workers.answer(seed, 2)) for seed in (1, 2)]
        streams._read(b"\n\n\r\n")  # The prefill worker has given each its next token.
        streams._steps_left -= 1
        for _ in range(3):
            streams.step()
    assert token_ids(streams) == [workers.answer(seed, 6) for seed in (1, 2)]
    assert metric(address, "kvbaton_requests_resumed_total", cause="dispatcher_lost") == 2


def test_a_new_request_waits_for_the_next_dispatcher_but_not_for_ever(served):
    address, workers = served
    workers.stop(workers.dispatcher)
    workers.serve_until(lambda: httpx.get(f"http://{address}/ready").status_code == 503)
    assert httpx.get(f"http://{address}/health").status_code == 200
    with ThreadPoolExecutor() as pool:
        url, body = f"http://{address}/v1/completions", COMPLETION | {"seed": 1}
        waiting = pool.submit(httpx.post, url, json=body, timeout=60)
        workers.serve_until(lambda: workers.routers[0]._dispatcher._submissions.live)
        workers.start_dispatcher()
        reply = answered(served, waiting.result)
    assert reply.json()["choices"][0]["token_ids"] == workers.answer(1, 6)

    workers.reconfigure(with_config(workers.settings, failover_timeout_s=0.1))
    workers.stop(workers.dispatcher)
    refusal = httpx.post(url, json=body, timeout=60)
    assert (refusal.status_code, "did not come back in 0.1 s" in refusal.text) == (503, True)


def test_a_new_dispatcher_ends_the_requests_for_which_no_worker_will_come(served):
    address, workers = served
    with contextlib.closing(streams := Streams(address, workers, [1], COMPLETION)):
        workers.stop(workers.dispatcher)
        workers.running.clear()
        workers.entries = [replace(entry, state="failed") for entry in workers.entries]
        workers.start_dispatcher(passes_canary=False)
        streams._read(b"0\r\n\r\n")
    assert b"No decode worker is available" in streams._received[0][-1]


def test_a_hang_up_is_counted_even_before_the_dispatcher_has_answered(served):
    address, workers = served
    submissions = workers.routers[0]._dispatcher._submissions
    workers.stop(workers.dispatcher)
    with _post(address, COMPLETION):
        workers.serve_until(lambda: submissions.live)
    workers.serve_until(lambda: not submissions.live)
    workers.start_dispatcher()
    assert metric(address, "kvbaton_requests_aborted_total") == 1


def test_every_router_shows_the_requests_of_all_even_of_one_that_has_left(served):
    first, workers = served
    second = second_router(workers)
    request_ids = [ask(served, each).headers["x-request-id"] for each in (first, second, second)]
    for address in (first, second):
        assert metric(address, "vllm:generation_tokens_total") == 18
        assert metric(address, "vllm:time_to_first_token_seconds_count") == 3
        listed = httpx.get(f"http://{address}/dashboard/data").json()["requests"]
        assert [each["id"] for each in listed] == request_ids
    ask(served, second)
    workers.stop(workers.routers[1])
    assert metric(first, "vllm:request_success_total") == 4


def test_a_tenants_limit_counts_its_requests_on_all_routers(served):
    first, workers = served
    tenants = {"default": TenantConfig(max_concurrent_requests=1)}
    second = second_router(workers)
    workers.dispatcher.reconfigure(with_config(workers.settings, tenants=tenants))
    with contextlib.closing(Streams(first, workers, [2], COMPLETION)):
        # The second refusal comes before the body is parsed.
        for body in (COMPLETION, {"prompt": None}):
            refusal = httpx.post(f"http://{second}/v1/completions", json=body)
            assert refusal.json()["error"]["code"] == "tenant_requests_limit"
    assert ask(served, second).status_code == 200
    assert metric(first, "kvbaton_tenant_requests_refused_total") == 2


def test_a_stored_response_is_on_every_router_and_outlives_any_one_process(served):
    first, workers = served
    second = second_router(workers)

    def respond(address, **fields):
        body = {"input": "Hi", "max_output_tokens": 3, "seed": 1} | fields
        return ask(served, address, "/v1/responses", body).json()

    def is_stored(response):
        reply = httpx.get(f"http://{first}/v1/responses/{response['id']}", timeout=60)
        return reply.status_code == 200 and reply.json() == response

    kept, deleted = respond(second), respond(second)
    later = respond(first, previous_response_id=kept["id"])
    assert later["usage"]["input_tokens"] > kept["usage"]["total_tokens"]
    assert httpx.delete(f"http://{first}/v1/responses/{deleted['id']}").status_code == 200
    replace_dispatcher(workers)
    workers.serve_until(lambda: workers.routers[1].update(None).is_open)
    assert list(map(is_stored, (kept, later, deleted))) == [True, True, False]
    workers.stop(workers.routers[1])
    assert respond(first, previous_response_id=later["id"])["status"] == "incomplete"


def test_a_router_that_leaves_finishes_its_streams_and_takes_no_new_connection(served):
    address, workers = served
    [leaving] = workers.routers
    with (
        contextlib.closing(streams := Streams(address, workers, [2], COMPLETION)),
        httpx.Client(base_url=f"http://{address}") as kept_alive,
    ):
        assert "connection" not in kept_alive.get("/health").headers
        staying = workers.start_router()
        leaving.leave()
        workers.serve_until(lambda: "connection" in kept_alive.get("/health").headers)
        with contextlib.closing(Streams(address, workers, range(10, 30), COMPLETION)):
            assert len(staying._dispatcher._submissions.live) == 20
        for _ in range(5):
            streams.step()
    assert token_ids(streams) == [workers.answer(2, 6)]
    workers.serve_until(lambda: workers.has_ended(leaving))


def test_a_closed_model_finishes_its_answers_while_new_requests_get_the_next(served):
    address, workers = served
    [router], old = workers.routers, workers.settings.model
    new = replace(old, names=("next",), version=1)
    with contextlib.closing(streams := Streams(address, workers, [2], COMPLETION)):
        workers.reconfigure(replace(workers.settings, models=(new,)))
        assert router.update(None).model_versions == (0, 1)
        assert [m["id"] for m in httpx.get(f"http://{address}/v1/models").json()["data"]] == [
            "next"
        ]
        # The stand-ins have the old version, so they must not get the new one's request.
        url = f"http://{address}/v1/completions"
        replies = [httpx.post(url, json=COMPLETION | {"model": name}) for name in ("m", "next")]
        assert [reply.status_code for reply in replies] == [404, 503]
        for _ in range(5):
            streams.step()
    assert {json.loads(event)["model"] for event in streams.events()[0]} == {"m"}
    assert token_ids(streams) == [workers.answer(2, 6)]
    workers.serve_until(lambda: router.update(None).model_versions == (1,))

    workers.dispatcher.update(ClusterView([]))
    entries = [replace(each, generation=1, model_version=1) for each in workers.entries]
    workers.dispatcher.update(ClusterView(entries))
    workers.pass_canary()
    assert ask(served, address).json()["model"] == "next"


def test_two_models_of_one_name_share_requests_by_their_workers(served):
    address, workers = served
    old = workers.settings.model
    new = replace(old, names=("next", "m"), version=1)
    workers.reconfigure(replace(workers.settings, models=(old, new)))
    body = COMPLETION | {"model": "m", "seed": 1}
    assert {ask(served, address, body=body).json()["model"] for _ in range(10)} == {"m"}


def test_settings_that_cannot_be_loaded_change_nothing(served, tmp_path):
    address, workers = served
    broken = with_config(workers.settings, api_key="new", ssl_certfile=str(tmp_path / "none.pem"))
    with pytest.raises(ConfigError, match="ssl_certfile"):
        workers.routers[0].reconfigure(broken)
    assert ask(served, address).status_code == 200


def test_bytes_that_are_no_message_leave_the_dispatcher_serving(served):
    address, workers = served
    target = workers.dispatcher.address
    with socket.create_connection((target.host, target.port)) as plain:
        plain.sendall(b"GET / HTTP/1.1\r\n\r\n" * 10)
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.connect(f"tcp://{target}")
        for parts in ([b""], [b"\x08" * 40], [b"a", b"b", b"c"]):
            stranger.send_multipart(parts)
            assert stranger.poll(60_000)
            assert b"Expired" in stranger.recv()
    assert ask(served, address).status_code == 200
