"""The `expand_latents` option: long rows attend to keys and values, in plain torch.

A pair of tokens then costs a head's size, where it would cost the latent's. In return, each step
expands the row's whole context, one span at a time.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from engine.backends.arguments import Batch, LatentCache
from engine.backends.reference.attention import read_latents, slots_of
from engine.models.layers.base import Matrix
from engine.models.layers.builder import SublayerBuilder
from engine.models.layers.long_rows import StepRow, long_rows
from engine.models.spec import MlaSpec

LEAST_TOKENS = 32
SPAN = 512  # So many positions are expanded at a time. Spans start at its multiples.
QUERY_BLOCK = 128  # The scores of so many tokens against one span are held at a time.


def gains(spec: MlaSpec, positions: range) -> bool:
    """Counts multiplications. Expanding a new token costs what absorbing its query would."""
    new, cached = len(positions), positions.start
    rank, head_size = spec.kv_lora_rank, spec.key_size + spec.value_size
    saved = new * (cached + new // 2) * (2 * rank - head_size)
    return new >= LEAST_TOKENS and saved > cached * rank * head_size


class ExpandedLatents:
    def __init__(self, builder: SublayerBuilder[MlaSpec], keys: Matrix, values: Matrix) -> None:
        self._spec, self._runtime = builder.own, builder.backend.runtime
        self._to_keys, self._to_values = builder.linear(keys), builder.linear(values)

    def __call__(
        self,
        usual: Callable[[Tensor, Tensor, Tensor, LatentCache, Batch], None],
        out: Tensor,
        queries: Tensor,
        rotary: Tensor,
        cache: LatentCache,
        batch: Batch,
    ) -> None:
        """`usual` takes the same [tokens, heads, ...] tensors, for the rows that would not gain."""

        def others(out: Tensor, queries: Tensor, rotary: Tensor, batch: Batch) -> None:
            usual(out, queries, rotary, cache, batch)

        def run() -> None:
            is_long = functools.partial(gains, self._spec)
            for row in long_rows(batch, is_long, others, out, queries, rotary):
                whole = torch.cat([queries[row.tokens], rotary[row.tokens]], dim=-1)
                out[row.tokens] = self._attend(whole, cache, batch, row)

        self._runtime.host_call(run)

    def _attend(self, queries: Tensor, cache: LatentCache, batch: Batch, row: StepRow) -> Tensor:
        """The softmax is taken online: each span rescales what the earlier ones have summed."""
        dtype, positions = queries.dtype, row.positions
        # Scores are in units of log 2, since torch's exp2 is several times as fast as its exp.
        queries = (queries.float() * (self._spec.scale * math.log2(math.e))).transpose(0, 1)
        # A block's tensors are contiguous, so products can add to them in place.
        blocks = [_Block(part, self._spec.value_size) for part in queries.split(QUERY_BLOCK, 1)]
        for start in range(0, positions.stop, SPAN):
            span = range(start, min(start + SPAN, positions.stop))
            latents = read_latents(cache, slots_of(cache, batch, row.number, span))
            keys, values = self._expand(latents.to(dtype))
            for block, first in zip(blocks, positions[::QUERY_BLOCK], strict=True):
                block.attend(keys, values, first - start)
        return torch.cat([block.mixed / block.mass for block in blocks], 1).transpose(0, 1)

    def _expand(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Returns keys and values as [heads, positions, size], in float32."""
        spec, count = self._spec, len(latents)
        compressed = latents[:, : spec.kv_lora_rank].contiguous()
        keys, values = (
            project(latents.new_empty(count, spec.heads * size), compressed)
            .view(count, spec.heads, size)
            .transpose(0, 1)
            for project, size in (
                (self._to_keys, spec.key_size),
                (self._to_values, spec.value_size),
            )
        )
        rotary = latents[:, spec.kv_lora_rank :].expand(spec.heads, -1, -1)
        return torch.cat([keys, rotary], dim=-1).float(), values.float().contiguous()


class _Block:
    """Some tokens' queries on their way through the context. Tensors are [heads, tokens, ...]."""

    def __init__(self, queries: Tensor, value_size: int) -> None:
        self._queries = queries.contiguous()
        self._top = queries.new_full((*queries.shape[:2], 1), -torch.inf)
        self.mass = torch.zeros_like(self._top)
        self.mixed = queries.new_zeros(*queries.shape[:2], value_size)

    def attend(self, keys: Tensor, values: Tensor, first: int) -> None:
        """`first` is the first token's position, counted from that of the first key."""
        tokens = self._queries.shape[1]
        seen = min(first + tokens, keys.shape[1])
        if seen <= 0:
            return
        scores = self._queries @ keys[:, :seen].mT
        if (edge := max(first + 1, 0)) < seen:
            is_later = scores.new_ones(tokens, seen - edge, dtype=torch.bool).triu_(
                first + 1 - edge
            )
            scores[..., edge:].masked_fill_(is_later, -torch.inf)
        top = torch.maximum(self._top, scores.amax(-1, keepdim=True))
        fade, self._top = (self._top - top).exp2_(), top
        weights = scores.sub_(top).exp2_()
        self.mass.mul_(fade).add_(weights.sum(-1, keepdim=True))
        self.mixed.mul_(fade).baddbmm_(weights, values[:, :seen])
