"""The backend interface that models are written against: five parts, each replaceable alone.

Kernels write into `out` and allocate nothing that outlives them, so a step can be captured. Every
tensor is contiguous and on the backend's device. Index tensors are int32, and the others have the
activation dtype unless a docstring says otherwise. Steps run on one thread, while `read_cache`,
`write_cache` and `checksum` run on another. An attention backend may also call `read_cache` in a
step, at the same time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from engine.backends.arguments import (
    AttentionOptions,
    Batch,
    ExpertWork,
    IndexerOptions,
    LatentCache,
    LayerCache,
    LoraWeights,
    MlaOptions,
    Norm,
    Penalties,
    Sampling,
    ScanWeights,
    StateCache,
)
from engine.backends.info import ALL_FEATURES, DENSE_ONLY, Feature
from engine.backends.runtime import Runtime
from engine.models.spec import Activation, KVSpec, Routing
from engine.quantization.weight import Weight

# With up to this many outputs, `linear` must not round a float32 result to 16 bits on the way.
# Such results are a router's logits or a scan's steps, and rounded logits pick another expert for
# 3% of tokens.
EXACT_OUTPUTS = 1024


@dataclass(frozen=True)
class BackendOptions:
    dtype: torch.dtype  # The dtype of dense weights. A cache's spec names the cache's own.
    threads: int = 1
    # With `BackendInfo.shares_weights`, this may name a file for the prepared weights. It is empty
    # at first, and all the workers of a host that hold the same weights get the same one.
    weights_file: str | None = None
    # Whether a row's logits must have the same bits in any batch, and however its prompt was cut.
    batch_invariant: bool = False


class Attention(ABC):
    """Attention and the paged caches that it reads. The latent kernels are the feature "mla"."""

    def prepare_layer(self, spec: KVSpec, options: AttentionOptions) -> AttentionOptions:
        """Is called once as each layer loads, and returns the options that its kernels get.

        A backend may refuse options here, or return a subclass that holds tensors of its own.
        """
        return options

    @abstractmethod
    def allocate_cache(self, spec: KVSpec, blocks: int, block_size: int) -> LayerCache: ...

    @abstractmethod
    def read_cache(self, out: Tensor, cache: LayerCache, slots: Tensor) -> None:
        """Copies the keys and then the values to `out`, which is [2, tokens, heads, head_size].

        `out` has the cache's dtype. It is on the device if the runtime is asynchronous, and on the
        host otherwise.
        """

    @abstractmethod
    def write_cache(self, cache: LayerCache, slots: Tensor, data: Tensor) -> None:
        """Stores what `read_cache` gave. `data` may be mapped read-only."""

    @abstractmethod
    def rotary_write(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        """Norms and rotates queries and keys in place, and stores keys and values in their slots.

        `qkv` is [tokens, (query heads + 2 * KV heads) * head_size]. The kernel may reorder the
        elements of a head, if it treats queries and keys alike.
        """

    @abstractmethod
    def paged_attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        """Computes causal attention over the cache, within its spec's window if it has one.

        Slots past a row's length may hold NaN, and so may those that none of its tokens attends to.
        """

    @abstractmethod
    def latent_write(
        self,
        rotary_queries: Tensor,
        latents: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: MlaOptions,
    ) -> None:
        """Rotates the [tokens, heads, rotary_size] queries in place, and stores `latents`.

        `latents` is [tokens, rank + rotary_size]. Its first part is normed, and its second is
        rotated. Whatever is rotated comes out with its pairs in two halves.
        """

    @abstractmethod
    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rotary_queries: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: MlaOptions,
    ) -> None:
        """Computes causal attention in which all heads share each token's latent.

        The whole latent is the key, and its first part is the value. `out` and `queries` are
        [tokens, heads, rank]. Slots past a row's length may hold NaN.
        """

    # The rest are the feature "sparse_attention". An indexer's keys have a LatentCache of their
    # own, whose rank is their size. A token has the same slot there as among the latents.

    def index_write(
        self,
        queries: Tensor,
        keys: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: IndexerOptions,
    ) -> None:
        """Rotates the [tokens, heads, size] queries in place, and stores the [tokens, size] keys.

        A key is normed, and then rotated. Whatever is rotated has its pairs in two halves.
        """
        raise NotImplementedError

    def choose_tokens(
        self, chosen: Tensor, queries: Tensor, weights: Tensor, cache: LatentCache, batch: Batch
    ) -> None:
        """Lists in the [tokens, top_k] `chosen` the slots that each token is to attend to.

        A token scores its own key and every earlier one as the sum, over its heads, of
        weight * relu(query @ key). `weights` is [tokens, heads] in float32. The best top_k are
        kept, and among equals the earlier. They are listed in the order of their positions. With
        fewer to choose from, the rest of the list is left as it is. Whatever the scores are, NaN
        too, only such slots may be listed. Equal inputs must give every rank the same list.
        """
        raise NotImplementedError

    def sparse_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rotary_queries: Tensor,
        chosen: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: MlaOptions,
    ) -> None:
        """Is `latent_attention` over the slots that `choose_tokens` listed. It reads no others."""
        raise NotImplementedError


class Matmul(ABC):
    """Every kernel that reads a weight matrix. Stacks serve the features "moe" and "mla"."""

    @abstractmethod
    def prepare_weight(self, weight: Weight) -> Any:
        """Copies an [outputs, depth] matrix into the form that `linear` and `embed` read."""

    @abstractmethod
    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        """Sets out = x @ weight.T + bias. For logits, `out` is float32 whatever `x` is."""

    @abstractmethod
    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None: ...

    @abstractmethod
    def prepare_stack(self, count: int, read: Callable[[int], Weight]) -> Any:
        """Copies `count` matrices, one at a time, for `head_linear` or `run_experts`.

        They all have the same `kind`.
        """

    @abstractmethod
    def head_linear(self, out: Tensor, x: Tensor, stack: Any) -> None:
        """Sets out[:, h] = x[:, h] @ stack[h].T, for [tokens, heads, ...] tensors."""

    @abstractmethod
    def run_experts(
        self,
        out: Tensor,
        x: Tensor,
        stacks: tuple[Any, Any],
        ids: Tensor,
        weights: Tensor,
        work: ExpertWork,
        adds: bool,
    ) -> None:
        """Sums each token's chosen experts, by their weights, into `out`, or with `adds` onto it.

        An expert is an MLP with the activation of `work`: `stacks` are gate_up and down. Only the
        weights of the experts that `ids` names may be read.
        """

    def add_lora(self, out: Tensor, x: Tensor, weights: LoraWeights, slots: Tensor) -> None:
        """Adds (x @ a.T) @ b to each part of a token's `out`, with the matrices of its slot.

        A token whose slot is -1 keeps its bits. This is the feature "lora".
        """
        raise NotImplementedError

    # The rest serve experts that ranks divide. Only the last is a feature.

    def prepare_private_stack(self, count: int, read: Callable[[int], Weight]) -> Any:
        """Is `prepare_stack` for matrices that are this rank's alone, so not in `weights_file`."""
        return self.prepare_stack(count, read)

    def run_choices(
        self, x: Tensor, stacks: tuple[Any, Any], ids: Tensor, work: ExpertWork
    ) -> None:
        """Sets work.outputs[token, choice] to that expert's output, with its bias and no weight.

        A negative id names no expert: its output may be anything, and need cost no time. `work` has
        no scales. This is called within a host call.
        """
        rows = ids.numel()
        gate_up, gated, out = (
            each.view(rows, 1, -1) for each in (work.gate_up, work.gated, work.outputs)
        )
        by_row = replace(work, gate_up=gate_up, gated=gated, outputs=torch.empty_like(out))
        inputs = x[:, None].expand(*ids.shape, -1).flatten(0, 1).contiguous()
        ids, ones = ids.view(rows, 1).clamp(min=0), x.new_ones(rows, 1, dtype=torch.float32)
        self.run_experts(out[:, 0], inputs, stacks, ids, ones, by_row, adds=False)

    def matrix_memory(self, stack: Any, index: int) -> list[Tensor]:
        """Returns contiguous views of all that one matrix of a private stack has, scales too.

        Writing another matrix's over them must turn it into that one, also for captured steps, if
        the two have the same kind and sizes. This is the feature "movable_experts".
        """
        raise NotImplementedError


