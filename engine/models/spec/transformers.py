"""What planning knows of a model that runs on transformers' own modules."""

import msgspec

from engine.backends.info import Feature
from engine.errors import ConfigError
from engine.models.spec.cache import CacheDtype, KVSpec

# An eager step holds about this many tensors at once that are as wide as its widest.
_LIVE_TENSORS = 6


class AttentionCall(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of the calls that a forward pass makes to its attention function."""

    cache: int  # It is an index into the model's caches.
    is_shared: bool = False  # An earlier call has cached the same keys and values.
    has_sinks: bool = False
    soft_cap: float | None = None


class TransformersSpec(msgspec.Struct, frozen=True):
    config: str  # It is config.json with the overrides, so that no worker reads that file.
    body: str  # It names the module that returns the final states. What follows it is the head.
    unused_modules: tuple[str, ...]  # Text never reaches these, such as a vision tower.
    calls: tuple[AttentionCall, ...]
    kv_caches: tuple[KVSpec, ...]
    weight_bytes: int
    token_values: int  # No module of the body returns more values than this for a token.
    vocab_size: int
    context_limit: str = ""  # It says why the context is shorter than the config's, if it is.
    max_step_tokens: int | None = None  # In a larger step, the later tokens would be misread.
    native_needs: tuple[str, ...] = ()  # Under `auto`, our own layers lack these.

    def caches(self, dtype: CacheDtype) -> tuple[KVSpec, ...]:
        return tuple(msgspec.structs.replace(cache, dtype=dtype) for cache in self.kv_caches)

    def features(self) -> set[Feature]:
        # transformers has rotated the heads already, so the kernels must leave them as they are.
        features: set[Feature] = {"rotary_options"}
        features.update(*(cache.features() for cache in self.kv_caches))
        if any(call.has_sinks for call in self.calls):
            features.add("attention_sinks")
        if any(call.soft_cap for call in self.calls):
            features.add("attention_soft_cap")
        return features

    def require_step_size(self, tokens: int, key: str = "max_num_batched_tokens") -> None:
        if self.max_step_tokens and tokens > self.max_step_tokens:
            raise ConfigError(
                f"{key}: on transformers, this model cannot have {tokens} tokens in a step."
                f" Write at most {self.max_step_tokens}"
            )

    def activation_bytes(self, tokens: int, samples: int, value_bytes: int) -> int:
        """This is an estimate, since the modules allocate as they go."""
        # The head's result is copied into the buffer that the sampler reads.
        logit_bytes = (4 + value_bytes) * self.vocab_size
        return tokens * _LIVE_TENSORS * self.token_values * value_bytes + samples * logit_bytes
