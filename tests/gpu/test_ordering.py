"""The engine on a device that runs behind the host, where a missing wait gives wrong tokens."""

import asyncio
import threading

import pytest
import torch

from engine.backends.base import BackendOptions
from engine.backends.runtime import DeviceMemory, Runtime
from engine.config import KVCacheBudget, TransferSettings, TransportSettings, WorkerSettings
from engine.errors import ConfigError
from engine.protocol.address import Address
from engine.protocol.messages import AttemptId, Capacity, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import KVLocation, Row, SchedulerOutput
from kvtransfer.handoff.copiers import make_copier
from kvtransfer.handoff.links import SlotShape
from kvtransfer.handoff.slots import FrameBytes, FrameSlots
from tests.support.clusters import eventually, free_ports
from tests.support.engine_client import connected_client, generate
from tests.support.lagging import lagging_backend
from tests.support.models import engine_settings, random_prompt
from tests.support.ranks import start_rank
from tests.support.stepping import Stepper

OPTIONS = BackendOptions(torch.float32)
BLOCK_BYTES = 16 * 1536


def settings(tiny, **overrides):
    options = {"capture_sizes": (1, 4), "async_scheduling": True} | overrides
    return engine_settings(tiny, Capacity(32, 16, 6), **options)


def test_overlapped_steps_give_the_right_tokens(tiny, oracle):
    requests = [(random_prompt(3 + 9 * i, 1), 4 + 2 * i) for i in range(6)]
    engine = Stepper(settings(tiny), lagging_backend(OPTIONS))
    assert engine.generate(requests) == [oracle.greedy(*request) for request in requests]


def test_penalties_are_counted_in_the_order_of_the_device(tiny):
    requests = [(random_prompt(3 + 9 * i, 1), 4 + 2 * i) for i in range(8)]
    sampling = {"repetition_penalty": 0.6, "frequency_penalty": 0.5, "temperature": 0.5}
    in_step, lagging = Stepper(settings(tiny, backend="reference")), lagging_backend(OPTIONS)
    expected = in_step.generate(requests, **sampling)
    assert Stepper(settings(tiny), lagging).generate(requests, **sampling) == expected


def test_two_steps_are_queued_at_once_and_a_third_waits_for_its_buffer(tiny, oracle):
    backend = lagging_backend(OPTIONS)
    runner, stream = ModelRunner(settings(tiny), backend), backend.runtime.steps

    def start(token):
        row = Row(AttemptId(""), 0, [token], (token,), True, SamplingParams(1), 0, 1)
        return runner.start(SchedulerOutput.of([row], 16))

    stream.waited_for.clear()
    queued = [start(1), start(2)]
    assert not stream.waited_for.is_set()
    queued += [start(3), start(4)]
    assert [read().token_ids for read in queued] == [oracle.greedy([t], 1) for t in (1, 2, 3, 4)]


@pytest.mark.parametrize("is_complete", [False, True])
@pytest.mark.parametrize("place", ["device", "pinned", "host"])
def test_frames_are_queued_without_a_wait_and_a_flipped_bit_shows(tiny, place, is_complete):
    runner = ModelRunner(settings(tiny), lagging_backend(OPTIONS, is_complete=is_complete))
    runtime = runner.runtime
    worker = WorkerSettings("", "decode", Address("", 0), settings(tiny), TransferSettings(1))
    copier, keys = make_copier(runner, worker), runner.cache.layers[1].keys.normal_()
    extent, before = copier.layout.next_extent([*copier.layout.lanes][1], 0, 32), keys.clone()
    shape = (4 * copier.layout.size_bytes(extent),)
    memory = (runtime.host_tensor if place == "pinned" else Runtime().host_tensor)(
        shape, torch.uint8
    )
    frames = [FrameBytes(data, place) for data in memory.chunk(4)]

    def all_at_once(copy, first_block):
        runtime.side.waited_for.clear()
        blocks = (KVLocation((first_block + i, first_block + 4 + i)) for i in range(4))
        pending = [copy(*each, extent) for each in zip(frames, blocks, strict=True)]
        assert not runtime.side.waited_for.is_set()
        return [wait() for wait in pending]

    sent = all_at_once(copier.pack, 1)
    frames[3].data[77] ^= 1
    received = all_at_once(copier.unpack, 11)
    assert [a == b for a, b in zip(sent, received, strict=True)] == [True, True, True, False]
    assert keys[[11, 12, 13, 15, 16, 17]].equal(before[[1, 2, 3, 5, 6, 7]])
    assert runtime.frame_launches == (8 if is_complete else 0)


