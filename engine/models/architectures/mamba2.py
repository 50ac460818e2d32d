"""Mamba 2. Its C, B and x are a scan's queries, keys and values, and its layers have no MLP."""

from collections.abc import Sequence
from typing import Any

from engine.models.architectures.common import LINEAR, Architecture, Body, Keys, Positive, Size
from engine.models.spec import LayerSpec, NormSpec, SsmSpec, StateSpec, rows_in_turn

_POSITIONS = 1 << 20  # The model has no position embedding, and so no limit of its own.


class _Keys(Keys, frozen=True):
    num_heads: Size = 1
    n_groups: Size = 1
    layer_norm_epsilon: Positive = 1.0
    time_step_limit: tuple[float, float] = (0.0, 0.0)


def mamba_mixer(
    name: str, state: StateSpec, epsilon: float, step_limits: Sequence[float], **biases: bool
) -> SsmSpec:
    groups, key, heads = state.groups, state.key_size, state.heads // state.groups
    values = heads * state.value_size
    gate, x, b, c, steps = rows_in_turn("in_proj", groups, values, values, key, key, heads)
    least, most = step_limits
    return SsmSpec(
        name=name,
        state=state,
        qkv=(c, b, x),
        convolved=rows_in_turn("conv1d", groups, values, key, key)[::-1],
        gate=gate,
        steps=(steps,),
        norm_epsilon=epsilon,
        is_mamba=True,
        step_limits=(float(least), min(float(most), 1e30)),
        **biases,
    )


def _describe(config: Any) -> Body:
    epsilon = config.layer_norm_epsilon
    state = StateSpec(
        config.n_groups, config.num_heads, config.state_size, config.head_dim, config.conv_kernel
    )
    biases = {"has_bias": config.use_bias, "convolution_has_bias": config.use_conv_bias}
    mixer = mamba_mixer("mixer", state, epsilon, config.time_step_limit, **biases)
    return Body(
        layers=(LayerSpec(NormSpec("norm", epsilon), mixer),) * config.num_hidden_layers,
        final_norm=NormSpec("backbone.norm_f", epsilon),
        max_positions=_POSITIONS,
        embedding_name="backbone.embeddings",
        layers_name="backbone.layers",
    )


MAMBA2 = Architecture(_Keys, _describe, layer_types=(LINEAR,))
