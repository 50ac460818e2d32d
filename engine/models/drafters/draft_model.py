"""A draft model: a whole small decoder that has the model's vocabulary."""

from collections.abc import Callable, Sequence

from torch import Tensor

from engine.backends.arguments import Batch, Cache
from engine.models.decoder import Decoder


class SmallDecoder:
    reads_hidden_states = False

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder

    def resize_buffers(self, max_tokens: int, max_samples: int) -> None:
        self._decoder.resize_buffers(max_tokens, max_samples)

    def forward(
        self,
        batch: Batch,
        caches: Sequence[Cache],
        layer_cached: Callable[[int], None],
        is_first: bool,
    ) -> Tensor:
        return self._decoder.forward(batch, caches, layer_cached)
