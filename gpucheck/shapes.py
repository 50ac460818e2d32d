"""The sizes that the check runs at: Qwen3-8B's on a GPU, and a toy's in a rehearsal."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from engine.config import EngineSettings
from engine.models.spec import (
    ArchitectureFlags,
    ExpertSpec,
    LatentAttention,
    ModelSpec,
    Recurrence,
    RopeSpec,
    Routing,
    Rows,
    StateSpec,
)
from engine.protocol.messages import Capacity

BLOCK_SIZE = 16
QWEN3_8B = ModelSpec(
    family="qwen3",
    identity="dummy",
    folder=None,
    dtype="bfloat16",
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12_288,
    layers=36,
    heads=32,
    kv_heads=8,
    head_size=128,
    norm_epsilon=1e-6,
    max_positions=40_960,
    tied_embeddings=False,
    rope=RopeSpec(rope_theta=1e6),
    traits=ArchitectureFlags(qk_norm=True),
)


def with_layers(model: ModelSpec, count: int) -> ModelSpec:
    return replace(model, layers=count)


def dense_model(
    layers: int, vocab_size: int, heads: int, kv_heads: int, head_size: int, dtype: Any
) -> ModelSpec:
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size}
    return replace(QWEN3_8B, layers=layers, vocab_size=vocab_size, dtype=dtype, **sizes)


def _recurrence(layers: tuple[int, ...], state: StateSpec, is_mamba: bool) -> Recurrence:
    """Dummy weights need no checkpoint's layout, so each projection is a tensor of its own."""
    keys, values = state.groups * state.key_size, state.heads * state.value_size
    totals = (keys, keys, values, values, *[state.heads] * (1 if is_mamba else 2))
    inputs = tuple(Rows(f"in_{i}", n, 0, n // state.groups) for i, n in enumerate(totals))
    return Recurrence(layers, state, "mixer", inputs, inputs[:3], is_mamba, False, is_mamba)


# Two layers of each, with a small vocabulary. DeepSeek-V3's are one rank's of eight.
# Experts come first, because a last layer's MLP sees only the tokens that sample.
DEEPSEEK_V3 = replace(
    QWEN3_8B,
    family="deepseek_v3",
    vocab_size=4096,
    hidden_size=7168,
    intermediate_size=2304,
    layers=2,
    heads=16,
    kv_heads=16,
    head_size=64,
    traits=ArchitectureFlags(),
    experts=ExpertSpec((0,), 256, 8, 256, Routing(True, 2.5, 8, 4), True, shared_size=256),
    latent=LatentAttention(512, 1536, 128, 128, interleaves=True, scale=192**-0.5),
)
QWEN3_NEXT = replace(
    QWEN3_8B,
    family="qwen3_next",
    vocab_size=4096,
    hidden_size=2048,
    intermediate_size=5120,
    layers=2,
    heads=16,
    kv_heads=2,
    head_size=256,
    traits=ArchitectureFlags(qk_norm=True, rotary_share=0.25, output_gate=True),
    experts=ExpertSpec((0,), 512, 10, 512, Routing(True), shared_size=512, shared_has_gate=True),
    recurrence=_recurrence((0,), StateSpec(16, 32, 128, 128, 4), is_mamba=False),
)
MAMBA2 = replace(
    QWEN3_8B,
    family="mamba2",
    vocab_size=4096,
    intermediate_size=0,
    layers=2,
    heads=0,
    kv_heads=0,
    traits=ArchitectureFlags(),
    recurrence=_recurrence((0, 1), StateSpec(8, 128, 128, 64, 4), is_mamba=True),
)
FAMILIES = (DEEPSEEK_V3, QWEN3_NEXT, MAMBA2)
GLM_4_5_EXPERTS = ExpertSpec((), 160, 8, 192, Routing(True, 2.5), True, shared_size=192)


def toy(model: ModelSpec, layers: int = 2) -> ModelSpec:
    """A family's layers at the least sizes."""
    experts, latent, recurrence = model.experts, model.latent, model.recurrence
    if experts:
        routing = replace(experts.routing, groups=min(experts.routing.groups, 2), kept_groups=1)
        experts = replace(experts, count=4, chosen=2, inner_size=12, routing=routing)
    if recurrence:
        state = StateSpec(1, 1, 16, 16, 2)
        recurrence = _recurrence(recurrence.layers[:layers], state, recurrence.is_mamba)
    return replace(
        model,
        vocab_size=300,
        hidden_size=32,
        intermediate_size=min(model.intermediate_size, 32),
        layers=layers,
        heads=min(model.heads, 2),
        kv_heads=min(model.kv_heads, 2),
        head_size=32,
        experts=experts,
        latent=latent and LatentAttention(32, 16, 16, 16, latent.interleaves, latent.scale),
        recurrence=recurrence,
    )


@dataclass(frozen=True)
class Shapes:
    model: ModelSpec
    families: tuple[ModelSpec, ...]
    buckets: tuple[int, ...]
    chunk_tokens: int  # Of a prefill step, and of each row's context in a timed step.
    timed_rows: tuple[int, ...]
    # Rows, and each one's cached and new tokens. The first has the target.
    timed_attention: tuple[tuple[int, int, int], ...]
    prompt_tokens: int
    copy_bytes: int
    repeats: int

    def engine(self, blocks: int, **overrides: Any) -> EngineSettings:
        settings = EngineSettings(
            model=self.model,
            backend="triton",
            capacity=Capacity(blocks, BLOCK_SIZE, max(self.buckets)),
            max_model_len=8 * self.chunk_tokens,
            max_num_batched_tokens=self.chunk_tokens,
            capture_sizes=self.buckets,
            async_scheduling=True,
        )
        return replace(settings, **overrides)


ON_A_CARD = Shapes(
    model=QWEN3_8B,
    families=FAMILIES,
    buckets=(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128),
    chunk_tokens=256,
    timed_rows=(1, 32, 128),
    timed_attention=(
        *((64, 4095, 1), (64, 4092, 4), (8, 4095, 1), (8, 4092, 4), (8, 4088, 8)),
        *((1, 32_767, 1), (1, 32_764, 4), (1, 0, 4096)),
    ),
    prompt_tokens=4096,
    copy_bytes=2 << 30,
    repeats=40,
)
REHEARSAL = Shapes(
    model=replace(
        QWEN3_8B,
        vocab_size=300,
        hidden_size=64,
        intermediate_size=96,
        layers=1,
        heads=2,
        kv_heads=1,
        head_size=32,
    ),
    families=(toy(MAMBA2, layers=1),),
    buckets=(1, 3),
    chunk_tokens=4,
    timed_rows=(1,),
    timed_attention=((2, 31, 1), (1, 30, 2), (1, 0, 16)),
    prompt_tokens=16,
    copy_bytes=1 << 20,
    repeats=1,
)
