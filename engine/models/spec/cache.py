"""The three kinds of cache. Planning, allocation and the handoff see a model only as these."""

from typing import Literal

import msgspec

from engine.backends.info import Feature

Dtype = Literal["bfloat16", "float16", "float32"]
# An FP8 cache has no scales. A value beyond FP8_LIMIT is stored as that limit.
CacheDtype = Dtype | Literal["float8_e4m3fn"]
FP8_LIMIT = 448
HEAD_SIZES = (32, 64, 128, 256)  # Other multiples of 16, up to 512, need "any_head_size".


def item_bytes(dtype: CacheDtype) -> int:
    return {"float32": 4, "float8_e4m3fn": 1}.get(dtype, 2)


class KVSpec(msgspec.Struct, frozen=True, tag="kv"):
    """A cache of one key and one value for each token and head."""

    heads: int
    head_size: int
    dtype: CacheDtype
    window: int | None = None  # A token attends to this many positions, its own included.

    @property
    def token_bytes(self) -> int:
        return 2 * self.heads * self.head_size * item_bytes(self.dtype)

    def features(self) -> set[Feature]:
        features: set[Feature] = {"sliding_window"} if self.window else set()
        return features if self.head_size in HEAD_SIZES else features | {"any_head_size"}


class LatentSpec(msgspec.Struct, frozen=True, tag="latent"):
    """A cache of one latent for each token, which all heads share. An indexer's key is one too."""

    rank: int
    rotary_size: int
    dtype: CacheDtype

    @property
    def token_bytes(self) -> int:
        return (self.rank + self.rotary_size) * item_bytes(self.dtype)


class StateSpec(msgspec.Struct, frozen=True, tag="state"):
    """A float32 state for each sequence. The heads of a group share their query and key.

    With a `key_size` of 0 there is no scan, and the state is only a convolution's last inputs.
    """

    groups: int
    heads: int
    key_size: int
    value_size: int
    taps: int  # The convolution spans this many tokens.

    @property
    def channels(self) -> int:
        return 2 * self.groups * self.key_size + self.heads * self.value_size

    @property
    def size_bytes(self) -> int:
        return 4 * ((self.taps - 1) * self.channels + self.heads * self.key_size * self.value_size)


CacheSpec = KVSpec | LatentSpec | StateSpec


def divisions(spec: CacheSpec) -> int:
    """Ranks divide a cache by KV heads or by groups. Every rank holds the whole of a latent."""
    if isinstance(spec, LatentSpec):
        return 1
    return spec.heads if isinstance(spec, KVSpec) else spec.groups
