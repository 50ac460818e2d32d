"""The engine on a device that runs behind the host, where a missing wait gives wrong tokens."""

import asyncio
import threading

import pytest
import torch

from engine.backends.base import BackendOptions
from engine.backends.runtime import DeviceMemory
from engine.config import KVCacheBudget, TransferSettings, TransportSettings, WorkerSettings
from engine.errors import ConfigError
from engine.protocol.address import Address
from engine.protocol.messages import AttemptId, Capacity, SamplingParams
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import KVLocation, Row, SchedulerOutput
from kvtransfer.handoff.copiers import make_copier
from kvtransfer.handoff.layout import Layout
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


@pytest.mark.parametrize("protocol", ["tcp", "rdma"])
def test_frames_are_on_the_device_for_rdma_and_pinned_otherwise(tiny, protocol):
    runner = ModelRunner(settings(tiny), lagging_backend(OPTIONS))
    transfer = TransferSettings(1, transport=TransportSettings("mooncake", 0, 0, protocol))
    copier = make_copier(runner, WorkerSettings("", "decode", None, settings(tiny), transfer))
    layout, keys = Layout(settings(tiny).model.cache_specs), runner.cache.layers[1].keys.normal_()
    extent, before = layout.next_extent([*layout.lanes][1], 0, 32), keys.clone()
    data = copier.slots[len(copier.slots) + 2, : layout.size_bytes(extent)]
    assert list(map(runner.runtime.is_pinned, copier.slots.regions)) == [protocol == "tcp"] * 2
    checksum = copier.pack(data, KVLocation((5, 3)), extent)
    data[77] ^= 1
    assert not copier.unpack(data, checksum, KVLocation((7, 8)), extent)
    runner.runtime.side.run_until(runner.runtime.side.total)
    assert keys.equal(before)
    data[77] ^= 1
    assert copier.unpack(data, checksum, KVLocation((7, 8)), extent)
    assert keys[[7, 8]].equal(before[[5, 3]])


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


@pytest.fixture
def workers(tiny, monkeypatch):
    monkeypatch.setattr(
        "engine.runner.model_runner.create_backend", lambda _, options: lagging_backend(options)
    )
    base, workers = free_ports(), {}
    for port, role in enumerate(["prefill", "decode"], base):
        address = Address("127.0.0.1", port)
        workers[role] = start_rank(
            WorkerSettings(role, role, address, settings(tiny), TransferSettings(1))
        )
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
