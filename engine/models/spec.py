"""A model as plain numbers: enough to plan memory and to build it, without torch."""

from typing import Literal

import msgspec

Dtype = Literal["bfloat16", "float16", "float32"]
HEAD_SIZES = (32, 64, 128, 256)


def item_bytes(dtype: Dtype) -> int:
    return 4 if dtype == "float32" else 2


class KVSpec(msgspec.Struct, frozen=True, tag="kv"):
    """A layer that caches one key and one value per token and head."""

    heads: int
    head_size: int
    dtype: Dtype

    @property
    def token_bytes(self) -> int:
        return 2 * self.heads * self.head_size * item_bytes(self.dtype)


class RopeSpec(msgspec.Struct, frozen=True):
    """The field names are those of `rope_parameters` in config.json."""

    rope_theta: float
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0


class Traits(msgspec.Struct, frozen=True):
    """Where the dense families differ."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


class ModelSpec(msgspec.Struct, frozen=True):
    family: str
    identity: str  # Equal only for equal weights and settings.
    folder: str | None  # None: dummy weights.
    dtype: Dtype
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    tied_embeddings: bool
    rope: RopeSpec
    traits: Traits

    @property
    def cache_specs(self) -> tuple[KVSpec, ...]:
        return (KVSpec(self.kv_heads, self.head_size, self.dtype),) * self.layers

    @property
    def kv_token_bytes(self) -> int:
        return sum(spec.token_bytes for spec in self.cache_specs)

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def weight_bytes(self) -> int:
        layer = self.qkv_width + self.query_width + 3 * self.intermediate_size
        tables = self.vocab_size * (1 if self.tied_embeddings else 2)
        return (self.layers * layer + tables) * self.hidden_size * item_bytes(self.dtype)

    def activation_bytes(self, tokens: int, rows: int, value_bytes: int = 4) -> int:
        token = (
            3 * self.hidden_size + self.qkv_width + self.query_width + 3 * self.intermediate_size
        )
        row = self.hidden_size + self.query_width
        return value_bytes * (tokens * token + rows * row) + 4 * rows * self.vocab_size
