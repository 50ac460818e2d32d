"""One layer of a model: its mixer, its MLP, and the norms and factors around them."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.attention import AttentionSpec
from engine.models.spec.cache import CacheDtype, CacheSpec
from engine.models.spec.mla import MlaSpec
from engine.models.spec.mlp import MlpSpec
from engine.models.spec.moe import MoeSpec, ParallelMoeSpec
from engine.models.spec.recurrent import ShortConvSpec, SsmSpec
from engine.models.spec.sublayer import NormSpec, SublayerSpec

MixerSpec = AttentionSpec | MlaSpec | SsmSpec | ShortConvSpec


class LayerSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """A norm and a mixer, and then a norm and an MLP. Each adds to the residual.

    A layer may lack either pair.
    """

    mixer_norm: NormSpec | None = None
    mixer: MixerSpec | None = None
    mlp_norm: NormSpec | None = None
    mlp: MlpSpec | MoeSpec | None = None
    parallel_moe: ParallelMoeSpec | None = None
    # A result passes its output norm, and is multiplied by the scale, before it is added.
    mixer_output_norm: NormSpec | None = None
    mlp_output_norm: NormSpec | None = None
    output_scale: float = 1.0
    scalar_name: str | None = None  # This one number multiplies the residual after the layer.

    @property
    def sublayers(self) -> tuple[SublayerSpec, ...]:
        return tuple(each for each in (self.mixer, self.mlp, self.parallel_moe) if each)

    def caches(self, dtype: CacheDtype) -> tuple[CacheSpec, ...]:
        """Returns the caches that the layer writes."""
        return self.mixer.caches(dtype) if self.mixer else ()

    def features(self) -> set[Feature]:
        features = {feature for sublayer in self.sublayers for feature in sublayer.features()}
        is_scaled = self.output_scale != 1 or self.scalar_name
        if is_scaled or self.mixer_output_norm or self.mlp_output_norm:
            features.add("elementwise")
        return features

    def shard(self, ranks: int) -> "LayerSpec":
        mixer, mlp, parallel_moe = (
            each.shard(ranks) if each else None
            for each in (self.mixer, self.mlp, self.parallel_moe)
        )
        return replace(self, mixer=mixer, mlp=mlp, parallel_moe=parallel_moe)

    def tensor_names(self, hidden: int) -> Iterator[str]:
        norms = (self.mixer_norm, self.mlp_norm, self.mixer_output_norm, self.mlp_output_norm)
        yield from (f"{norm.name}.weight" for norm in norms if norm)
        for sublayer in self.sublayers:
            yield from (sublayer.prefix + name for name in sublayer.tensor_names(hidden))
        if self.scalar_name:
            yield self.scalar_name
