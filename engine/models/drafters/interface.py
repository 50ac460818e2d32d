"""What the model runner needs of a drafter's model."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from engine.backends.arguments import Batch, Cache


class DraftModel(Protocol):
    @property
    def reads_hidden_states(self) -> bool:
        """Whether its KV at a position comes from the target's state there, and the next token.

        If not, it comes from the token at that position, as in any decoder.
        """

    def forward(
        self,
        batch: Batch,
        caches: Sequence[Cache],
        layer_cached: Callable[[int], None],
        is_first: bool,
    ) -> Tensor:
        """Is `Model.forward` over the drafter's own caches, with logits by the target's token ids.

        A step's first pass reads the target's hidden states. A further one has one token in each
        row, and reads the states from which the pass before has sampled.
        """

    def resize_buffers(self, max_tokens: int, max_samples: int) -> None: ...
