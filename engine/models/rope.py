"""The tables that have a row for each position: rotary angles, and the scales of queries."""

import logging

import msgspec
import torch
from torch import Tensor

from engine.models.spec import QueryScaling, RopeScaling, RopeSpec

log = logging.getLogger(__name__)


def cos_sin_table(rope: RopeSpec, positions: int) -> Tensor:
    """Returns [positions, rope.size] in float32: each row holds the cosines, then the sines."""
    frequencies = 1.0 / rope.theta ** (torch.arange(0, rope.size, 2).float() / rope.size)
    amplitude = 1.0
    if rope.scaling:
        frequencies, amplitude = _scaled_frequencies(rope, rope.scaling, positions)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude


def query_scale_table(scaling: QueryScaling, positions: int) -> Tensor:
    return 1 + scaling.beta * (torch.arange(positions) // scaling.period).float().log1p()


def _scaled_frequencies(
    rope: RopeSpec, scaling: RopeScaling, positions: int
) -> tuple[Tensor, float]:
    """transformers' functions need torch, so they run in the worker and not at planning."""
    # The import takes seconds, which a model without scaling is spared.
    from transformers import PreTrainedConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = PreTrainedConfig()
    config.update(
        {
            "rope_parameters": msgspec.structs.asdict(scaling) | {"rope_theta": rope.theta},
            "max_position_embeddings": scaling.original_max_position_embeddings,
            "hidden_size": rope.size,
            "num_attention_heads": 1,
        }
    )
    # transformers changes longrope's factors as a sequence outgrows the original context, which
    # voids its cached keys. As in vLLM, the longest possible sequence decides for all of them.
    if scaling.rope_type == "longrope" and positions > scaling.original_max_position_embeddings:
        log.warning(
            "model: every request gets longrope's factors for long contexts. For those that suit"
            " short ones, write `max_model_len: %d`",
            scaling.original_max_position_embeddings,
        )
    return ROPE_INIT_FUNCTIONS[scaling.rope_type](config, seq_len=positions)
