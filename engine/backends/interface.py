"""The interface that models are written against, and that plug-in backends implement.

Kernels write into `out` and allocate nothing that outlives them, so a step can be captured.
Every tensor is contiguous and on the backend's device; index tensors are int32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.models.spec import KVSpec

__all__ = ["Backend", "BackendOptions", "Batch", "KVSpec", "LayerCache", "Sampling"]


@dataclass(frozen=True)
class BackendOptions:
    dtype: torch.dtype  # Of the weights and the KV cache.
    threads: int = 1


@dataclass(frozen=True)
class LayerCache:
    """One layer's pool. The block is each tensor's first dimension; the rest is the backend's."""

    spec: KVSpec
    block_size: int
    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Batch:
    """One step's rows, their tokens laid end to end. A slot is block * block_size + offset."""

    token_ids: Tensor  # [tokens]
    feed_rows: Tensor  # [tokens]: see Backend.feed_tokens
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    query_starts: Tensor  # [rows + 1]
    lengths: Tensor  # [rows]: with this step's tokens
    block_tables: Tensor  # [rows, blocks of the longest possible sequence]
    logit_tokens: Tensor  # [sampling rows]: the tokens whose logits are wanted
    states: Tensor | None = None  # [rows]: where a recurrent model keeps each row's state


@dataclass(frozen=True)
class Sampling:
    temperatures: Tensor  # [sampling rows] float32; 0 is greedy
    top_ks: Tensor  # [sampling rows]; 0 keeps all
    top_ps: Tensor  # [sampling rows] float32
    noise_keys: Tensor  # [sampling rows, 2]: a hash of (seed, choice, position)


class Backend(ABC):
    """Steps run on one thread. `read_cache` and `write_cache` run on another, during steps."""

    def __init__(self, options: BackendOptions) -> None:
        self.options = options
        self.device = torch.device("cpu")
        self.activation_dtype = options.dtype
        self.can_capture = False
        self.can_capture_host_calls = False

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """Records the kernels that `step` calls, and returns what runs them again."""
        raise NotImplementedError(f"{type(self).__name__} cannot capture a step")

    def replay(self, graph: Callable[[], None], live_rows: int) -> None:
        """Runs a captured step of one token per row.

        The rows from `live_rows` on are padding: nothing reads their results, so they may be left
        out.
        """
        graph()

    def replay_drafts(self, graph: Callable[[], None], live_tokens: int) -> None:
        """Runs a captured step of several tokens per row, all of which sample.

        Rows may differ in length, and from the capture's. The tokens from `live_tokens` on are
        padding, in rows of their own.
        """
        graph()

    def host_call(self, call: Callable[[], None]) -> None:
        """Makes a call in its place among a step's kernels: a collective between ranks.

        With `can_capture_host_calls`, a captured step repeats its effect at every replay.
        """
        call()

    @abstractmethod
    def prepare_weight(self, weight: Tensor) -> Any:
        """Copies an [outputs, depth] matrix into the form that `linear` and `embed` read."""

    @abstractmethod
    def allocate_cache(self, spec: KVSpec, blocks: int, block_size: int) -> LayerCache: ...

    @abstractmethod
    def read_cache(self, out: Tensor, cache: LayerCache, slots: Tensor) -> None:
        """Copies tokens to `out`, a [2, tokens, heads, head_size] host tensor: keys, values."""

    @abstractmethod
    def write_cache(self, cache: LayerCache, slots: Tensor, data: Tensor) -> None:
        """The inverse of `read_cache`."""

    @abstractmethod
    def feed_tokens(self, token_ids: Tensor, feed_rows: Tensor, sampled: Tensor) -> None:
        """Where feed_rows[i] >= 0, sets token_ids[i] = max(sampled[feed_rows[i]], 0)."""

    @abstractmethod
    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None: ...

    @abstractmethod
    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, gain: Tensor, epsilon: float
    ) -> None:
        """residual += delta; out = RMSNorm(residual) * gain."""

    @abstractmethod
    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        """out = x @ weight.T + bias. For logits, `out` is float32 whatever `x` is."""

    @abstractmethod
    def rotary_write(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        head_gains: tuple[Tensor, Tensor] | None,
        epsilon: float,
        cache: LayerCache,
        batch: Batch,
    ) -> None:
        """Rotates queries and keys in place, and stores keys and values in the batch's slots.

        `qkv` is [tokens, (query heads + 2 * KV heads) * head_size]. With `head_gains`, each query
        and key head is first RMS-normed. A head's halves pair up: (i, i + head_size / 2).
        """

    @abstractmethod
    def attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, scale: float
    ) -> None:
        """Causal attention over the cache. Slots past a row's length may hold NaN."""

    @abstractmethod
    def gated_activation(self, out: Tensor, gate_up: Tensor) -> None:
        """out = silu(first half) * second half."""

    @abstractmethod
    def select_rows(self, out: Tensor, x: Tensor, indices: Tensor) -> None: ...

    @abstractmethod
    def sample(self, out: Tensor, logits: Tensor, sampling: Sampling) -> None:
        """Draws a token per row, or -1 if the row holds a NaN or its maximum is not finite.

        Greedy takes the first maximum. Otherwise top-k, then top-p, keep the likeliest tokens,
        ties included, and the winner maximises logit / temperature plus the Gumbel noise of
        `engine.backends.reference.gumbel_noise`.
        """
