"""The three kinds of cache. Planning, allocation and the handoff see a model only as these."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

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
    is_chunked: bool = False  # Whether a prompt is scanned in chunks, as matrix products.

    @property
    def channels(self) -> int:
        return 2 * self.groups * self.key_size + self.heads * self.value_size

    @property
    def size_bytes(self) -> int:
        return 4 * ((self.taps - 1) * self.channels + self.heads * self.key_size * self.value_size)


CacheSpec = KVSpec | LatentSpec | StateSpec
# The caches of a group share one pool of blocks. Those in "kv" keep every token of a sequence.
Group = Literal["kv", "window", "state"]


def group_of(spec: CacheSpec) -> Group:
    if isinstance(spec, StateSpec):
        return "state"
    return "window" if isinstance(spec, KVSpec) and spec.window else "kv"


class CacheSizes(NamedTuple):
    """The totals of each group. Layers with a narrower window keep as much as the widest."""

    token_bytes: int
    window_token_bytes: int
    window: int
    state_bytes: int

    @classmethod
    def of(cls, specs: Sequence[CacheSpec]) -> "CacheSizes":
        paged = [spec for spec in specs if not isinstance(spec, StateSpec)]
        return cls(
            sum(spec.token_bytes for spec in paged if group_of(spec) == "kv"),
            sum(spec.token_bytes for spec in paged if group_of(spec) == "window"),
            max((spec.window or 0 for spec in paged if isinstance(spec, KVSpec)), default=0),
            sum(spec.size_bytes for spec in specs if isinstance(spec, StateSpec)),
        )

    def handoff_bytes(self, tokens: int) -> int:
        in_window = tokens - window_start(tokens, self.window) if self.window else 0
        return tokens * self.token_bytes + in_window * self.window_token_bytes + self.state_bytes


def window_start(position: int, window: int) -> int:
    """Returns the first position that the token at `position` attends to."""
    return max(0, position - window + 1)


def divisions(spec: CacheSpec) -> int:
    """Ranks divide a cache by KV heads or by groups. Every rank holds the whole of a latent."""
    if isinstance(spec, LatentSpec):
        return 1
    return spec.heads if isinstance(spec, KVSpec) else spec.groups
