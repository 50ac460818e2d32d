from typing import Any

from engine.models.architectures.common import Fields
from engine.models.spec import ArchitectureFlags, Names, Recurrence, StateSpec, rows_in_turn

_POSITIONS = 1 << 20  # It has none, and so no limit.


def mamba2(config: Any) -> Fields:
    """Its C, B and x are a scan's queries, keys and values."""
    groups, key = config.n_groups, config.state_size
    heads = config.num_heads // groups
    values = heads * config.head_dim
    gate, x, b, c, step = rows_in_turn("in_proj", groups, values, values, key, key, heads)
    least, most = config.time_step_limit
    recurrence = Recurrence(
        layers=tuple(range(config.num_hidden_layers)),
        state=StateSpec(groups, config.num_heads, key, config.head_dim, config.conv_kernel),
        name="mixer",
        inputs=(c, b, x, gate, step),
        convolved=rows_in_turn("conv1d", groups, values, key, key)[::-1],
        is_mamba=True,
        has_bias=config.use_bias,
        convolution_has_bias=config.use_conv_bias,
        step_limits=(float(least), min(float(most), 1e30)),
    )
    return dict.fromkeys(("intermediate_size", "heads", "kv_heads", "head_size"), 0) | {
        "norm_epsilon": config.layer_norm_epsilon,
        "max_positions": _POSITIONS,
        "traits": ArchitectureFlags(),
        "names": Names("backbone.embeddings", "backbone.layers", "norm", "backbone.norm_f"),
        "recurrence": recurrence,
    }
