"""The sizes that the check runs at: Qwen3-8B's on a GPU, and a toy's in a rehearsal."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from engine.config import EngineSettings
from engine.models.quantization import on_load
from engine.models.spec import (
    AttentionSpec,
    Dtype,
    LayerSpec,
    MlaSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    NormSpec,
    RopeSpec,
    Routing,
    SsmSpec,
    StateSpec,
    rows_in_turn,
)
from engine.models.spec.mla import IndexerSpec
from engine.protocol.messages import Capacity

BLOCK_SIZE = 16
_EPSILON = 1e-6


def qwen_attention(heads: int, kv_heads: int, head_size: int) -> AttentionSpec:
    norms = NormSpec("q_norm", _EPSILON), NormSpec("k_norm", _EPSILON)
    rope = RopeSpec(head_size, 1e6)
    return AttentionSpec("self_attn", heads, kv_heads, head_size, rope, qk_norms=norms)


def layer(mixer: AttentionSpec | MlaSpec | SsmSpec, mlp: MlpSpec | MoeSpec | None) -> LayerSpec:
    mlp_norm = NormSpec("post_attention_layernorm", _EPSILON) if mlp else None
    return LayerSpec(NormSpec("input_layernorm", _EPSILON), mixer, mlp_norm, mlp)


def dummy_model(
    architecture: str, vocab_size: int, hidden_size: int, layers: Sequence[LayerSpec]
) -> ModelSpec:
    return ModelSpec(
        architecture=architecture,
        identity="dummy",
        folder=None,
        dtype="bfloat16",
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        max_positions=40_960,
        layers=tuple(layers),
        final_norm=NormSpec("model.norm", _EPSILON),
    )


def dense_model(
    layers: int, vocab_size: int, heads: int, kv_heads: int, head_size: int, dtype: Dtype
) -> ModelSpec:
    """Returns a model with Qwen3-8B's hidden size and MLP."""
    each = layer(qwen_attention(heads, kv_heads, head_size), MlpSpec("mlp", 12_288))
    return replace(dummy_model("qwen3", vocab_size, 4096, [each] * layers), dtype=dtype)


def with_layers(model: ModelSpec, count: int) -> ModelSpec:
    """Cuts the model's layers short, or repeats them."""
    return replace(model, layers=tuple(itertools.islice(itertools.cycle(model.layers), count)))


def _moe(count: int, chosen: int, inner: int, routing: Routing, **options: Any) -> MoeSpec:
    expert, shared = MlpSpec("experts", inner), MlpSpec("shared_experts", inner)
    return MoeSpec("mlp", count, chosen, expert, routing, shared=shared, **options)


def _ssm(state: StateSpec, is_mamba: bool) -> SsmSpec:
    heads = state.heads // state.groups
    qkv = (state.key_size, state.key_size, heads * state.value_size)
    steps = (heads,) if is_mamba else (heads, heads)
    return SsmSpec(
        name="mixer",
        state=state,
        qkv=rows_in_turn("in_proj_qkv", state.groups, *qkv),
        convolved=rows_in_turn("conv1d", state.groups, *qkv),
        gate=rows_in_turn("in_proj_z", state.groups, qkv[2])[0],
        steps=rows_in_turn("in_proj_steps", state.groups, *steps),
        norm_epsilon=_EPSILON,
        is_mamba=is_mamba,
        convolution_has_bias=is_mamba,
    )


QWEN3_8B = dense_model(36, 151_936, 32, 8, 128, "bfloat16")
GLM_4_5_EXPERTS = _moe(160, 8, 192, Routing(True, 2.5), has_routing_bias=True)

# The other architectures have two layers each, and a small vocabulary. Experts come first, because
# a last layer's MLP sees only the tokens that sample. DeepSeek-V3's sizes are one rank's of eight.
_MLA = MlaSpec("self_attn", 16, 512, 1536, 128, 128, RopeSpec(64, 1e6), True, 192**-0.5)
_DEEPSEEK_EXPERTS = _moe(256, 8, 256, Routing(True, 2.5, 8, 4), has_routing_bias=True)
DEEPSEEK_V3 = dummy_model(
    "deepseek_v3", 4096, 7168, [layer(_MLA, _DEEPSEEK_EXPERTS), layer(_MLA, MlpSpec("mlp", 2304))]
)
SPARSE_MLA = replace(_MLA, top_k=2048, indexer=IndexerSpec(64, 128, False))  # DeepSeek-V3.2's.
# Its top k is below the check's contexts, and its second layer reuses the first one's choice.
_FEW_CHOSEN = replace(SPARSE_MLA, top_k=64)
DEEPSEEK_V32 = dummy_model(
    "deepseek_v32",
    4096,
    7168,
    [
        layer(each, MlpSpec("mlp", 2304))
        for each in (_FEW_CHOSEN, replace(_FEW_CHOSEN, indexer=None))
    ],
)
_GATED_ATTENTION = replace(qwen_attention(16, 2, 256), rope=RopeSpec(64, 1e6), output_gate=True)
_DELTA_NET = _ssm(StateSpec(16, 32, 128, 128, 4), is_mamba=False)
_QWEN_EXPERTS = _moe(512, 10, 512, Routing(True), shared_gate="shared_expert_gate")
QWEN3_NEXT = dummy_model(
    "qwen3_next",
    4096,
    2048,
    [layer(_DELTA_NET, _QWEN_EXPERTS), layer(_GATED_ATTENTION, MlpSpec("mlp", 5120))],
)
_MAMBA = _ssm(StateSpec(8, 128, 128, 64, 4), is_mamba=True)
MAMBA2 = dummy_model("mamba2", 4096, 4096, [layer(_MAMBA, None)] * 2)
ARCHITECTURES = (DEEPSEEK_V3, QWEN3_NEXT, MAMBA2)


