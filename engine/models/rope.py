"""The table of rotary angles, with linear, Llama 3 and YaRN scaling."""

import math

import torch

from engine.models.spec import RopeSpec


def cos_sin_table(rope: RopeSpec, rotary_size: int, head_size: int, positions: int) -> torch.Tensor:
    """[positions, head_size] in float32: each row holds the cosines, then the sines.

    The pairs beyond the rotary ones have the angle 0.
    """
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, rotary_size, 2).float() / rotary_size)
    if rope.rope_type != "default":
        kept = _unscaled_share(rope, frequencies)
        frequencies = frequencies / rope.factor * (1 - kept) + frequencies * kept
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    still, amplitude = torch.zeros(positions, (head_size - rotary_size) // 2), _amplitude(rope)
    return torch.cat([angles.cos() * amplitude, still + 1, angles.sin() * amplitude, still], dim=1)


def _unscaled_share(rope: RopeSpec, frequencies: torch.Tensor) -> torch.Tensor:
    """1 for a frequency that turned often within the trained context, 0 for one that did not."""
    trained = rope.original_max_position_embeddings
    if rope.rope_type == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        span = rope.high_freq_factor - rope.low_freq_factor
        return ((turns - rope.low_freq_factor) / span).clamp(0, 1)
    if rope.rope_type == "yarn":
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(trained / (2 * math.pi * turns), rope.rope_theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return 1 - ((torch.arange(pairs).float() - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.zeros_like(frequencies)


def _amplitude(rope: RopeSpec) -> float:
    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1.0))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + rope.mscale * growth) / (1 + rope.mscale_all_dim * growth)
    return 1 + growth
