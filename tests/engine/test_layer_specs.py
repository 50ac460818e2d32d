"""What planning and the handoff make of a list of layer specs."""

from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from engine.backends.base import BackendOptions
from engine.backends.reference.backend import reference_backend
from engine.models.hf_config import describe_model
from engine.models.layers.builder import ModelBuilder
from engine.models.limits import sharding_problem
from engine.models.loader import load_model
from engine.models.spec import KVSpec, LatentSpec
from engine.runner.model_runner import ModelRunner
from gpucheck.shapes import BLOCK_SIZE, DEEPSEEK_V3, MAMBA2, QWEN3_NEXT, REHEARSAL, toy
from kvtransfer.handoff.layout import Layout
from kvtransfer.store.block_copier import BlockCopier
from tests.support.models import ARCHITECTURES, FAMILIES


class Rank:
    def __init__(self, rank, size):
        self.rank, self.size = rank, size


@pytest.mark.parametrize("architecture", ["qwen2", *ARCHITECTURES, *FAMILIES])
@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (0, 2), (3, 4)])
def test_a_rank_allocates_what_its_spec_reports(architecture, rank, ranks, checkpoint, monkeypatch):
    spec, backend = (
        describe_model(checkpoint(architecture)[0]),
        reference_backend(BackendOptions(torch.float32)),
    )
    weights, buffers = [], []

    def keep(owner, name, kept):
        make = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: kept.append(make(*given)) or kept[-1])

    keep(backend.matmul, "_on_device", weights)
    keep(ModelBuilder, "allocate", buffers)
    load_model(spec, backend, Rank(rank, ranks), 64, 10, 3)
    own = spec.shard(rank, ranks)
    assert sum(weight.nbytes for weight in weights) == own.weight_bytes
    assert sum(buffer.nbytes for buffer in buffers) == own.activation_bytes(10, 3)


def test_one_model_may_mix_every_kind_of_layer():
    layers = [layer for model in (DEEPSEEK_V3, QWEN3_NEXT, MAMBA2) for layer in toy(model).layers]
    spec = replace(toy(DEEPSEEK_V3), layers=tuple(layers))
    assert spec.features == {"moe", "mla", "ssm", "partial_rope", "attention_gate"}
    assert spec.kv_token_bytes == 2 * (32 + 32) * 2 + 2 * 2 * 32 * 2
    assert spec.state_bytes == sum(toy(model).state_bytes for model in (QWEN3_NEXT, MAMBA2)) > 0
    assert sharding_problem(spec, 2) == "1 groups of recurrent heads"


def test_caches_that_ranks_divide_differently_travel_in_different_frames():
    pair = (KVSpec(4, 32, "float32"), LatentSpec(32, 16, "bfloat16"))
    layout = Layout(pair * 8, ranks=(1, 2))
    received = sum(
        layout.size_bytes(layout.next_extent(lane, 0, 1))
        for lane in layout.lanes
        if 1 in lane.receivers
    )
    assert received == 8 * (pair[0].token_bytes // 2 + pair[1].token_bytes)


def test_blocks_of_caches_of_different_sizes_come_back_from_the_stores_values():
    first, second = toy(DEEPSEEK_V3).layers
    narrow = replace(second, mixer=replace(second.mixer, kv_lora_rank=16))
    model = replace(toy(DEEPSEEK_V3), layers=(first, first, narrow))
    engine = REHEARSAL.engine(4, model=model, backend="reference")
    runner, part_bytes = ModelRunner(engine), BLOCK_SIZE * model.kv_token_bytes
    layout = SimpleNamespace(
        piece_blocks=3, part_bytes=part_bytes, value_bytes=part_bytes + 8, heads=range(1)
    )
    copier = BlockCopier(runner, engine, layout, values := bytearray(3 * layout.value_bytes))
    latents = [cache.latents.normal_() for cache in runner.cache.layers]
    copier.copy_out((1, 2))
    second_block = torch.cat([each[2].flatten() for each in latents]).view(torch.uint8)
    assert values[layout.value_bytes :][:part_bytes] == bytes(second_block.tolist())
    copier.copy_in((4, 3))
    assert all(each[[4, 3]].equal(each[[1, 2]]) for each in latents)
