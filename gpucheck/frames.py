"""Compares the one launch that copies a frame with the copies of one layer at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from engine.backends.base import Backend, BackendOptions
from engine.backends.triton.availability import is_interpreted
from engine.backends.triton.backend import triton_backend
from engine.config import EngineSettings, TransferSettings, WorkerSettings
from engine.models.spec import ModelSpec
from engine.protocol.address import Address
from engine.protocol.messages import Capacity
from engine.runner.kv_cache import KVCache
from engine.scheduling.output import KVLocation
from gpucheck.comparing import Case, oracle, output
from gpucheck.kernel_parts import run_cases
from gpucheck.shapes import (
    ARCHITECTURES,
    BLOCK_SIZE,
    DEEPSEEK_V32,
    QWEN3_8B,
    toy,
    with_layers,
)
from kvtransfer.handoff.copiers import DeviceCopier
from kvtransfer.handoff.slots import FrameBytes


def copy_frames(backend: Backend, model: ModelSpec, tokens: int, peer_ranks: int = 1) -> None:
    """With more ranks in the other role, a frame holds only some of this rank's heads."""
    blocks = -(-tokens // BLOCK_SIZE)
    engine = EngineSettings(model, "triton", Capacity(2 * blocks, BLOCK_SIZE, 2), tokens, tokens)
    transfer = TransferSettings(1, peer_ranks=peer_ranks)
    cache = KVCache(backend, engine, 2 * blocks)
    copier = DeviceCopier(
        cache, backend.runtime, WorkerSettings("", "prefill", Address("", 0), engine, transfer)
    )
    order = (torch.randperm(2 * blocks) + 1).tolist()
    source, target = KVLocation(tuple(order[:blocks]), 1), KVLocation(tuple(order[blocks:]), 2)
    for lane in [*copier.layout.lanes][-2:]:
        extent = copier.layout.next_extent(lane, min(5, tokens - 1), tokens, 128 << 20)
        layers, size = copier.layout.layers(extent), copier.layout.size_bytes(extent)
        assert cache.planes(layers, extent.heads), "the frame is copied a layer at a time"
        tensors = [t.view(torch.uint8) for layer in layers for t in cache.layers[layer].tensors]
        for tensor in tensors:
            tensor.random_(1, 64)  # No such bytes make a NaN, which a copy might alter.
        expected = output(
            backend, cache.pack, (size,), source, layers, extent.tokens, extent.heads,
            dtype=torch.uint8,
        )  # fmt: skip
        total = output(oracle(), oracle().runtime.checksum, (1,), expected, dtype=torch.int64)
        guarded = torch.zeros(size + 64, dtype=torch.uint8, device=backend.device)
        frame = FrameBytes(guarded[:size], "device")
        backend.runtime.record_event()()
        assert copier.pack(frame, source, extent)() == int(total) % 2**64, "its checksum differs"
        assert frame.data.cpu().equal(expected) and not guarded[size:].any(), "the frame differs"

        for tensor in tensors:
            tensor.zero_()
        backend.runtime.record_event()()
        assert copier.unpack(frame, target, extent)() == int(total) % 2**64, "its checksum differs"
        assert sum(int(t.count_nonzero()) for t in tensors) == size, "it wrote other slots"
        cache.pack(frame.data.zero_(), target, layers, extent.tokens, extent.heads)
        assert frame.data.cpu().equal(expected), "the cache does not hold what was unpacked"


def cases(at_real_sizes: bool) -> Iterator[tuple[str, Case]]:
    """With sixteen layers, a frame holds two."""
    models = [QWEN3_8B, *ARCHITECTURES, DEEPSEEK_V32]
    for number, model in enumerate(models):
        sized = with_layers(model if at_real_sizes else toy(model), 16)
        tokens = 4099 if at_real_sizes else 37
        yield (
            f"{model.architecture} {number}",
            functools.partial(copy_frames, model=sized, tokens=tokens),
        )
        if model is QWEN3_8B:
            halves = replace(sized, has_fp8_cache=True)
            yield (
                "half of the heads, in FP8",
                functools.partial(copy_frames, model=halves, tokens=tokens, peer_ranks=2),
            )


def check_frames() -> dict[str, Any]:
    chosen = list(cases(not is_interpreted()))
    backend = triton_backend(BackendOptions(torch.bfloat16))
    return run_cases(backend, chosen[:1] if is_interpreted() else chosen)