@pytest.mark.parametrize("on_device", [False, True])
def test_private_slots_grow_by_a_peer_and_are_pinned_unless_they_are_for_rdma(on_device):
    runtime = lagging_backend(OPTIONS).runtime
    slots = FrameSlots.private(SlotShape(4, 512), runtime, on_device)
    assert slots.take(6, 100).place == ("device" if on_device else "pinned")
    assert list(map(runtime.is_pinned, slots.regions)) == [not on_device] * 2


def test_the_pool_takes_what_the_profiling_run_leaves_of_the_share(tiny):
    def blocks(free):
        memory = DeviceMemory(1000 * BLOCK_BYTES, free * BLOCK_BYTES, held_bytes=100 * BLOCK_BYTES)
        budget = KVCacheBudget(gpu_share=0.5, reserved_bytes=30 * BLOCK_BYTES)
        runner = ModelRunner(settings(tiny, kv_budget=budget), lagging_backend(OPTIONS, memory))
        return runner.capacity.blocks, len(runner.cache.layers[0].keys)

    assert blocks(free=900) == (369, 370)
    with pytest.raises(ConfigError, match=r"gpu_memory_utilization: .* of the GPU is free"):
        blocks(free=300)


def test_a_gpu_that_runs_out_of_memory_at_the_start_names_the_key(tiny, monkeypatch):
    def load_model(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("engine.runner.model_runner.load_model", load_model)
    engine, address = (
        settings(tiny, kv_budget=KVCacheBudget(1, 0)),
        Address("127.0.0.1", free_ports()),
    )
    with pytest.raises(ConfigError, match=r"decode\.gpu_memory_utilization: d's GPU ran out"):
        start_rank(WorkerSettings("d", "decode", address, engine, TransferSettings(1)))


@pytest.fixture(params=[("zmq", False), ("ipc", False), ("ipc", True)], ids=str)
def workers(tiny, monkeypatch, request):
    transport, is_complete = request.param
    monkeypatch.setattr(
        "engine.runner.model_runner.create_backend",
        lambda _, options, *rest: lagging_backend(options, is_complete=is_complete),
    )
    transfer = TransferSettings(1, transport=TransportSettings(transport))
    base, workers = free_ports(), {}
    for port, role in enumerate(["prefill", "decode"], base):
        address = Address("127.0.0.1", port)
        workers[role] = start_rank(WorkerSettings(role, role, address, settings(tiny), transfer))
    threads = [threading.Thread(target=worker.serve, daemon=True) for worker in workers.values()]
    for thread in threads:
        thread.start()
    yield workers
    for worker, thread in zip(workers.values(), threads, strict=True):
        worker.rank.runner.runtime.side.running.set()
        worker.stop()
        thread.join()


def client_for(workers):
    return connected_client(*(worker.settings.address for worker in workers.values()))


def test_prompts_of_one_to_four_chunks_are_packed_only_once_written(workers, oracle):
    prompts = [random_prompt(32 * chunks + by, 0) for chunks in (1, 2, 3, 4) for by in (-1, 0, 1)]

    async def scenario():
        async with client_for(workers) as client:
            return await asyncio.gather(*(generate(client, prompt, 4) for prompt in prompts))

    assert asyncio.run(scenario()) == [oracle.greedy(prompt, 4) for prompt in prompts]
    assert [worker.counters.transfer_failures for worker in workers.values()] == [0, 0]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_cancelled_requests_blocks_stay_held_while_a_copy_names_them(workers, role):
    worker = workers[role]
    side = worker.rank.runner.runtime.side

    async def scenario():
        async with client_for(workers) as client:
            await asyncio.to_thread(eventually, lambda: not worker.report().blocks_held)
            side.running.clear()
            side.waited_for.clear()
            request = asyncio.create_task(generate(client, random_prompt(30, role)))
            await asyncio.to_thread(side.waited_for.wait, 30)
            request.cancel()
            scheduler = worker.core.scheduler
            await asyncio.to_thread(eventually, lambda: not scheduler.running)
            await asyncio.to_thread(eventually, lambda: not scheduler.steps_in_flight)
            assert worker.report().blocks_held == 2
            side.running.set()

    asyncio.run(scenario())
