"""Blocks through the real Mooncake store: each kind of cache and backend, and bad values."""

import asyncio
import contextlib
import os
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
from msgspec.structs import replace

from engine.backends.base import BackendOptions
from engine.config import Shard, TransferSettings, WorkerSettings
from engine.models.spec import LoraSpec
from engine.protocol.address import Address
from engine.protocol.kv_store import StoreAccess
from engine.protocol.messages import Capacity
from engine.runner.model_runner import ModelRunner
from engine.scheduling.output import KVLocation
from kvtransfer.store.block_copier import BlockCopier
from kvtransfer.store.client_handle import ClientHandle
from kvtransfer.store.layout import StoreLayout
from kvtransfer.store.master import MasterSettings
from kvtransfer.store.mooncake import StoreSettings
from kvtransfer.store.ops import Find, Get, Outcome, Probe, Put, Remove
from kvtransfer.store.spawn import spawn
from tests.support import needs
from tests.support.adapters import found, peft_oracle, write_adapter
from tests.support.clusters import eventually, free_ports, is_free, paused
from tests.support.engine_client import connected_client, generate
from tests.support.lagging import lagging_backend
from tests.support.models import engine_settings, random_prompt
from tests.support.ranks import workers_of

BLOCK = 4
SIZE_BYTES = 17_000_001


class Pool:
    def __init__(self, stack):
        self.base = base = free_ports()
        self.master = Address("127.0.0.1", base)
        self._start(stack, "master", MasterSettings(self.master, self.master.shifted(1)))
        eventually(lambda: not is_free(base))
        memory = StoreSettings(self.master, "127.0.0.1", base + 2, base + 19, SIZE_BYTES)
        self.segment_server, link = self._start(stack, "segment_server", memory)
        link.recv_bytes()

    def settings(self, engine, timeout_s=10, secret=""):
        access = StoreAccess(SIZE_BYTES, self.master, self.base + 20, self.base + 39, timeout_s)
        return WorkerSettings(
            "", "prefill", None, engine, TransferSettings(0), secret, kv_pool=access
        )

    def _start(self, stack, module, settings):
        process, link = spawn(f"kvtransfer.store.{module}", settings)
        for undo in (link.close, process.wait, process.kill):
            stack.callback(undo)
        return process, link


@pytest.fixture
def pool():
    """One for each test: a pool that was full may still evict the next value that it is given."""
    needs.mooncake()
    with contextlib.ExitStack() as stack:
        yield Pool(stack)


def engine_of(folder, **options):
    return engine_settings(folder, Capacity(8, BLOCK, 2), **options)


def link_to(settings):
    return contextlib.closing(ClientHandle(settings, StoreLayout(settings)))


def new_hashes(count):
    return [os.urandom(32) for _ in range(count)]


