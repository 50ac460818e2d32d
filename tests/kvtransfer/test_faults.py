"""Real workers as plain processes, the real dispatcher, and a relay on the KV path."""

import asyncio
import contextlib
import socket
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from engine.config import TransferSettings, TransportSettings, WorkerSettings
from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import Capacity, Poll
from tests.support.clusters import eventually, free_ports, is_free
from tests.support.engine_client import connected_client, generate
from tests.support.models import engine_settings, random_prompt
from tests.support.relay import Relay


@pytest.fixture(scope="module", params=["zmq", "ipc"])
def fleet(tiny, tmp_path_factory, request):
    """Prefill listens on `base`, and decode on the next port. Decode has room for one request."""
    base, folder, processes = free_ports(), tmp_path_factory.mktemp("workers"), []
    transfer = TransferSettings(1, 3, TransportSettings(request.param))
    for offset, (role, capacity) in enumerate(
        [("prefill", Capacity(32, 16, 4)), ("decode", Capacity(10, 8, 4))]
    ):
        engine = engine_settings(tiny, capacity, capture_sizes=(1, 2))
        address = Address("127.0.0.1", base + offset)
        settings = WorkerSettings(f"{role}-0", role, address, engine, transfer)
        (folder / role).write_bytes(msgspec.json.encode(settings))
        processes.append(subprocess.Popen([sys.executable, "-P", "-m", role, folder / role]))
    try:
        eventually(lambda: not is_free(base) and not is_free(base + 1), timeout_s=120)
        staging_pid = processes[0].pid if request.param == "ipc" else None
        yield SimpleNamespace(base=base, staging_pid=staging_pid)
    finally:
        for process in processes:
            process.terminate()
        assert [process.wait(30) for process in processes] == [0, 0]


@contextlib.asynccontextmanager
async def behind_relay(fleet):
    relay, listener = Relay(fleet.base, fleet.staging_pid), socket.create_server(("127.0.0.1", 0))
    server = await asyncio.start_server(relay.serve, sock=listener)
    addresses = Address(*listener.getsockname()), Address("127.0.0.1", fleet.base + 1)
    async with connected_client(*addresses) as client:
        yield client, relay
    server.close()


def counted(client, counter, worker="decode-0"):
    return getattr(client.registry.alive[worker].counters, counter)


def test_a_flipped_byte_costs_a_retry_and_no_wrong_token(fleet, oracle):
    async def scenario():
        async with behind_relay(fleet) as (client, relay):
            before, relay.corruptions = counted(client, "transfer_failures"), 1
            prompt = random_prompt(60, "flip")
            assert await generate(client, prompt) == oracle.greedy(prompt, 8)
        assert counted(client, "transfer_failures") == before + 1

    asyncio.run(scenario())


def test_over_a_link_that_always_corrupts_decode_prefills_for_itself(fleet, oracle):
    async def scenario():
        async with behind_relay(fleet) as (client, relay):
            before, relay.corruptions = counted(client, "prefill_tokens"), 1000
            prompt = random_prompt(60, "always")
            assert await generate(client, prompt) == oracle.greedy(prompt, 8)
            relay.corruptions = 0
        assert counted(client, "prefill_tokens") > before

    asyncio.run(scenario())


def test_a_cancelled_requests_late_frames_do_not_reach_the_next_owner_of_its_blocks(fleet, oracle):
    async def scenario():
        async with behind_relay(fleet) as (client, relay):
            for round_ in range(25):
                relay.flowing.clear()
                relay.held.clear()
                cancelled = asyncio.create_task(generate(client, random_prompt(60, -1 - round_)))
                await relay.held.wait()
                cancelled.cancel()
                prompt = random_prompt(60, round_)
                successor = asyncio.create_task(generate(client, prompt))
                await asyncio.sleep(0.02)
                relay.flowing.set()
                assert await successor == oracle.greedy(prompt, 8)

    asyncio.run(scenario())


def test_a_stall_past_the_deadline_is_recomputed(fleet, oracle):
    async def scenario():
        async with behind_relay(fleet) as (client, relay):
            relay.flowing.clear()
            before, prompt = (
                counted(client, "transfer_failures", "prefill-0"),
                random_prompt(60, "stall"),
            )
            answer = asyncio.create_task(generate(client, prompt))
            while counted(client, "transfer_failures", "prefill-0") == before and not answer.done():
                await asyncio.sleep(0.05)
            relay.flowing.set()
            assert await answer == oracle.greedy(prompt, 8)

    asyncio.run(scenario())


def test_malformed_messages_are_counted_and_do_no_harm(fleet, oracle):
    async def scenario():
        async with behind_relay(fleet) as (client, _):
            before = {
                name: counted(client, "rejected_messages", name) for name in client.registry.alive
            }
            with zmq.Context() as context:
                for port in (fleet.base, fleet.base + 1):
                    with context.socket(zmq.DEALER) as stranger:
                        stranger.connect(f"tcp://127.0.0.1:{port}")
                        poll = wire.encode(Poll())
                        for data in (b"", poll[:-1], bytes([poll[0] + 1]) + poll[1:]):
                            stranger.send(data)
            prompt = random_prompt(20, "malformed")
            assert await generate(client, prompt) == oracle.greedy(prompt, 8)
        assert [counted(client, "rejected_messages", n) - old for n, old in before.items()] == [
            3,
            3,
        ]

    asyncio.run(scenario())
