"""Links within a host and between hosts. Each loopback address stands for a host."""

import asyncio
from collections import Counter

import pytest
import torch
from msgspec.structs import replace

from engine.backends.base import BackendOptions
from engine.config import Shard, TransferSettings, TransportSettings, WorkerSettings
from engine.protocol.address import Address
from engine.protocol.messages import Capacity
from engine.runner.model_runner import ModelRunner
from gpucheck.shapes import ON_A_GPU, QWEN3_8B
from kvtransfer.handoff.copiers import make_copier
from kvtransfer.handoff.links import CREDITS_PER_PEER, Links, frame_memory
from kvtransfer.handoff.slots import FrameBytes
from kvtransfer.transports.zmq import ZmqTransport
from tests.support.clusters import free_ports
from tests.support.engine_client import connected_client, generate
from tests.support.lagging import lagging_backend
from tests.support.models import engine_settings, random_prompt
from tests.support.ranks import serving

HERE, THERE = "127.0.0.1", "127.0.0.2"
PROMPT = random_prompt(70, "links")


def worker(role, folder, hosts, peer_ranks, scratch):
    """Returns the settings of a worker that has a rank on each of these hosts."""
    base = free_ports()
    addresses = tuple(Address(host, base + rank) for rank, host in enumerate(hosts))
    transfer = TransferSettings(1, peer_ranks=peer_ranks, within_host="ipc")
    shards = (Shard(rank, len(hosts), str(scratch / role), addresses) for rank in range(len(hosts)))
    engines = (engine_settings(folder, Capacity(16, 16, 2), shard=shard) for shard in shards)
    return [
        WorkerSettings(role, role, address, engine, transfer)
        for address, engine in zip(addresses, engines, strict=True)
    ]


def hand_off(folder, hosts, scratch):
    """Returns the answer, and the copies of its KV cache that each transport has carried."""
    prefill = worker("prefill", folder, [HERE], len(hosts), scratch)

    async def ask(decode):
        async with connected_client(prefill[0].address, decode.settings.address) as client:
            return await generate(client, PROMPT)

    with serving(prefill), serving(worker("decode", folder, hosts, 1, scratch)) as [decode, *_]:
        answer = asyncio.run(ask(decode))
    assert not (decode.counters.transfer_failures or decode.counters.prefill_tokens)
    whole_bytes = (1 + len(PROMPT)) * prefill[0].engine.model.kv_token_bytes  # One is the trial's.
    carried = decode.counters.transfer_bytes_over
    return answer, {transport: size / whole_bytes for transport, size in carried.items()}


@pytest.mark.parametrize(
    ("hosts", "copies"),
    [
        ([HERE, HERE], {"ipc": 1}),
        ([THERE, THERE], {"zmq": 1}),
        ([HERE, HERE, THERE, THERE], {"zmq": 2}),
    ],
    ids=str,
)
def test_a_latent_crosses_to_each_host_once(checkpoint, hosts, copies, tmp_path, monkeypatch):
    folder, oracle = checkpoint("deepseek_v3")
    fetched, fetch = [], ZmqTransport.fetch

    def counted(self, frame, inline, size_bytes, landed):
        fetched.append((frame.key, frame.extent))
        fetch(self, frame, inline, size_bytes, landed)

    monkeypatch.setattr(ZmqTransport, "fetch", counted)
    assert hand_off(folder, hosts, tmp_path) == (oracle.greedy(PROMPT, 8), copies)
    assert set(Counter(fetched).values()) == {copies[name] for name in copies if name == "zmq"}


@pytest.mark.parametrize("is_complete", [False, True])
def test_a_device_passes_a_frame_on_only_once_it_has_copied_it(tiny, is_complete):
    engine = engine_settings(tiny, Capacity(4, 16, 1))
    runner = ModelRunner(engine, lagging_backend(BackendOptions(torch.float32), None, is_complete))
    copier = make_copier(
        runner, WorkerSettings("", "decode", Address("", 0), engine, TransferSettings(1))
    )
    fetched = FrameBytes(torch.arange(200, dtype=torch.uint8), "host")
    out = FrameBytes(torch.zeros(200, dtype=torch.uint8), "device" if is_complete else "host")
    copier.copy(out, fetched)()
    assert out.data.equal(fetched.data)


@pytest.mark.parametrize(
    ("backend", "transport", "peers", "frame_mib", "on_device"),
    [
        ("cpu", TransportSettings("ipc"), 1, 4, True),
        ("triton", TransportSettings("ipc"), 2, 128, True),
        ("triton", TransportSettings("ipc"), 16, 16, True),
        ("triton", TransportSettings("ipc"), 128, 4, True),
        ("triton", TransportSettings("zmq"), 1, 16, False),
        ("triton", TransportSettings("mooncake"), 1, 16, False),
        ("triton", TransportSettings("mooncake", protocol="rdma"), 1, 128, True),
    ],
)
def test_frames_are_sized_for_the_link(backend, transport, peers, frame_mib, on_device):
    engine = replace(ON_A_GPU.engine(1, max_model_len=32_768), backend=backend, model=QWEN3_8B)
    transfer = TransferSettings(peers, transport=transport)
    settings = WorkerSettings("", "prefill", Address(HERE, 1), engine, transfer)
    assert Links.of(settings).frame_bytes == {transport.name: frame_mib << 20}
    slots = CREDITS_PER_PEER * peers
    on_the_gpu = slots + 1 if on_device else 1
    assert frame_memory(settings) == (slots * frame_mib << 20, on_the_gpu * frame_mib << 20)
