"""A model as plain numbers: enough to plan memory and to build it, without torch."""

from typing import Literal

import msgspec
from msgspec.structs import replace

Dtype = Literal["bfloat16", "float16", "float32"]
HEAD_SIZES = (32, 64, 128, 256)


def item_bytes(dtype: Dtype) -> int:
    return 4 if dtype == "float32" else 2


def part_of(total: int, rank: int, ranks: int) -> range:
    """A rank's heads or columns. With fewer than there are ranks, neighbours hold the same one."""
    first = rank * total // ranks
    return range(first, max((rank + 1) * total // ranks, first + 1))


class KVSpec(msgspec.Struct, frozen=True, tag="kv"):
    """A layer that caches one key and one value per token and head."""

    heads: int
    head_size: int
    dtype: Dtype

    @property
    def token_bytes(self) -> int:
        return 2 * self.heads * self.head_size * item_bytes(self.dtype)


class LatentSpec(msgspec.Struct, frozen=True, tag="latent"):
    """A layer that caches one latent per token, for all of its heads. Both are multiples of 16."""

    rank: int  # Up to 512.
    rotary_size: int  # Up to 128.
    dtype: Dtype

    @property
    def token_bytes(self) -> int:
        return (self.rank + self.rotary_size) * item_bytes(self.dtype)


class StateSpec(msgspec.Struct, frozen=True, tag="state"):
    """A layer that keeps a state per sequence, in float32. A group's heads share q and k."""

    groups: int
    heads: int
    key_size: int  # This and the next are multiples of 16, up to 256.
    value_size: int
    taps: int  # Of its convolution: from 2 to 8.

    @property
    def channels(self) -> int:
        return 2 * self.groups * self.key_size + self.heads * self.value_size

    @property
    def size_bytes(self) -> int:
        return 4 * ((self.taps - 1) * self.channels + self.heads * self.key_size * self.value_size)


CacheSpec = KVSpec | LatentSpec | StateSpec


def divisions(spec: CacheSpec) -> int:
    """Ranks divide a cache by KV heads or by groups. A latent is one, which all of them hold."""
    if isinstance(spec, LatentSpec):
        return 1
    return spec.heads if isinstance(spec, KVSpec) else spec.groups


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


class ArchitectureFlags(msgspec.Struct, frozen=True):
    """Where families differ in their attention, MLP and norms."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    rotary_share: float = 1.0  # Of each head.
    output_gate: bool = False  # Each query head is followed by a gate for its output.
    centred_norms: bool = False  # A gain is stored as its distance from 1.


class Names(msgspec.Struct, frozen=True):
    """In the checkpoint."""

    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    mixer_norm: str = "input_layernorm"
    final_norm: str = "model.norm"


class Routing(msgspec.Struct, frozen=True):
    """See LayerOps.route."""

    normalises: bool
    scale: float = 1.0
    groups: int = 1  # With fewer kept, each has two experts or more.
    kept_groups: int = 1


class ExpertSpec(msgspec.Struct, frozen=True):
    layers: tuple[int, ...]  # The others have a dense MLP.
    count: int  # Up to 1,024.
    chosen: int  # Up to 32.
    inner_size: int
    routing: Routing
    has_bias: bool = False
    shared_size: int = 0  # Of the MLP that every token passes as well.
    shared_name: str = "shared_experts"
    shared_has_gate: bool = False


class LatentAttention(msgspec.Struct, frozen=True):
    """Multi-head latent attention. The model's `head_size` is that of a head's rotary part."""

    rank: int
    query_rank: int  # 0: queries are not compressed.
    key_size: int  # Beside the rotary part.
    value_size: int
    interleaves: bool  # Rotary pairs are neighbours.
    scale: float


class Rows(msgspec.Struct, frozen=True, array_like=True):
    """Where a tensor has the rows of one projection: group g's begin at first + g * stride."""

    tensor: str
    total: int
    first: int
    stride: int


def rows_in_turn(tensor: str, groups: int, *sizes: int) -> tuple[Rows, ...]:
    """For a tensor that holds whole projections one after another. `sizes` are one group's."""
    total = groups * sum(sizes)
    return tuple(Rows(tensor, total, groups * sum(sizes[:i]), n) for i, n in enumerate(sizes))


class Recurrence(msgspec.Struct, frozen=True):
    layers: tuple[int, ...]  # The others attend.
    state: StateSpec
    name: str
    # Of the queries, keys, values, the output's gate, the steps, and the delta rule's strengths.
    inputs: tuple[Rows, ...]
    convolved: tuple[Rows, ...]  # Of the first three, in the convolution.
    is_mamba: bool = False
    has_bias: bool = False
    convolution_has_bias: bool = False
    step_limits: tuple[float, float] = (0.0, 1e30)


class ModelSpec(msgspec.Struct, frozen=True):
    family: str
    identity: str  # Equal only for equal weights and settings.
    folder: str | None  # None: dummy weights.
    dtype: Dtype
    vocab_size: int  # 0 in the shard of a rank but the first, which alone holds both tables.
    hidden_size: int
    intermediate_size: int  # 0: no layer has a dense MLP.
    layers: int
    heads: int  # 0: no layer attends.
    kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    tied_embeddings: bool
    rope: RopeSpec
    traits: ArchitectureFlags
    names: Names = Names()
    experts: ExpertSpec | None = None
    latent: LatentAttention | None = None
    recurrence: Recurrence | None = None
    fp8_block: tuple[int, int] | None = None  # The checkpoint's matrices have a scale for each.

    def shard(self, rank: int, ranks: int) -> "ModelSpec":
        """The sizes of what one rank holds."""

        def part(total: int) -> int:
            return total and len(part_of(total, rank, ranks))

        experts, recurrence = self.experts, self.recurrence
        if experts:
            sizes = {name: part(getattr(experts, name)) for name in ("inner_size", "shared_size")}
            experts = replace(experts, **sizes)
        if recurrence:
            state = recurrence.state
            state = replace(state, groups=part(state.groups), heads=part(state.heads))
            recurrence = replace(recurrence, state=state)
        return replace(
            self,
            vocab_size=0 if rank else self.vocab_size,
            intermediate_size=part(self.intermediate_size),
            heads=part(self.heads),
            kv_heads=part(self.kv_heads),
            experts=experts,
            recurrence=recurrence,
        )

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        paged: CacheSpec = KVSpec(self.kv_heads, self.head_size, self.dtype)
        if self.latent:
            paged = LatentSpec(self.latent.rank, self.head_size, self.dtype)
        recurrent = self.recurrence
        return tuple(
            recurrent.state if recurrent and layer in recurrent.layers else paged
            for layer in range(self.layers)
        )

    @property
    def kv_token_bytes(self) -> int:
        return sum(s.token_bytes for s in self.cache_specs if not isinstance(s, StateSpec))

    @property
    def state_bytes(self) -> int:
        """Of one sequence."""
        return sum(s.size_bytes for s in self.cache_specs if isinstance(s, StateSpec))

    @property
    def supports_prefix_cache(self) -> bool:
        """A recurrent state sums up a whole sequence, so no part of it can be shared."""
        return not self.state_bytes

    @property
    def supports_rollback(self) -> bool:
        """Whether a rejected draft token can be taken back. A recurrent state cannot forget."""
        return not self.state_bytes

    @property
    def is_moe(self) -> bool:
        return self.experts is not None

    @property
    def architecture(self) -> str:
        return self.family

    @property
    def num_layers(self) -> int:
        return self.layers

    @property
    def features(self) -> frozenset[str]:
        """What a backend must offer to serve the model: see BackendInfo.features."""
        parts = {"moe": self.experts, "mla": self.latent, "ssm": self.recurrence}
        return frozenset(name for name, part in parts.items() if part)

    @property
    def quantization_label(self) -> str | None:
        return "block FP8" if self.fp8_block else None

    def rope_bytes(self, positions: int) -> int:
        return 4 * positions * self.head_size

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.traits.rotary_share)

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def weight_bytes(self) -> int:
        hidden, experts, recurrence = self.hidden_size, self.experts, self.recurrence
        recurrent, sparse = (len(part.layers) if part else 0 for part in (recurrence, experts))
        count = self.vocab_size * (1 if self.tied_embeddings else 2) * hidden
        count += (self.layers - recurrent) * self._attention_weights()
        count += (self.layers - sparse) * 3 * self.intermediate_size * hidden
        if recurrence:
            state = recurrence.state
            count += (
                recurrent * hidden * (state.channels + 2 * state.heads * (state.value_size + 1))
            )
        if experts:
            inner = experts.count * experts.inner_size + experts.shared_size
            count += sparse * hidden * (3 * inner + experts.count)
        return count * item_bytes(self.dtype)

    def activation_bytes(self, tokens: int, rows: int, value_bytes: int = 4) -> int:
        hidden, mixed = self.hidden_size, self.query_width
        token = 3 * hidden + 3 * self.intermediate_size
        if latent := self.latent:
            head = latent.key_size + self.head_size + 2 * latent.rank + latent.value_size
            token += self.heads * head + 2 * latent.query_rank + latent.rank + self.head_size
            mixed = self.heads * latent.value_size
        else:
            token += self.qkv_width + self.query_width * (1 + self.traits.output_gate)
        if self.recurrence:
            state = self.recurrence.state
            token += 2 * state.channels + 2 * state.heads * (state.value_size + 2)
        if experts := self.experts:
            token += experts.chosen * (3 * experts.inner_size + hidden + 4)
            token += 3 * experts.shared_size + 2 * experts.count
        return value_bytes * (tokens * token + rows * (hidden + mixed)) + 4 * rows * self.vocab_size

    def _attention_weights(self) -> int:
        hidden, latent = self.hidden_size, self.latent
        if not latent:
            return (self.qkv_width + self.query_width * (1 + self.traits.output_gate)) * hidden
        head = (latent.key_size + self.head_size) * (latent.query_rank or hidden)
        head += (latent.key_size + latent.value_size) * latent.rank + latent.value_size * hidden
        return self.heads * head + (latent.query_rank + latent.rank + self.head_size) * hidden
