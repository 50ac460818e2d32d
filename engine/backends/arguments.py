"""The records that kernels take: a step's inputs, the caches, and each layer's options.

A record grows by a field with a default, so a backend's signatures never change.
"""

from dataclasses import KW_ONLY, dataclass, replace

from torch import Tensor

from engine.models.spec import SWIGLU, Activation, KVSpec, LatentSpec, StateSpec


@dataclass(frozen=True)
class ImageSpan:
    """Some tokens of a step that stand for an image. A prefix hit may cover the span's start."""

    row: int
    tokens: slice  # This is where they lie among the step's.
    positions: range  # These are the whole span's, as far as the step goes.


@dataclass(frozen=True)
class BatchImages:
    spans: tuple[ImageSpan, ...]
    tokens: Tensor  # [image tokens]: the index of each among the step's tokens
    # [1 + deepstack layers, image tokens, hidden], on the host. Only the first rank has them.
    features: Tensor | None
    coordinates: Tensor | None  # [image tokens, 3]: their positions on M-RoPE's axes


@dataclass(frozen=True)
class Batch:
    """One step's rows, their tokens laid end to end. A slot is block * block_size + offset.

    Each step gets new tensor objects, so a backend may work something out once for all its layers.
    """

    token_ids: Tensor  # [tokens]
    feed_rows: Tensor  # [tokens]: see `feed_tokens`
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    query_starts: Tensor  # [rows + 1]
    lengths: Tensor  # [rows]: with this step's tokens
    block_tables: Tensor  # [rows, blocks of the longest possible sequence]
    logit_tokens: Tensor  # [samples]: the tokens whose logits are wanted
    states: Tensor | None = None  # [rows]: where a recurrent model keeps each row's state
    # The feature "state_checkpoints" has these two. Both index the same states as `states`.
    first_states: Tensor | None = None  # [rows]: the state that each row starts from
    saved_states: Tensor | None = None  # [tokens]: where not 0, it gets the state after that token
    # Layers with a window have blocks of their own. Their kernels get them through `for_cache`.
    windowed: tuple[Tensor, Tensor] | None = None  # The slots and the block tables.
    has_prompts: bool = False  # A step that has prompt tokens is never captured for decode.
    # In a step with prompts, so many of the first rows have one token each. Otherwise it is 0.
    decode_rows: int = 0
    # The feature "lora" has these two. Each entry is an adapter's slot, or -1 for none.
    lora_slots: Tensor | None = None  # [tokens]
    sample_lora_slots: Tensor | None = None  # [samples]
    # Only our layers read these two. Under M-RoPE, `rotary_write` gets the first as `positions`.
    rope_positions: Tensor | None = None  # [tokens]
    images: BatchImages | None = None

    def for_cache(self, spec: KVSpec) -> "Batch":
        if not (spec.window and self.windowed):
            return self
        return replace(self, slots=self.windowed[0], block_tables=self.windowed[1])


@dataclass(frozen=True)
class Sampling:
    temperatures: Tensor  # [samples] float32; 0 is greedy
    top_ks: Tensor  # [samples]; 0 keeps all
    top_ps: Tensor  # [samples] float32
    noise_keys: Tensor  # [samples, 2]: a hash of (seed, choice, position)
    # [samples]. Where it is not 0 the token is not needed, and a backend may leave `out` as it is.
    skips: Tensor | None = None


@dataclass(frozen=True)
class Penalties:
    """The input of `Sampler.penalize`. Every tensor but `counts` has an entry for each sample."""

    # [requests, vocab]: twice the times that a token is in the output, plus 1 if in the prompt.
    counts: Tensor
    rows: Tensor  # The sample's row of `counts`, or -1 for no penalty.
    # This many entries of Batch.token_ids, which end with the sample's own token, are output
    # tokens that `counts` lacks.
    uncounted: Tensor
    repetition: Tensor  # float32
    frequency: Tensor  # float32
    presence: Tensor  # float32
    min_p_gaps: Tensor  # float32: temperature * log(min_p), or -inf for no min_p


@dataclass(frozen=True)
class LayerCache:
    """One layer's keys and values. Each tensor is indexed by block; the rest is the backend's."""

    spec: KVSpec
    block_size: int
    keys: Tensor
    values: Tensor
    # Whether both are plain [blocks, block_size, heads, head_size], which lets frames go faster.
    is_token_major: bool = False

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.keys, self.values


