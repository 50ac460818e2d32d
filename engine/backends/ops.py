"""The kernels beyond a dense model's: experts, latent attention and recurrent state.

These names are internal. The rules of interface.py hold here too. Tensors have the backend's
activation dtype, unless a comment says otherwise. The engine allocates and copies these caches, so
their layout is the same on every backend.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from engine.backends.interface import Batch
from engine.models.spec import LatentSpec, Routing, StateSpec

# Up to this many, `linear` must not round a float32 result to 16 bits on the way. Those are a
# router's logits or a scan's steps, and a rounded logit picks another expert for 3% of tokens.
EXACT_OUTPUTS = 1024


@dataclass(frozen=True)
class ExpertWork:
    """Room for what each token's chosen experts compute."""

    gate_up: Tensor  # [tokens, chosen, 2 * inner]
    gated: Tensor  # [tokens, chosen, inner]
    outputs: Tensor  # [tokens, chosen, hidden]


@dataclass(frozen=True)
class LatentCache:
    spec: LatentSpec
    latents: Tensor  # [blocks, block_size, rank + rotary_size], in the model's dtype


@dataclass(frozen=True)
class StateCache:
    """In float32, by `Batch.states`. A row that starts at position 0 takes its state for zeros,
    whatever is there. Padding rows all have state 0, so they may write it at the same time.
    """

    spec: StateSpec
    inputs: Tensor  # [states, taps - 1, channels]: the convolution's last inputs, the oldest first
    memories: Tensor  # [states, heads, key_size, value_size]


@dataclass(frozen=True)
class ScanWeights:
    """Each is [heads], in float32."""

    rates: Tensor
    step_biases: Tensor
    skips: Tensor | None  # Mamba's. None: the delta rule.
    step_limits: tuple[float, float]  # Finite.


class LayerOps(ABC):
    """A backend that is also one of these serves every model family."""

    @abstractmethod
    def prepare_stack(self, count: int, read: Callable[[int], Tensor]) -> Any:
        """Copies `count` [outputs, depth] matrices, one at a time, for the next two kernels."""

    @abstractmethod
    def head_linear(self, out: Tensor, x: Tensor, stack: Any) -> None:
        """out[:, h] = x[:, h] @ stack[h].T, for [tokens, heads, ...] tensors."""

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

        An expert is a gated MLP, as `gated_activation` has it: `stacks` are gate_up and down. Only
        the weights of the experts that `ids` names may be read.
        """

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
        """x *= sigmoid(gate). The gate is as wide as x, or has one column."""

    @abstractmethod
    def latent_write(
        self,
        rotary_queries: Tensor,
        latents: Tensor,
        cos_sin: Tensor,
        gain: Tensor,
        epsilon: float,
        cache: LatentCache,
        batch: Batch,
    ) -> None:
        """Rotates the [tokens, heads, rotary_size] queries in place, and stores `latents`.

        Those are [tokens, rank + rotary_size]. The first part is RMS-normed and the second is
        rotated. Halves pair up as in `rotary_write`.
        """

    @abstractmethod
    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rotary_queries: Tensor,
        cache: LatentCache,
        batch: Batch,
        scale: float,
    ) -> None:
        """Causal attention in which all heads share a token's latent: whole as its key, and its
        first part as its value.

        `out` and `queries` are [tokens, heads, rank]. Slots past a row's length may hold NaN.
        """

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
        """out = silu(bias + a causal convolution of each channel), and keeps the last inputs.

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
    def gated_norm(
        self, x: Tensor, gate: Tensor, gain: Tensor, size: int, epsilon: float, gates_first: bool
    ) -> None:
        """RMS-norms each `size` columns of x in place, times `gain`, which is as wide as x.

        It is multiplied by silu(gate) before the norm, or else after it.
        """
