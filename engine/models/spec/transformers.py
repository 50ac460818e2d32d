"""What planning knows of a model that runs on transformers' own modules."""

import msgspec

from engine.backends.info import Feature
from engine.models.spec.cache import CacheDtype, KVSpec


class TransformersSpec(msgspec.Struct, frozen=True):
    kv_caches: tuple[KVSpec, ...]
    weight_bytes: int

    def caches(self, dtype: CacheDtype) -> tuple[KVSpec, ...]:
        return tuple(msgspec.structs.replace(cache, dtype=dtype) for cache in self.kv_caches)

    def features(self) -> set[Feature]:
        return {feature for cache in self.kv_caches for feature in cache.features()}

    def activation_bytes(self, tokens: int, samples: int, value_bytes: int) -> int:
        raise NotImplementedError