class Ops(ABC):
    """The remaining kernels of a layer: norms, activations, expert routing and recurrence."""

    @abstractmethod
    def add_norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        """Adds `delta` to `residual`, and writes the normed sum to `out`."""

    @abstractmethod
    def gated_activation(self, out: Tensor, gate_up: Tensor) -> None:
        """Sets out = silu(first half) * second half."""

    @abstractmethod
    def select_rows(self, out: Tensor, x: Tensor, indices: Tensor) -> None: ...

    @abstractmethod
    def route(
        self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, rule: Routing
    ) -> None:
        """Chooses experts: `ids` and float32 `weights` are [tokens, chosen], the best first.

        `logits` and `bias` are float32. Scores are the logits' softmax, or with a bias their
        sigmoid. An expert's rank is its score plus its bias. A group's is the sum of its two best,
        and only the best `kept_groups` count. Among equals the lower id wins. The weights are the
        chosen scores, divided by their sum plus 1e-20 if the rule normalises, times its scale.
        Whatever the logits hold, NaN too, every id must name an expert.
        """

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """Sets x *= sigmoid(gate). The gate is as wide as x, or has one column."""

    @abstractmethod
    def convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        """Sets out = silu(bias + a causal convolution of each channel), and keeps the last inputs.

        `taps` is [taps, channels], and its last row meets the token's own input. It and `bias` are
        float32.
        """

    @abstractmethod
    def scan(
        self,
        out: Tensor,
        x: Tensor,
        gates: Tensor,
        weights: ScanWeights,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        """Takes each row's tokens, in order, through every head's [key, value] memory M.

        `x` is [tokens, groups, channels / groups]: a group's query q, its key k, and then a value
        v for each of its heads. `out` is [tokens, heads * value_size]. `gates` is float32, with an
        a for each head, and under the delta rule then a b for each.

            step = softplus(a + step_bias), clamped to step_limits
            M *= exp(-rate * step)
            Mamba:       M += outer(k, step * v);  out = q @ M + skip * v
            delta rule:  q and k are divided by sqrt(their sum of squares + 1e-6)
                         M += outer(k, sigmoid(b) * (v - k @ M));  out = q @ M / sqrt(key_size)
        """

    @abstractmethod
    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm, size: int, gates_first: bool) -> None:
        """Norms each run of `size` columns of x in place. The norm's weight is as wide as x.

        With `gates_first`, x is multiplied by silu(gate) before the norm, and otherwise after it.
        """

    def short_convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        """Is `convolve` without the silu. This is the feature "short_convolution"."""
        raise NotImplementedError

    def sum_choices(self, out: Tensor, outputs: Tensor, weights: Tensor) -> None:
        """Adds each token's [chosen, width] `outputs` onto `out`, by their float32 weights.

        The sum is taken in float32, in the order of the choices. This is called within a host call.
        """
        total = outputs[:, 0] * weights[:, :1]
        for choice in range(1, weights.shape[1]):
            total += outputs[:, choice] * weights[:, choice, None]
        out += total

    # The rest are the feature "elementwise". Each takes [tokens, columns] tensors.

    def activate(self, out: Tensor, x: Tensor, activation: Activation) -> None:
        """If the activation is gated, x is twice as wide as `out`, and its gates come first."""
        raise NotImplementedError

    def scale_add(self, x: Tensor, scale: float, y: Tensor | None = None) -> None:
        """Sets x = scale * (x + y). Logits may be scaled too, which are float32."""
        raise NotImplementedError

    def multiply(self, x: Tensor, y: Tensor) -> None:
        """Sets x *= y."""
        raise NotImplementedError

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Sets the float32 logits to cap * tanh(logits / cap)."""
        raise NotImplementedError

    def sum_squares(self, out: Tensor, x: Tensor, columns: range) -> None:
        """Sets the float32 [tokens, 1] `out` to the sum of the squares of some of x's columns.

        With `norm_by_squares`, it makes an RMS norm over columns that several ranks divide.
        """
        raise NotImplementedError

    def norm_by_squares(
        self, x: Tensor, columns: range, squares: Tensor, count: int, norm: Norm
    ) -> None:
        """Multiplies those columns by norm.weight / sqrt(squares / count + norm.epsilon)."""
        raise NotImplementedError


class Sampler(ABC):
    """Turns logits into tokens, and feeds those to the next step without the host."""

    # If not, `penalize` is called outside a captured step.
    can_capture_penalties = True

    @abstractmethod
    def feed_tokens(self, token_ids: Tensor, feed_rows: Tensor, sampled: Tensor) -> None:
        """Where feed_rows[i] >= 0, sets token_ids[i] = max(sampled[feed_rows[i]], 0)."""

    @abstractmethod
    def penalize(self, logits: Tensor, batch: Batch, penalties: Penalties) -> None:
        """Changes the float32 [samples, vocab] logits in place, in this order. A NaN stays one.

        in the prompt or the output:  x = x / repetition if x > 0 else x * repetition
        n > 0 times in the output:    x = x - frequency * n - presence
        below max(x) + min_p_gap:     x = -inf
        """

    @abstractmethod
    def sample(self, out: Tensor, logits: Tensor, sampling: Sampling) -> None:
        """Draws a token per row, or -1 if the row holds a NaN or its maximum is not finite.

        Greedy takes the first maximum. Otherwise top-k, then top-p, keep the likeliest tokens,
        ties included, and the winner maximises logit / temperature plus `gumbel_noise`.
        """


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A set of parts that work together. `dataclasses.replace` swaps one for another."""

    options: BackendOptions
    activation_dtype: torch.dtype  # Biases and norm weights have it too.
    runtime: Runtime
    attention: Attention
    matmul: Matmul
    ops: Ops
    sampler: Sampler
    # `create_backend` sets these from the backend's BackendInfo.
    formats: frozenset[str] = DENSE_ONLY
    features: frozenset[Feature] = ALL_FEATURES
    records_eager_steps: bool = False

    @property
    def device(self) -> torch.device:
        return self.runtime.device
