"""A model as a list of layer specs, and the totals that planning takes from them."""

from collections import Counter
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.attention import AttentionSpec
from engine.models.spec.cache import CacheDtype, CacheSpec, Dtype, KVSpec, StateSpec, item_bytes
from engine.models.spec.layer import LayerSpec
from engine.models.spec.mla import MlaSpec
from engine.models.spec.per_layer_embedding import PerLayerEmbeddingSpec
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, NormSpec, SublayerSpec
from engine.models.spec.transformers import TransformersSpec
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
    embedding_scale: float = 1.0
    per_layer_embedding: PerLayerEmbeddingSpec | None = None
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None
    # Layers have the names of published checkpoints. Each pair is a part of such a name, and what
    # another writer puts in its place.
    other_names: tuple[tuple[str, str], ...] = ()
    has_transposed_experts: bool = False  # A 16-bit stack of experts is [experts, depth, outputs].

    def shard(self, rank: int, ranks: int) -> "ModelSpec":
        """Returns the sizes of what one rank holds."""
        if ranks == 1:
            return self
        layers = tuple(layer.shard(ranks) for layer in self.layers)
        return replace(self, layers=layers, vocab_ranks=ranks, is_first_rank=rank == 0)

    @property
    def vocab_part(self) -> int:
        return -(-self.vocab_size // self.vocab_ranks)

    @property
    def layer_prefixes(self) -> list[str]:
        return [f"{self.layers_name}.{index}." for index in range(len(self.layers))]

    def spellings(self, name: str) -> list[str]:
        """Returns a tensor's or a module's name, and then what other writers call it."""
        names = [name]
        for ours, theirs in self.other_names:
            names += [each.replace(ours, theirs) for each in names if ours in each]
        return names

    def tensor_names(self) -> Iterator[str]:
        """Yields the name of every tensor that the model reads, as transformers would store it."""
        for name in (self.embedding_name, self.final_norm.name, "lm_head"):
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
        table = MatrixSpec(self.vocab_part, self.hidden_size, is_sensitive=True)
        yield self.embedding_name, table
        yield "lm_head", table._replace(copies=0) if self.tied_embeddings else table
        if (per_layer := self.per_layer_embedding) and self.is_first_rank:
            yield from per_layer.matrices(self.hidden_size, self.layer_prefixes).items()
        for prefix, layer in zip(self.layer_prefixes, self.layers, strict=True):
            for sublayer in layer.sublayers:
                for name, matrix in sublayer.all_matrices(self.hidden_size).items():
                    yield prefix + sublayer.prefix + name, matrix

    @property
    def num_layers(self) -> int:
        return len(self.layers or self.cache_specs)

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
        return frozenset(features)

    @property
    def is_moe(self) -> bool:
        return "moe" in self.features

    @property
    def cache_dtype(self) -> CacheDtype:
        return "float8_e4m3fn" if self.has_fp8_cache else self.dtype

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """Every layer's caches, in order. Outside the model, a "layer" is an index into these."""
        dtype = self.cache_dtype
        if self.transformers:
            return self.transformers.caches(dtype)
        return tuple(cache for layer in self.layers for cache in layer.caches(dtype))

    @property
    def kv_token_bytes(self) -> int:
        return sum(s.token_bytes for s in self.cache_specs if not isinstance(s, StateSpec))

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent states."""
        return sum(s.size_bytes for s in self.cache_specs if isinstance(s, StateSpec))

    @property
    def supports_rollback(self) -> bool:
        """Whether a rejected draft token can be taken back. A recurrent state cannot forget."""
        return not self.state_bytes

    @property
    def weight_bytes(self) -> int:
        """The size of the loaded matrices. Biases and norm weights are too small to matter."""
        return sum(self.weight_bytes_by_scheme().values())

    def weight_bytes_by_scheme(self) -> Counter[Scheme | None]:
        """What is held in `dtype` counts under None."""
        if self.transformers:
            return Counter({None: self.transformers.weight_bytes})
        sizes: Counter[Scheme | None] = Counter()
        for name, matrix in self.matrices():
            scheme, dense_rows = self.quantization and self.quantization.scheme(name), matrix.rows
            if scheme and scheme.format in self.held_formats:
                dense_rows = matrix.dense_rows
                each_bytes = scheme.size_bytes(matrix.rows - dense_rows, matrix.columns)
                sizes[scheme] += matrix.copies * each_bytes
            sizes[None] += matrix.copies * dense_rows * matrix.columns * item_bytes(self.dtype)
        return +sizes

    def rope_bytes(self, positions: int) -> int:
        ropes = {each.rope for each in self.sublayers if isinstance(each, AttentionSpec | MlaSpec)}
        scalings = {s.query_scaling for s in self.sublayers if isinstance(s, AttentionSpec)}
        return 4 * positions * (sum(rope.size for rope in ropes) + len(scalings - {None}))

    @property
    def token_buffers(self) -> dict[str, BufferSpec]:
        """The decoder's own buffers that have a row for each token."""
        return dict.fromkeys(("residual", "x", "delta"), BufferSpec((self.hidden_size,)))

    @property
    def sample_buffers(self) -> dict[str, BufferSpec]:
        """The decoder's buffers that have a row for each sample."""
        *_, last_mixer = (layer.mixer for layer in self.layers if layer.mixer)
        return {
            "residual": BufferSpec((self.hidden_size,)),
            "mixed": BufferSpec((last_mixer.output_size,)),
        }

    @property
    def vocab_buffers(self) -> dict[str, BufferSpec]:
        """A divided embedding has this buffer, with a row for each token."""
        return {"own_ids": BufferSpec((), "int32")} if self.vocab_ranks > 1 else {}

    @property
    def logit_buffers(self) -> dict[str, BufferSpec]:
        """The output head has these, with a row for each sample."""
        widths = {"logits": self.vocab_size if self.is_first_rank else 0}
        if self.vocab_ranks > 1:
            gathered = self.vocab_ranks * self.vocab_part if self.is_first_rank else 0
            widths |= {"own_logits": self.vocab_part, "logit_parts": gathered}
        return {name: BufferSpec((width,), "float32") for name, width in widths.items()}

    def activation_bytes(self, tokens: int, samples: int, value_bytes: int = 4) -> int:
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
