"""Hybrids of gated delta nets and attention. Qwen3.5 differs in how it stores projections."""

from collections.abc import Callable
from typing import Any

from engine.models.architectures.common import Fields, rotary_share, transformer
from engine.models.architectures.qwen import qwen_experts
from engine.models.spec import ArchitectureFlags, Recurrence, Rows, StateSpec, rows_in_turn


def qwen3_next(config: Any) -> Fields:
    def inputs(state: StateSpec, key: int, values: int, heads: int) -> tuple[Rows, ...]:
        """Each group has its own of every projection side by side."""
        size, firsts = 2 * key + 2 * values, (0, key, 2 * key, 2 * key + values)
        wide = [Rows("in_proj_qkvz", state.groups * size, first, size) for first in firsts]
        return *wide, *(Rows("in_proj_ba", 2 * state.heads, at, 2 * heads) for at in (heads, 0))

    return _hybrid(config, inputs)


def qwen3_5(config: Any) -> Fields:
    def inputs(state: StateSpec, key: int, values: int, heads: int) -> tuple[Rows, ...]:
        sizes = {"qkv": (key, key, values), "z": (values,), "a": (heads,), "b": (heads,)}
        named = (rows_in_turn(f"in_proj_{n}", state.groups, *of) for n, of in sizes.items())
        return tuple(rows for each in named for rows in each)

    return _hybrid(config, inputs)


def _hybrid(config: Any, inputs: Callable[[StateSpec, int, int, int], tuple[Rows, ...]]) -> Fields:
    """`inputs` is given a group's sizes: of its key, of its values, and its count of heads."""
    groups, key = config.linear_num_key_heads, config.linear_key_head_dim
    state = StateSpec(
        groups,
        config.linear_num_value_heads,
        key,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
    heads = state.heads // groups
    recurrence = Recurrence(
        layers=tuple(i for i, kind in enumerate(config.layer_types) if kind == "linear_attention"),
        state=state,
        name="linear_attn",
        inputs=inputs(state, key, heads * state.value_size, heads),
        convolved=rows_in_turn("conv1d", groups, key, key, heads * state.value_size),
    )
    traits = ArchitectureFlags(
        config.attention_bias,
        config.attention_bias,
        qk_norm=True,
        rotary_share=rotary_share(config),
        output_gate=True,
        centred_norms=True,
    )
    experts = None if config.model_type == "qwen3_5_text" else qwen_experts(config)
    return transformer(config, experts) | {
        "traits": traits,
        "recurrence": recurrence if recurrence.layers else None,
    }
