"""Mamba 2. Its C, B and x are a scan's queries, keys and values, and its layers have no MLP."""

from typing import Any

from engine.models.architectures.common import Architecture, Body, Keys, Positive, Size
from engine.models.spec import LayerSpec, NormSpec, SsmSpec, StateSpec, rows_in_turn

_POSITIONS = 1 << 20  # The model has no position embedding, and so no limit of its own.


class _Keys(Keys, frozen=True):
    num_heads: Size = 1
    n_groups: Size = 1
    layer_norm_epsilon: Positive = 1.0
    time_step_limit: tuple[float, float] = (0.0, 0.0)


def _describe(config: Any) -> Body:
    groups, key, epsilon = config.n_groups, config.state_size, config.layer_norm_epsilon
    heads = config.num_heads // groups
    values = heads * config.head_dim
    gate, x, b, c, steps = rows_in_turn("in_proj", groups, values, values, key, key, heads)
    least, most = config.time_step_limit
    mixer = SsmSpec(
        name="mixer",
        state=StateSpec(groups, config.num_heads, key, config.head_dim, config.conv_kernel),
        qkv=(c, b, x),
        convolved=rows_in_turn("conv1d", groups, values, key, key)[::-1],
        gate=gate,
        steps=(steps,),
        norm_epsilon=epsilon,
        is_mamba=True,
        has_bias=config.use_bias,
        convolution_has_bias=config.use_conv_bias,
        step_limits=(float(least), min(float(most), 1e30)),
    )
    return Body(
        layers=(LayerSpec(NormSpec("norm", epsilon), mixer),) * config.num_hidden_layers,
        final_norm=NormSpec("backbone.norm_f", epsilon),
        max_positions=_POSITIONS,
        embedding_name="backbone.embeddings",
        layers_name="backbone.layers",
    )


MAMBA2 = Architecture(_Keys, _describe, layer_types=("linear_attention",))
