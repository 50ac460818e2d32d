"""Hybrids of gated delta nets and attention. Qwen3.5 differs in how it stores projections."""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

from engine.models.architectures.common import (
    FULL,
    LINEAR,
    SILU,
    Architecture,
    Body,
    Size,
    attention,
    dense_mlp,
    qk_norms,
    transformer,
)
from engine.models.architectures.qwen import MoeKeys, moe_mlps
from engine.models.spec import MlpSpec, MoeSpec, Rows, SsmSpec, StateSpec, rows_in_turn

# Returns the rows of the queries, keys, values, output gates, steps and write strengths. It is
# given the count of groups, and one group's key size, values and heads.
_Projections = Callable[[int, int, int, int], list[Rows]]


class _Keys(MoeKeys, frozen=True):
    linear_num_key_heads: Size = 1
    linear_num_value_heads: Size = 1


def _side_by_side(groups: int, key: int, values: int, heads: int) -> list[Rows]:
    """In Qwen3-Next, each group has its own rows of every projection side by side."""
    stride = 2 * key + 2 * values
    places = ((0, key), (key, key), (2 * key, values), (2 * key + values, values))
    wide = [Rows("in_proj_qkvz", first, stride, size) for first, size in places]
    return wide + [Rows("in_proj_ba", first, 2 * heads, heads) for first in (heads, 0)]


def _apart(groups: int, key: int, values: int, heads: int) -> list[Rows]:
    sizes = {"qkv": (key, key, values), "z": (values,), "a": (heads,), "b": (heads,)}
    return [rows for n, of in sizes.items() for rows in rows_in_turn(f"in_proj_{n}", groups, *of)]


def _delta_net(config: Any, projections: _Projections) -> SsmSpec:
    groups, key = config.linear_num_key_heads, config.linear_key_head_dim
    state = StateSpec(
        groups,
        config.linear_num_value_heads,
        key,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )
    heads = state.heads // groups
    values = heads * state.value_size
    q, k, v, gate, steps, strengths = projections(groups, key, values, heads)
    return SsmSpec(
        name="linear_attn",
        state=state,
        qkv=(q, k, v),
        convolved=rows_in_turn("conv1d", groups, key, key, values),
        gate=gate,
        steps=(steps, strengths),
        norm_epsilon=config.rms_norm_eps,
    )


def _hybrid(config: Any, projections: _Projections, mlps: Iterable[MlpSpec | MoeSpec]) -> Body:
    delta_net = _delta_net(config, projections)
    full = attention(
        config,
        allows_partial_rope=True,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        qk_norms=qk_norms(config, is_centered=True),
        output_gate=True,
    )
    mixers = [delta_net if kind == LINEAR else full for kind in config.layer_types]
    return transformer(config, mixers, mlps, is_centered=True)


def _qwen3_next(config: Any) -> Body:
    return _hybrid(config, _side_by_side, moe_mlps(config, config.shared_expert_intermediate_size))


def _qwen3_5(config: Any) -> Body:
    return _hybrid(config, _apart, repeat(dense_mlp(config)))


def _qwen3_5_moe(config: Any) -> Body:
    return _hybrid(config, _apart, moe_mlps(config, config.shared_expert_intermediate_size))


QWEN3_NEXT = Architecture(_Keys, _qwen3_next, layer_types=(FULL, LINEAR))
QWEN3_5 = QWEN3_NEXT._replace(describe=_qwen3_5)
# vLLM reads this key, and transformers does not.
QWEN3_5_MOE = QWEN3_NEXT._replace(
    describe=_qwen3_5_moe, assumed={**SILU, "norm_topk_prob": (True,)}
)
