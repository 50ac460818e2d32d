"""Attention for the tokens of an image that all see each other, as Gemma 3's do.

Backends have only causal attention. So their result for these tokens is replaced by torch's, over
the keys and values that they have cached.
"""

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.arguments import Batch, ImageSpan, LayerCache
from engine.backends.base import Backend
from engine.models.spec.cache import window_start


def attend_both_ways(
    backend: Backend,
    out: Tensor,
    qkv: Tensor,
    cache: LayerCache,
    batch: Batch,
    span: ImageSpan,
    scale: float,
) -> None:
    """It follows the layer's `paged_attention`, in a step that is not being captured."""
    spec, whole, size = cache.spec, span.positions, cache.block_size
    count, window = span.tokens.stop - span.tokens.start, spec.window or whole.stop
    seen = range(window_start(whole.start, window), whole.stop)
    positions = torch.arange(seen.start, seen.stop, dtype=torch.int32, device=out.device)
    slots = torch.empty_like(positions)
    shape = (2, len(seen), spec.heads, spec.head_size)
    stored = out.new_empty(shape, dtype=getattr(torch, spec.dtype))

    def find_slots() -> None:
        # After a prefix hit inside the span, the blocks behind its own tokens' windows are gone.
        # Only the padding below attends to those positions, so any written slot serves.
        held = positions.clamp(min=window_start(whole.stop - count, window))
        slots.copy_(batch.block_tables[span.row].index_select(0, held // size) * size + held % size)

    def attend() -> None:
        keys, values = stored.to(out.dtype).transpose(1, 2)[:, None]
        # The queries are padded to the whole span, so a prefix hit changes the order of no sum.
        queries = functional.pad(qkv[span.tokens, : out.shape[1]], (0, 0, len(whole) - count, 0))
        heads = queries.unflatten(1, (-1, spec.head_size)).transpose(0, 1)[None]
        is_visible = positions[-len(whole) :, None] - positions < window if spec.window else None
        mixed = functional.scaled_dot_product_attention(
            heads, keys, values, is_visible, scale=scale, enable_gqa=True
        )
        out[span.tokens] = mixed[0].transpose(0, 1).flatten(1)[-count:]

    backend.runtime.host_call(find_slots)
    backend.attention.read_cache(stored, cache, slots)
    backend.runtime.host_call(attend)