@dataclass(frozen=True)
class LatentCache:
    """One layer's latents. The engine copies them itself, so every backend has this layout."""

    spec: LatentSpec
    latents: Tensor  # [blocks, block_size, rank + rotary_size]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.latents,)


@dataclass(frozen=True)
class StateCache:
    """One layer's recurrent states, in float32, indexed by `Batch.states`.

    A row that starts at position 0 takes its state for zeros, whatever is there. Padding rows all
    have state 0, so they may write it at the same time.
    """

    spec: StateSpec
    inputs: Tensor  # [states, taps - 1, channels]: the convolution's last inputs, the oldest first
    memories: Tensor  # [states, heads, key_size, value_size]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.inputs, self.memories


Cache = LayerCache | LatentCache | StateCache


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: Tensor
    epsilon: float


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    """What one layer's grouped-query attention needs beside its inputs and its cache."""

    scale: float
    # [positions, rotary size] float32: each row holds the cosines, then the sines. Only the first
    # `rotary size` elements of a head are rotated, and element i pairs with i + rotary size / 2.
    cos_sin: Tensor
    # The weights of the RMS norms that each query head and each key head pass before rotation.
    qk_norm_weights: tuple[Tensor, Tensor] | None = None
    qk_norm_epsilon: float = 1e-6
    # "attention_sinks": [heads] float32. Each is a score that joins the softmax, and has no value.
    sinks: Tensor | None = None
    soft_cap: float | None = None  # "attention_soft_cap": a score becomes cap * tanh(score / cap).
    # The rest are "rotary_options", and so is a `cos_sin` without columns, which rotates nothing.
    norms_values: bool = False  # Each value head passes an RMS norm that has no weight.
    query_scales: Tensor | None = None  # [positions] float32: it multiplies the rotated queries.
    queries_only: bool = False  # `qkv` has no keys or values, since another layer caches them.


@dataclass(frozen=True, kw_only=True)
class MlaOptions:
    """What one layer's latent attention needs beside its inputs and its cache."""

    scale: float
    cos_sin: Tensor  # [positions, rotary_size] float32: the cosines, then the sines
    is_interleaved: bool  # Whether rotary pairs are neighbours, and not in two halves.
    latent_norm: Norm


@dataclass(frozen=True, kw_only=True)
class IndexerOptions:
    """What one layer's indexer needs to write its keys."""

    cos_sin: Tensor  # As in MlaOptions. Only the first `rotary size` elements of a head rotate.
    is_interleaved: bool
    # These two make a layer norm, which subtracts the mean, takes the RMS norm and adds the bias.
    key_norm: Norm
    key_bias: Tensor


@dataclass(frozen=True)
class ExpertWork:
    """Buffers for what each token's chosen experts compute, and how they compute it."""

    gate_up: Tensor  # [tokens, chosen, activation.inputs * inner]
    gated: Tensor  # [tokens, chosen, inner]
    outputs: Tensor  # [tokens, chosen, hidden]
    _: KW_ONLY
    # The rest are the feature "expert_options". The tensors are float32.
    activation: Activation = SWIGLU
    gate_up_bias: Tensor | None = None  # [experts, activation.inputs * inner]
    down_bias: Tensor | None = None  # [experts, hidden]
    scales: Tensor | None = None  # [experts]: each multiplies its expert's routing weight.


@dataclass(frozen=True)
class LoraWeights:
    """The LoRA matrices that every slot has for one product, in the dtype of dense weights.

    The product's outputs are one to three parts, such as queries, keys and values, and each part
    has an A of its own. The engine writes a slot between steps, so every backend has this layout.
    Rows from a part's rank on may hold NaN.
    """

    a: Tensor  # [slots, parts, max rank, depth]
    b: Tensor  # [slots, max rank, outputs]: it is transposed, and includes the adapter's scale.
    ranks: Tensor  # [slots, parts]: it is 0 where an adapter leaves a part alone.
    part_ends: tuple[int, ...]  # Each part's outputs end at this column.


@dataclass(frozen=True)
class ScanWeights:
    """The weights of a recurrent layer's scan. Each tensor is [heads], in float32."""

    rates: Tensor
    step_biases: Tensor
    skips: Tensor | None  # Mamba has them, and the delta rule does not.
    step_limits: tuple[float, float]  # Both are finite.
