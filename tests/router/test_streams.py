"""The real router, between stand-in workers and a plain HTTP client."""

import contextlib
import json
import random
import threading

import httpx
import pytest

from benchmarks.stand_in import StandIns, Streams
from engine.address import Address
from engine.models.describe import GenerationDefaults
from router.server import Router
from router.settings import RouterSettings
from tests.support.clusters import free_ports
from tests.support.models import VOCAB, byte_tokenizer

TOKENIZER = byte_tokenizer()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("tokenizer"), free_ports()
    TOKENIZER.save_pretrained(folder)
    address, script = Address("127.0.0.1", base), random.Random(0).choices(range(VOCAB), k=999)
    with contextlib.closing(StandIns(base + 1, script)) as workers:
        model = ("m",), VOCAB, 512, GenerationDefaults(), str(folder)
        router = Router(RouterSettings(address, workers.entries, "zmq", *model, drain_timeout_s=0))
        serving = threading.Thread(target=router.serve)
        serving.start()
        try:
            workers.pass_trial()
            assert router.ready.wait(60)
            yield address, workers
        finally:
            router.stop()
            serving.join()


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
