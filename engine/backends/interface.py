"""The frozen backend interface of release 0.1.0 (version 1). The live interface is in base.py.

Plug-ins import this module, so its names and signatures must never change. v1_adapter.py makes a
current backend of such a plug-in.

Kernels write into `out` and allocate nothing that outlives them, so a step can be captured.
Every tensor is contiguous and on the backend's device; index tensors are int32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine.backends.arguments import Batch, LayerCache, Sampling
from engine.backends.base import BackendOptions
from engine.models.spec import KVSpec

__all__ = ["Backend", "BackendOptions", "Batch", "KVSpec", "LayerCache", "Sampling"]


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