def in_few_bits(model: ModelSpec) -> ModelSpec:
    """Gives the model int4 weights, int8 ones whose inputs are rounded, and an FP8 cache."""
    changes = {"quantization": on_load(model, "int4"), "has_fp8_cache": True}
    return replace(model, architecture=f"quantised {model.architecture}", **changes)


def toy(model: ModelSpec, layers: int = 2) -> ModelSpec:
    """Returns the model's kinds of layer at the least sizes."""
    small = tuple(_toy_layer(each) for each in model.layers[:layers])
    return replace(model, vocab_size=300, hidden_size=32, layers=small)


def _toy_layer(spec: LayerSpec) -> LayerSpec:
    mixer, mlp = spec.mixer, spec.mlp
    if isinstance(mixer, SsmSpec):
        mixer = _ssm(StateSpec(1, 1, 16, 16, 2), mixer.is_mamba)
    elif isinstance(mixer, MlaSpec):
        rope = replace(mixer.rope, size=32)
        mixer = replace(
            mixer, heads=2, kv_lora_rank=32, q_lora_rank=16, key_size=16, value_size=16, rope=rope
        )
    elif isinstance(mixer, AttentionSpec):
        rope = replace(mixer.rope, size=32 * mixer.rope.size // mixer.head_size)
        mixer = replace(mixer, heads=2, kv_heads=2, head_size=32, rope=rope)
    if isinstance(mlp, MoeSpec):
        routing = replace(mlp.routing, groups=min(mlp.routing.groups, 2), kept_groups=1)
        mlp = _moe(
            4, 2, 12, routing, has_routing_bias=mlp.has_routing_bias, shared_gate=mlp.shared_gate
        )
    elif mlp:
        mlp = replace(mlp, inner_size=32)
    return replace(spec, mixer=mixer, mlp=mlp)


@dataclass(frozen=True)
class Shapes:
    model: ModelSpec
    architectures: tuple[ModelSpec, ...]
    buckets: tuple[int, ...]
    chunk_tokens: int  # A prefill step has so many tokens, as has a timed row's context.
    timed_rows: tuple[int, ...]
    # An entry is a count of rows, and each row's cached and new tokens. The first has the target.
    timed_attention: tuple[tuple[int, int, int], ...]
    timed_quantized: tuple[tuple[str, int], ...]  # An entry is a scheme and a count of rows.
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


ON_A_GPU = Shapes(
    model=QWEN3_8B,
    architectures=(*ARCHITECTURES, DEEPSEEK_V32),
    buckets=(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128),
    chunk_tokens=256,
    timed_rows=(1, 32, 128),
    timed_attention=(
        (64, 4095, 1),
        (64, 4092, 4),
        (8, 4095, 1),
        (8, 4092, 4),
        (8, 4088, 8),
        (1, 32_767, 1),
        (1, 32_764, 4),
        (1, 0, 4096),
    ),
    timed_quantized=tuple(itertools.product(("w8a8", "block_fp8", "awq"), (1, 512))),
    prompt_tokens=4096,
    copy_bytes=2 << 30,
    repeats=40,
)
REHEARSAL = Shapes(
    model=dummy_model("qwen3", 300, 64, [layer(qwen_attention(2, 1, 32), MlpSpec("mlp", 96))]),
    architectures=(toy(MAMBA2, layers=1),),
    buckets=(1, 3),
    chunk_tokens=4,
    timed_rows=(1,),
    timed_attention=((2, 31, 1), (1, 30, 2), (1, 0, 16)),
    timed_quantized=(("w8a8", 1),),
    prompt_tokens=16,
    copy_bytes=1 << 20,
    repeats=1,
)
