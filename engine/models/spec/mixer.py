"""What the mixers share. A mixer is the part of a layer in which its tokens meet."""

from collections.abc import Iterator
from typing import Literal

import msgspec


class RopeScaling(msgspec.Struct, frozen=True, omit_defaults=True):
    """The field names are those of `rope_parameters` in config.json."""

    rope_type: Literal["linear", "llama3", "yarn", "longrope", "proportional"]
    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    partial_rotary_factor: float = 1.0  # Under "proportional", the other pairs have the angle 0.


class RopeSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    size: int  # The first so many elements of a head are rotated. It may be 0.
    theta: float
    scaling: RopeScaling | None = None


def vector_problems(name: str, size: int, most: int) -> Iterator[str]:
    if size % 16 or not 0 < size <= most:
        yield f"{name} of {size} (not a multiple of 16 up to {most})"
