"""Attention for the tokens of an image that all see each other, as Gemma 3's do.

Backends have only causal attention. So their result for these tokens is replaced by torch's, over
the keys and values that they have cached.
"""

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.arguments import Batch, ImageSpan, LayerCache
from engine.backends.base import Attention
from engine.models.spec.cache import window_start


def attend_both_ways(
    attention: Attention,
    out: Tensor,
    qkv: Tensor,
    cache: LayerCache,
    batch: Batch,
    span: ImageSpan,
    scale: float,
) -> None:
    """It belongs inside a `runtime.host_call`, after the layer's `rotary_write`."""
    spec, whole, device = cache.spec, span.positions, out.device
    count, window = span.tokens.stop - span.tokens.start, spec.window or whole.stop
    seen = torch.arange(window_start(whole.start, window), whole.stop, device=device)
    # After a prefix hit inside the span, the blocks before its own tokens' windows are gone. Those
    # positions are read elsewhere, and only the padding below attends to them.
    held = seen.clamp(min=window_start(whole.stop - count, window))
    blocks = batch.block_tables[span.row].index_select(0, held // cache.block_size)
    slots = (blocks * cache.block_size + held % cache.block_size).int()
    shape = (2, len(seen), spec.heads, spec.head_size)
    attention.read_cache(
        stored := out.new_empty(shape, dtype=getattr(torch, spec.dtype)), cache, slots
    )
    keys, values = stored.to(out.dtype).transpose(1, 2)[:, None]

    # The queries are padded to the whole span, so that a prefix hit changes the order of no sum.
    queries = functional.pad(qkv[span.tokens, : out.shape[1]], (0, 0, len(whole) - count, 0))
    heads = queries.unflatten(1, (-1, spec.head_size)).transpose(0, 1)[None]
    is_visible = seen[-len(whole) :, None] - seen < window
    mixed = functional.scaled_dot_product_attention(
        heads, keys, values, is_visible if spec.window else None, scale=scale, enable_gqa=True
    )
    out[span.tokens] = mixed[0].transpose(0, 1).flatten(1)[-count:]
