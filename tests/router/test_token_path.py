"""The tokens in the middle of a reply, which reach the client without waking the request's task."""

import asyncio
import contextlib
import json
import logging
import socket
from unittest.mock import Mock

import pytest

from benchmarks.heavy_requests import post
from engine.protocol.messages import AttemptId, Token
from router.api.chunk_writer import ChunkWriter, WriteBatch
from router.api.exchange import Exchange
from router.api.json_pieces import PIECE_BYTES
from router.api.openai.choices import ChoicesEncoder
from router.session.event_queue import EventQueue
from tests.support.clusters import eventually
from tests.support.models import byte_tokenizer
from tests.support.stand_in_router import stand_in_router

DONE = b"data: [DONE]\n\n"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with stand_in_router(tmp_path_factory.mktemp("tokenizer")) as served:
        yield served


@contextlib.contextmanager
def stream(served, seed, **fields):
    """Yields a completion's first HTTP chunk, and an iterator over the others."""
    address, workers = served
    body = {"prompt": [1], "stream": True, "seed": seed, "return_token_ids": True, **fields}
    with socket.create_connection((address.host, address.port), 60) as connection:
        connection.sendall(b"".join(post("/v1/completions", body)))
        workers.admit([seed])
        with connection.makefile("rb") as reply:
            while reply.readline().strip():
                pass
            chunks = iter(lambda: reply.read(int(reply.readline(), 16) + 2)[:-2], b"")
            yield next(chunks), chunks
    workers.serve_until(lambda: seed not in workers.running)


def choices(data):
    events = data.removesuffix(DONE).split(b"\n\n")[:-1]
    return [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]


def token_ids(data):
    return [token_id for choice in choices(data) for token_id in choice["token_ids"]]


def test_tokens_that_arrive_together_share_a_write_and_are_in_the_access_line(served, caplog):
    caplog.set_level(logging.INFO, "router.access")
    _, workers = served
    with stream(served, 1, max_tokens=10) as (first, chunks):
        workers.step([1] * 5)
        middle = next(chunks)
        assert token_ids(middle) == workers.answer(1, 6)[1:]
        workers.step([1] * 4)
        whole = first + middle + b"".join(chunks)
    assert token_ids(whole) == workers.answer(1, 10) and whole.endswith(DONE)
    eventually(lambda: f" 200 {len(whole)} B " in caplog.text)


def test_a_burst_is_written_in_order_and_in_pieces_of_bounded_size(served):
    _, workers = served
    with stream(served, 2, max_tokens=1000) as (first, chunks):
        workers.step([2] * 999)
        pieces = [first, *chunks]
    assert token_ids(b"".join(pieces)) == workers.answer(2, 1000)
    assert 3 < len(pieces) < 20 and max(map(len, pieces)) < PIECE_BYTES + 1000


def test_a_stop_string_within_a_burst_ends_the_stream_there(served):
    _, workers = served
    text = byte_tokenizer().decode(workers.answer(3, 200), skip_special_tokens=True)
    stop = next(each for each in text[50:] if each.isascii() and each not in text[:50])
    with stream(served, 3, max_tokens=300, stop=stop) as (first, chunks):
        workers.step([3] * 199)
        written = choices(first + b"".join(chunks))
        workers.serve_until(lambda: 3 not in workers.running)
    assert "".join(choice["text"] for choice in written) == text.partition(stop)[0]
    assert [choice["finish_reason"] for choice in written[-2:]] == [None, "stop"]


def test_a_fault_in_one_streams_token_ends_only_that_stream(served, monkeypatch):
    _, workers = served
    encode = ChoicesEncoder.stream_delta

    def fail_without_ids(encoder, delta):
        if delta.token.position and not encoder.shows_ids:
            raise RuntimeError("a fault")
        return encode(encoder, delta)

    monkeypatch.setattr(ChoicesEncoder, "stream_delta", fail_without_ids)
    with (
        stream(served, 4, max_tokens=9, return_token_ids=False),
        stream(served, 5, max_tokens=3) as (first, chunks),
    ):
        workers.step([4, 5, 5])
        assert token_ids(first + b"".join(chunks)) == workers.answer(5, 3)
        workers.serve_until(lambda: 4 not in workers.running)


def test_a_token_ends_the_silence_that_a_comment_would_fill(served, monkeypatch):
    _, workers = served
    exchanges, keep_alive = [], Exchange.keep_alive
    monkeypatch.setattr(Exchange, "keep_alive", lambda e: (exchanges.append(e), keep_alive(e)))
    with stream(served, 6, max_tokens=9) as (_, chunks):
        [exchange] = exchanges
        eventually(lambda: exchange._silent_s() > 0)
        exchange._silent_since -= 3600
        workers.step([6])
        next(chunks)
        eventually(lambda: exchange._silent_s() < 3600)


@pytest.mark.parametrize("ending", ["no data", "closed", "closing"])
def test_no_chunk_is_written_that_is_empty_or_too_late(ending):
    async def run():
        transport = Mock(is_closing=lambda: ending == "closing")
        writer = ChunkWriter(transport, WriteBatch())
        writer.add(b"" if ending == "no data" else b"data")
        if ending == "closed":
            writer.close()
        await asyncio.sleep(0)
        assert (transport.write.call_count, writer.sent_bytes) == (0, 0)

    asyncio.run(run())


@pytest.mark.parametrize("take", [lambda token: token, lambda token: 1 / 0])
def test_an_event_may_come_between_a_readers_cancellation_and_its_end(take):
    async def run():
        events = EventQueue(1)
        reading = asyncio.create_task(events.read(take))
        await asyncio.sleep(0)
        reading.cancel()
        events.put(Token(AttemptId("a"), 0, 7))
        with pytest.raises(asyncio.CancelledError):
            await reading

    asyncio.run(run())