@pytest.mark.parametrize(
    ("architecture", "backend", "has_fp8_cache"),
    [
        ("deepseek_v3", "cpu", False),
        ("llama", "triton", False),
        ("llama", "lagging", False),
        ("deepseek_v3", "triton", True),
        ("llama", "cpu", True),
    ],
)
def test_a_value_is_one_whole_block_whatever_it_was_put_with(
    pool, checkpoint, architecture, backend, has_fp8_cache
):
    is_lagging = backend == "lagging"
    engine = engine_of(
        checkpoint(architecture)[0],
        backend="reference" if is_lagging else backend,
        has_fp8_cache=has_fp8_cache,
    )
    runner = ModelRunner(
        engine, lagging_backend(BackendOptions(torch.float32)) if is_lagging else None
    )
    shape = StoreLayout(settings := pool.settings(engine))

    def kv_of(*blocks, becomes=None):
        frame = torch.empty(len(blocks) * shape.part_bytes // 4) if becomes is None else becomes
        copy = runner.cache.pack if becomes is None else runner.cache.unpack
        copy(
            frame.view(torch.uint8),
            KVLocation(blocks),
            range(3),
            range(BLOCK * len(blocks)),
        )
        runner.runtime.record_event()()
        return frame

    kv_of(*range(1, 9), becomes=torch.randn(8 * shape.part_bytes // 4))
    hashes, untouched = new_hashes(3), kv_of(4, 6, 8)
    with link_to(settings) as link:
        copier = BlockCopier(runner, engine, shape, link.buffer)
        copier.copy_out((3, 1, 2))
        assert link.call(Put(hashes)) == Outcome()
        assert link.call(Get(hashes[:0:-1])) == Outcome()
        copier.copy_in((7, 5))
    assert kv_of(7, 5).equal(kv_of(2, 1)) and kv_of(4, 6, 8).equal(untouched)


@pytest.mark.parametrize(
    ("architecture", "tp_size"), [("qwen3_next", 2), ("mamba2", 1), ("gemma2", 1), ("mistral", 1)]
)
def test_new_workers_go_on_from_a_stored_checkpoint(
    pool, checkpoint, tmp_path, architecture, tp_size
):
    folder, oracle = checkpoint(architecture)
    access = replace(pool.settings(None).kv_pool, always_fetch=True)
    first = random_prompt(150, 0)

    def tokens_fetched_for(prompt):
        async def ask():
            async with connected_client(*(each[0].settings.address for each in workers)) as client:
                return await generate(client, prompt)

        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        with workers_of(folder, (tp_size, 1), scratch, kv_pool=access) as workers:
            assert asyncio.run(ask()) == oracle.greedy(prompt, 8)
            counters = workers[0][0].counters.kv_store
            eventually(lambda: not counters.pending_blocks)
        assert not any(counters.failures.values())
        return counters.hit_tokens

    assert tokens_fetched_for(first) == 0
    assert tokens_fetched_for(first + random_prompt(20, 1)) == 144


def test_only_the_same_adapter_fetches_an_adapters_blocks(pool, tiny, oracle, tmp_path):
    access = replace(pool.settings(None).kv_pool, always_fetch=True)
    folder, prompt = write_adapter(tmp_path / "adapter", tiny), random_prompt(70, 0)
    adapted = found(folder, engine_of(tiny).model), peft_oracle(tiny, folder)

    def tokens_fetched_for(*askers):
        async def ask():
            async with connected_client(*(each[0].settings.address for each in workers)) as client:
                for adapter, each in askers:
                    assert await generate(client, prompt, 8, adapter) == each.greedy(prompt, 8)

        scratch = Path(tempfile.mkdtemp(dir=tmp_path))
        with workers_of(tiny, (1, 1), scratch, kv_pool=access, lora=LoraSpec(1, 16)) as workers:
            asyncio.run(ask())
            counters = workers[0][0].counters.kv_store
            eventually(lambda: not counters.pending_blocks)
        return counters.hit_tokens

    assert tokens_fetched_for(adapted) == 0
    assert tokens_fetched_for((None, oracle), adapted) == 64


def test_values_are_apart_by_all_that_changes_their_bytes(pool, tiny):
    hashes = new_hashes(2)
    with link_to(pool.settings(engine_of(tiny))) as link:
        assert link.call(Put(hashes[:1])) == Outcome()
        assert link.call(Find(hashes)) == link.call(Get(hashes)) == Outcome((1,))
        with link_to(pool.settings(engine_of(tiny, backend="reference"))) as other:
            assert other.call(Find(hashes)) == Outcome((0, 1))
        with link_to(replace(pool.settings(engine_of(tiny)), generation=1)) as later:
            assert later.call(Find(hashes)) == Outcome((0, 1))
        assert link.call(Remove(hashes)) == Outcome()
        assert link.call(Find(hashes)) == Outcome((0, 1))


@pytest.mark.parametrize(
    ("architecture", "values"), [("llama", [0, 0, 2, 2]), ("deepseek_v3", [0] * 4)]
)
def test_ranks_with_the_same_heads_or_latents_share_a_value(pool, checkpoint, architecture, values):
    engines = (engine_of(checkpoint(architecture)[0], shard=Shard(rank, 4)) for rank in range(4))
    shapes = [StoreLayout(pool.settings(engine)) for engine in engines]
    names = [shape.namespace for shape in shapes]
    assert list(map(names.index, names)) == values
    assert {rank for rank, shape in enumerate(shapes) if shape.publishes} == set(values)


def test_a_sound_value_under_another_key_is_corrupt(pool, tiny):
    hashes, size = (
        new_hashes(2),
        StoreLayout(settings := pool.settings(engine_of(tiny))).value_bytes,
    )
    with (
        link_to(settings) as link,
        open(f"/proc/{pool.segment_server.pid}/mem", "r+b", 0) as memory,
    ):
        link.buffer[: 2 * size] = os.urandom(2 * size)
        assert link.call(Put(hashes)) == Outcome()
        first, second = link.buffer[:size], link.buffer[size : 2 * size]
        assert overwrite(memory, pool.segment_server.pid, second, first)
        assert link.call(Get(hashes)) == Outcome((1,), "corrupt")


def overwrite(memory, pid, old, new):
    """Returns whether the process held `old`."""
    found = False
    for region in psutil.Process(pid).memory_maps(grouped=False):
        if region.path == "[anon]" and region.perms == "rw-p" and region.rss >= len(old):
            start = int(region.addr.split("-")[0], 16)
            if (at := os.pread(memory.fileno(), region.size, start).find(old)) >= 0:
                found = bool(os.pwrite(memory.fileno(), new, start + at))
    return found


def test_a_full_store_evicts_the_oldest_for_a_write_and_refuses_when_all_is_in_use(pool, tiny):
    engine = engine_settings(tiny, Capacity(1, 128, 1))
    shape = StoreLayout(settings := pool.settings(engine))
    pieces = [new_hashes(shape.piece_blocks) for _ in range(3 * SIZE_BYTES // shape.buffer_bytes)]
    with link_to(settings) as link:
        for piece in pieces:
            eventually(lambda piece=piece: link.call(Put(piece)) == Outcome())
        assert link.call(Find(pieces[0])).missing and not link.call(Find(pieces[-1])).missing
        assert link.call(Probe()) == Outcome()  # The health key is never evicted.
        in_use = []

        def is_refused():
            in_use.extend(piece := new_hashes(shape.piece_blocks))
            outcome = link.call(Put(piece))
            link.call(Find(in_use))
            return outcome.error_kind == "full" and outcome.missing

        while not is_refused():
            assert len(in_use) < 20 * shape.pool_blocks
        link.call(Remove(in_use))


def test_a_read_from_a_frozen_segment_server_ends_with_its_client_process_and_never_lands(
    pool, tiny
):
    hashes, others = new_hashes(1), set(psutil.Process().children())
    with link_to(pool.settings(engine_of(tiny), timeout_s=0.5)) as link:
        link.buffer[:4] = b"late"
        eventually(lambda: link.call(Put(hashes)) == Outcome())
        link.buffer[:4] = b"live"
        [client] = set(psutil.Process().children()) - others
        with paused(pool.segment_server.pid):
            eventually(
                lambda: psutil.Process(pool.segment_server.pid).status() == psutil.STATUS_STOPPED
            )
            assert link.call(Get(hashes)).error_kind == "timeout"
        assert not client.is_running()
        eventually(lambda: link.call(Find(hashes)) == Outcome())
        assert link.buffer[:4] == b"live"
        eventually(lambda: link.call(Probe()) == Outcome())


def test_a_frozen_client_process_is_replaced_even_in_the_middle_of_a_long_call(pool, tiny):
    others = set(psutil.Process().children())
    with link_to(pool.settings(engine_of(tiny), timeout_s=0.5)) as link:
        eventually(lambda: link.call(Probe()) == Outcome())
        [client] = set(psutil.Process().children()) - others
        client.suspend()
        eventually(lambda: client.status() == psutil.STATUS_STOPPED)
        assert link.call(Find(new_hashes(1) * 30_000)).error_kind == "error"
        assert not client.is_running()


def test_no_client_process_is_started_for_a_dead_master(pool, tiny, monkeypatch):
    settings = pool.settings(engine_of(tiny))
    nowhere = replace(settings.kv_pool, master=pool.master.shifted(99))
    monkeypatch.delattr("kvtransfer.store.client_handle.spawn")
    with link_to(replace(settings, kv_pool=nowhere)) as link:
        assert "ConnectionRefusedError" in link.call(Probe()).detail
