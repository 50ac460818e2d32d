"""What the model runner needs of a model. decoder.py and transformers_impl/ each have one."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from engine.backends.arguments import Batch, Cache


class Collectives(Protocol):
    """What a model needs of its TP group."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def broadcast(self, tensor: Tensor, /) -> None: ...

    def all_reduce(self, tensor: Tensor, /) -> None: ...

    def all_to_all(
        self, out: Tensor, x: Tensor, received: Sequence[int], sent: Sequence[int], /
    ) -> None: ...


class Model(Protocol):
    # The float32 [max samples, vocab] buffer that every result is a view of.
    logits: Tensor

    def forward(
        self,
        batch: Batch,
        caches: Sequence[Cache],
        layer_cached: Callable[[int], None],
        score: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Returns [samples, vocab] logits, valid until the next step. Only rank 0 has any.

        `caches` follow `ModelSpec.cache_specs`, and `layer_cached` is given each one's index once
        its writes are queued on every rank. `score` is given every token's final state, which it
        may pass to `head`.
        """

    def resize_buffers(self, max_tokens: int, max_samples: int) -> None:
        """Prepares for the steps of another role. Graphs captured before this are void."""

    def head(self, states: Tensor) -> Tensor:
        """Returns the logits of up to max samples final states, valid until the next call.

        Every rank must call it alike.
        """
