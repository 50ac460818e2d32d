"""Made-up batches over a paged cache, for any backend's kernels."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.backends.arguments import (
    AttentionOptions,
    Batch,
    LayerCache,
    MlaOptions,
    Norm,
)
from engine.backends.base import Backend
from engine.models.spec import CacheDtype, KVSpec


def ints(values: Iterable[object]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32)


def attention_options(scale: float) -> AttentionOptions:
    """The options for `paged_attention` alone, which reads no angles."""
    return AttentionOptions(scale=scale, cos_sin=torch.empty(0, 0))


def mla_options(scale: float) -> MlaOptions:
    """The options for `latent_attention` alone, which reads no angles and no norm."""
    unread = torch.empty(0, 0)
    return MlaOptions(
        scale=scale, cos_sin=unread, is_interleaved=False, latent_norm=Norm(unread, 0)
    )


class Paged:
    """Rows of (cached, new) tokens over shuffled blocks. Every slot that none sees is NaN."""

    def __init__(
        self,
        rows: Sequence[tuple[int, int]],
        block_size: int,
        heads: int,
        head_size: int,
        first_block: int = 0,
        dtype: CacheDtype | None = None,  # By default, it is the backend's.
        window: int | None = None,
    ) -> None:
        self._rows, self._first_block, self._dtype = rows, first_block, dtype
        self._window = window
        self.heads, self.head_size, self.block_size = heads, head_size, block_size
        width = max(-(-sum(row) // block_size) for row in rows) + 1
        self._tables = first_block + torch.randperm(len(rows) * width).view(len(rows), width).int()
        self.all_slots = self._slots([range(sum(row)) for row in rows])

    def batch(self, backend: Backend) -> Batch:
        """As in a worker's step, rows of one token that come before a longer one are decode's."""
        decode_rows = next((index for index, (_, new) in enumerate(self._rows) if new > 1), 0)
        new = [range(cached, cached + count) for cached, count in self._rows]
        tensors = {
            "positions": ints(itertools.chain(*new)),
            "slots": self._slots(new),
            "query_starts": ints(itertools.accumulate(map(len, new), initial=0)),
            "lengths": ints(map(sum, self._rows)),
            "block_tables": self._tables,
            **dict.fromkeys(("token_ids", "feed_rows", "logit_tokens"), ints([])),
        }
        on_device: dict[str, Any] = {
            name: each.to(backend.device) for name, each in tensors.items()
        }
        return Batch(**on_device, decode_rows=decode_rows)

    def cache(self, backend: Backend, data: Tensor | None = None) -> LayerCache:
        """`data` is [2, every row's tokens, heads, head_size]."""
        dtype: Any = self._dtype or str(backend.options.dtype).removeprefix("torch.")
        blocks = self._first_block + self._tables.numel()
        spec = KVSpec(self.heads, self.head_size, dtype, self._window)
        cache = backend.attention.allocate_cache(spec, blocks, self.block_size)
        for pool in (cache.keys, cache.values):
            pool[self._first_block :] = torch.nan
        if data is not None:
            slots = self.all_slots.to(backend.device)
            backend.attention.write_cache(cache, slots, data.to(backend.device, cache.keys.dtype))
        if window := self._window:
            behind = self._slots([range(max(0, cached - window + 1)) for cached, _ in self._rows])
            lost = torch.full((2, len(behind), self.heads, self.head_size), torch.nan)
            if len(behind):
                lost = lost.to(backend.device, cache.keys.dtype)
                backend.attention.write_cache(cache, behind.to(backend.device), lost)
        return cache

    def _slots(self, spans: Sequence[range]) -> Tensor:
        size = self.block_size
        positions = (torch.arange(span.start, span.stop) for span in spans)
        rows = zip(self._tables, positions, strict=True)
        return torch.cat([table[at // size] * size + at % size for table, at in rows]).int()
