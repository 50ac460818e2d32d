"""A model as a list of layer specs, and the totals that planning takes from them."""

from collections import Counter
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.attention import AttentionSpec
from engine.models.spec.cache import CacheDtype, CacheSpec, Dtype, KVSpec, StateSpec, item_bytes
from engine.models.spec.fusion import Eagle3Spec, FusionSpec
from engine.models.spec.layer import LayerSpec
from engine.models.spec.lora import LoraSpec
from engine.models.spec.mixer import RopeSpec
from engine.models.spec.mla import MlaSpec
from engine.models.spec.moe import MoeSpec
from engine.models.spec.per_layer_embedding import PerLayerEmbeddingSpec
from engine.models.spec.pooling import PoolingSpec
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, NormSpec, SublayerSpec
from engine.models.spec.transformers import TransformersSpec
from engine.models.spec.vision import VisionSpec
from engine.quantization.scheme import FORMATS, Quantization, Scheme


class ModelSpec(msgspec.Struct, frozen=True):
    architecture: str
    identity: str  # Two identities are equal only for equal weights and settings.
    folder: str | None  # With None, the weights are dummies.
    dtype: Dtype
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied_embeddings: bool = False
    embedding_name: str = "model.embed_tokens"
    layers_name: str = "model.layers"
    quantization: Quantization | None = None
    # The quantised formats that the backend holds. It gets any other matrix dequantised.
    held_formats: tuple[str, ...] = FORMATS
    has_fp8_cache: bool = False
    prediction_layers: int = 0  # So many stored layers follow the last, and are not served.
    # A shard holds one of so many parts of the embedding and of the output head. Only the first
    # rank's has whole logits, and any per-layer embeddings.
    vocab_ranks: int = 1
    is_first_rank: bool = True
    # It is set for a model that runs on transformers' modules. Such a model has no `layers`.
    transformers: TransformersSpec | None = None
    pooling: PoolingSpec | None = None  # Such a model runs on transformers, and has no caches.
    embedding_scale: float = 1.0
    per_layer_embedding: PerLayerEmbeddingSpec | None = None
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    # Layers have the names of published checkpoints. Each pair is a part of such a name, and what
    # another writer puts in its place.
    other_names: tuple[tuple[str, str], ...] = ()
    # Then a 16-bit stack of experts is [experts, depth, outputs]. With None, its shape tells.
    has_transposed_experts: bool | None = False
    lora: LoraSpec | None = None  # engine/lora/targets.py has its matrices and their bytes.
    vision: VisionSpec | None = None  # No total below counts its tower, which few ranks hold.
    # The totals below count the drafter, but `layers`, `matrices` and `tensor_names` do not.
    drafter: "DrafterSpec | None" = None
    # Only a drafter's own spec has these two.
    fusion: FusionSpec | None = None
    first_layer: int = 0  # The checkpoint numbers its layers from here.

    def shard(self, rank: int, ranks: int) -> "ModelSpec":
        """Returns the sizes of what one rank holds."""
        if ranks == 1:
            return self
        layers = tuple(layer.shard(ranks) for layer in self.layers)
        drafter = self.drafter and replace(
            self.drafter, model=self.drafter.model.shard(rank, ranks)
        )
        return replace(
            self, layers=layers, vocab_ranks=ranks, is_first_rank=rank == 0, drafter=drafter
        )

    @property
    def vocab_part(self) -> int:
        return -(-self.vocab_size // self.vocab_ranks)

    @property
    def layer_prefixes(self) -> list[str]:
        return [f"{self.layers_name}.{self.first_layer + i}." for i in range(len(self.layers))]

    def spellings(self, name: str) -> list[str]:
        """Returns a tensor's or a module's name, and then what other writers call it."""
        names = [name]
        for ours, theirs in self.other_names:
            names += [each.replace(ours, theirs) for each in names if ours in each]
        return names

    def tensor_names(self) -> Iterator[str]:
        """Yields the name of every tensor that the model reads, as transformers would store it."""
        norms = (self.final_norm, *(self.fusion.norms if self.fusion else ()))
        for name in (*self._outer_matrices(), *(norm.name for norm in norms)):
            yield f"{name}.weight"
        for prefix, layer in zip(self.layer_prefixes, self.layers, strict=True):
            yield from (prefix + name for name in layer.tensor_names(self.hidden_size))
        if per_layer := self.per_layer_embedding:
            yield from per_layer.tensor_names(self.hidden_size, self.layer_prefixes)

    def spare_prefixes(self) -> Iterator[str]:
        """Yields the start of the names of tensors that may be stored, and are never read."""
        # DeepSeek and GLM store multi-token prediction as further layers.
        for index in range(self.prediction_layers):
            yield f"{self.layers_name}.{self.num_layers + index}."
        for prefix, layer in zip(self.layer_prefixes, self.layers, strict=True):
            for sublayer in layer.sublayers:
                yield from (f"{prefix}{sublayer.prefix}{n}." for n in sublayer.spare_modules())

    def matrices(self) -> Iterator[tuple[str, MatrixSpec]]:
        """Yields every weight matrix, with its module's name. A tied head has no copy."""
        yield from self._outer_matrices().items()
        if (per_layer := self.per_layer_embedding) and self.is_first_rank:
            yield from per_layer.matrices(self.hidden_size, self.layer_prefixes).items()
        for prefix, layer in zip(self.layer_prefixes, self.layers, strict=True):
            for sublayer in layer.sublayers:
                for name, matrix in sublayer.all_matrices(self.hidden_size).items():
                    yield prefix + sublayer.prefix + name, matrix

    def _outer_matrices(self) -> dict[str, MatrixSpec]:
        if self.fusion:
            return self.fusion.matrices(self.hidden_size, self.vocab_ranks)
        table = MatrixSpec(self.vocab_part, self.hidden_size, is_sensitive=True)
        head = table._replace(copies=0) if self.tied_embeddings else table
        return {self.embedding_name: table, "lm_head": head}

    @property
    def num_layers(self) -> int:
        return len(self.transformers.kv_caches if self.transformers else self.layers)

    @property
    def sublayers(self) -> tuple[SublayerSpec, ...]:
        """The distinct mixers and MLPs."""
        return tuple(
            dict.fromkeys(sublayer for layer in self.layers for sublayer in layer.sublayers)
        )

    @property
    def features(self) -> frozenset[Feature]:
        """What a backend must offer to serve the model."""
        features = {feature for layer in self.layers for feature in layer.features()}
        is_scaled = self.embedding_scale != 1 or self.logit_scale != 1
        if is_scaled or self.logit_soft_cap or self.per_layer_embedding:
            features.add("elementwise")
        features.update(*(s.features() for s in self.cache_specs if isinstance(s, KVSpec)))
        if self.transformers:
            features |= self.transformers.features()
        if self.has_fp8_cache and self.kv_token_bytes:
            features.add("fp8_cache")
        if self.lora:
            features.add("lora")
        if self.vision and self.vision.mrope:
            features.add("multimodal_rope")
        if self.drafter:
            features |= self.drafter.model.features
        return frozenset(features)

    @property
    def is_moe(self) -> bool:
        return any("moe" in layer.features() for layer in self.layers)

    @property
    def can_be_captured(self) -> bool:
        """A graph would hold our kernels' calls, but none of transformers' code between them."""
        return not self.transformers

    @property
    def makes_host_calls(self) -> bool:
        """Whether a decode step of this shard goes through the runtime's `host_call`."""
        divides_experts = any(isinstance(s, MoeSpec) and s.slots_per_rank for s in self.sublayers)
        has_collectives = self.vocab_ranks > 1 or divides_experts
        copies_states = self.per_layer_embedding or (self.drafter and self.drafter.tapped_layers)
        return bool(has_collectives or copies_states)

    @property
    def cache_dtype(self) -> CacheDtype:
        return "float8_e4m3fn" if self.has_fp8_cache else self.dtype

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """Every layer's caches, in order. Outside the model, a "layer" is an index into these."""
        dtype, drafters = self.cache_dtype, self.drafter.cache_specs if self.drafter else ()
        if self.transformers:
            return (*self.transformers.caches(dtype), *drafters)
        return (*(cache for layer in self.layers for cache in layer.caches(dtype)), *drafters)

    @property
    def kv_token_bytes(self) -> int:
        return sum(s.token_bytes for s in self.cache_specs if not isinstance(s, StateSpec))

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent states."""
        return sum(s.size_bytes for s in self.cache_specs if isinstance(s, StateSpec))

    @property
    def weight_bytes(self) -> int:
        """The size of the loaded matrices. Biases and norm weights are too small to matter."""
        return sum(self.weight_bytes_by_scheme().values())

    def weight_bytes_by_scheme(self) -> Counter[Scheme | None]:
        """What is held in `dtype` counts under None."""
        sizes: Counter[Scheme | None] = Counter()
        if self.drafter:
            own = replace(self.drafter.model, held_formats=self.held_formats)
            sizes += own.weight_bytes_by_scheme()
        if self.transformers:
            return sizes + Counter({None: self.transformers.weight_bytes})
        for name, matrix in self.matrices():
            scheme, dense_rows = self.quantization and self.quantization.scheme(name), matrix.rows
            if scheme and scheme.format in self.held_formats:
                dense_rows = matrix.dense_rows
                each_bytes = scheme.size_bytes(matrix.rows - dense_rows, matrix.columns)
                sizes[scheme] += matrix.copies * each_bytes
            sizes[None] += matrix.copies * dense_rows * matrix.columns * item_bytes(self.dtype)
        return +sizes

    @property
    def ropes(self) -> set[RopeSpec]:
        return {each.rope for each in self.sublayers if isinstance(each, AttentionSpec | MlaSpec)}

    @property
    def uses_transformers(self) -> bool:
        """Whether a worker imports transformers, for the whole model or for its rope scaling."""
        return bool(self.transformers) or any(rope.scaling for rope in self.ropes)

    def rope_bytes(self, positions: int) -> int:
        scalings = {s.query_scaling for s in self.sublayers if isinstance(s, AttentionSpec)}
        own_bytes = 4 * positions * (sum(rope.size for rope in self.ropes) + len(scalings - {None}))
        return own_bytes + (self.drafter.model.rope_bytes(positions) if self.drafter else 0)

    @property
    def token_buffers(self) -> dict[str, BufferSpec]:
        """The decoder's own buffers that have a row for each token."""
        widths = dict.fromkeys(("residual", "x", "delta"), self.hidden_size)
        if self.fusion:
            widths["fused"] = 2 * self.hidden_size
        if self.drafter and self.drafter.tapped_layers:
            widths["tapped"] = len(self.drafter.tapped_layers) * self.hidden_size
        return {name: BufferSpec((width,)) for name, width in widths.items()}

    @property
    def sample_buffers(self) -> dict[str, BufferSpec]:
        """The decoder's buffers that have a row for each sample."""
        *_, last_mixer = (layer.mixer for layer in self.layers if layer.mixer)
        buffers = {
            "residual": BufferSpec((self.hidden_size,)),
            "mixed": BufferSpec((last_mixer.output_size,)),
        }
        return buffers | {"normed": buffers["residual"]} if self.fusion else buffers

    @property
    def vocab_buffers(self) -> dict[str, BufferSpec]:
        """A divided embedding has this buffer, with a row for each token."""
        return {"own_ids": BufferSpec((), "int32")} if self.vocab_ranks > 1 else {}

    @property
    def logit_buffers(self) -> dict[str, BufferSpec]:
        """The output head has these, with a row for each sample."""
        if self.fusion:
            return replace(self, vocab_size=self.fusion.head_rows, fusion=None).logit_buffers
        widths = {"logits": self.vocab_size if self.is_first_rank else 0}
        if self.vocab_ranks > 1:
            gathered = self.vocab_ranks * self.vocab_part if self.is_first_rank else 0
            widths |= {"own_logits": self.vocab_part, "logit_parts": gathered}
        return {name: BufferSpec((width,), "float32") for name, width in widths.items()}

    def activation_bytes(self, tokens: int, samples: int, value_bytes: int = 4) -> int:
        models = (self, self.drafter.model) if self.drafter else (self,)
        return sum(model._own_activation_bytes(tokens, samples, value_bytes) for model in models)

    def _own_activation_bytes(self, tokens: int, samples: int, value_bytes: int) -> int:
        if self.transformers:
            return self.transformers.activation_bytes(tokens, samples, value_bytes)
        named = {*self.token_buffers.items(), *self.vocab_buffers.items()}
        for sublayer in self.sublayers:
            named.update(sublayer.buffers(self.hidden_size).items())
        if self.per_layer_embedding and self.is_first_rank:
            named.update(self.per_layer_embedding.buffers(self.hidden_size).items())
        token_bytes = sum(buffer.token_bytes(value_bytes) for _, buffer in named)
        by_sample = (self.sample_buffers | self.logit_buffers).values()
        sample_bytes = sum(buffer.token_bytes(value_bytes) for buffer in by_sample)
        return tokens * token_bytes + samples * sample_bytes


class DrafterSpec(msgspec.Struct, frozen=True):
    """A drafter that has a model. engine/models/drafters describes and runs it."""

    method: str
    model: ModelSpec
    # A checkpoint of its own has this hub name or absolute path, and lies in `model.folder`.
    name: str | None = None

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """They keep every token, whatever their window, so that a drafter needs only one pool."""
        specs = self.model.cache_specs
        return tuple(replace(s, window=None) if isinstance(s, KVSpec) else s for s in specs)

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """It reads the inputs of these layers of the model."""
        return self.model.fusion.tapped_layers if isinstance(self.model.fusion, Eagle3Spec) else ()
