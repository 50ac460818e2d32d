"""Causal attention for one row whose keys and values are contiguous, by the best call of SDPA.

Tensors are [tokens, heads, head_size]. The queries are those of the context's last tokens.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN builds a plan for each shape, which takes far longer than a step. So it gets only the first
# chunks of prompts, which are padded to a few lengths.
_WITHOUT_PLANS = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)
_CUDNN_FIRST = (SDPBackend.CUDNN_ATTENTION, *_WITHOUT_PLANS)
_LARGEST_FLASH_HEAD = 256
# A mask is made for so many queries at a time, which bounds its memory and the keys that it hides.
MASKED_QUERIES = 256


def has_flash_kernels(queries: Tensor) -> bool:
    """Whether a GPU has kernels for these that take grouped heads, and are causal with no mask."""
    return queries.element_size() == 2 and queries.shape[-1] <= _LARGEST_FLASH_HEAD


def first_chunk(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """For a row with nothing cached. Its keys may end in padding, which no real token sees."""
    padding = (0, 0, 0, 0, 0, len(keys) - len(queries))
    # cuDNN's plan depends on the strides too, so the queries are made contiguous in any case.
    inputs = _as_batch(functional.pad(queries, padding).contiguous(), keys, values)
    with _preferring(_CUDNN_FIRST, queries):
        mixed = functional.scaled_dot_product_attention(
            *inputs, is_causal=True, scale=scale, enable_gqa=True
        )
    return mixed[0].transpose(0, 1)[: len(queries)]


def later_chunk(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """On a GPU with `has_flash_kernels`, torch runs FlashAttention for this and builds no mask."""
    from torch.nn.attention.bias import causal_lower_right  # Its import takes over a second.

    inputs = _as_batch(queries, keys, values)
    causal = causal_lower_right(len(queries), len(keys))
    with _preferring(_WITHOUT_PLANS, queries):
        mixed = functional.scaled_dot_product_attention(
            *inputs, attn_mask=causal, scale=scale, enable_gqa=True
        )
    return mixed[0].transpose(0, 1)


def one_token(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """The heads that share a KV head count as its tokens, so each key is read once."""
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    _, keys, values = _as_batch(queries, keys, values)
    with _preferring(_WITHOUT_PLANS, queries):
        mixed = functional.scaled_dot_product_attention(grouped, keys, values, scale=scale)
    return mixed.flatten(1, 2)


def masked(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
) -> Tensor:
    """For any row. Not every kernel for masks takes grouped heads, so a KV head is a batch item."""
    cached, window = len(keys) - len(queries), window or len(keys)
    grouped = queries.unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
    keys, values = (
        each.transpose(0, 1)[:, None].expand(*grouped.shape[:2], -1, -1) for each in (keys, values)
    )
    parts = []
    with _preferring(_WITHOUT_PLANS, queries):
        for start in range(0, len(queries), MASKED_QUERIES):
            part, first = grouped[:, :, start : start + MASKED_QUERIES], cached + start
            low, high = max(0, first - window + 1), first + part.shape[2]
            visible = queries.new_ones(part.shape[2], high - low, dtype=torch.bool)
            visible.tril_(first - low).triu_(first - low - window + 1)
            seen = keys[:, :, low:high], values[:, :, low:high]
            parts.append(functional.scaled_dot_product_attention(part, *seen, visible, scale=scale))
    return torch.cat(parts, 2).permute(2, 0, 1, 3).flatten(1, 2)


def _as_batch(*inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = (each[None].transpose(1, 2) for each in inputs)
    return queries, keys, values


def _preferring(
    kernels: tuple[SDPBackend, ...], queries: Tensor
) -> contextlib.AbstractContextManager[Any]:
    if not queries.is_cuda:  # A CPU has one fused kernel, and torch takes it when it can.
        return contextlib.nullcontext()
    return sdpa_kernel(list(kernels), set_priority=True)
