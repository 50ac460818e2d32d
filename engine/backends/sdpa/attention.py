"""Paged attention on torch's SDPA: a row's context is gathered from the cache, and then attended.

The backend keeps its layout of the cache, and the kernels that write and copy it. On a CPU, SDPA
takes every row. On a GPU it takes the long rows of steps with prompts, and the backend's kernel
takes the rest. A CUDA graph fixes its shapes, so there SDPA would gather `max_model_len` tokens for
every row.
"""

import functools
import math
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from engine.backends.arguments import AttentionOptions, Batch, LatentCache, LayerCache, MlaOptions
from engine.backends.base import Backend
from engine.backends.sdpa import LEAST_GPU_TOKENS, dense
from engine.backends.sdpa.rows import LongRow, RowSplit, RowSplitter
from engine.backends.wrapped_attention import WrappedAttention

# On a GPU, first chunks are padded to a multiple of this, so that cuDNN sees few shapes.
PADDED_TOKENS = 256


class SdpaAttention(WrappedAttention):
    def __init__(
        self, backend: Backend, least_tokens: int = LEAST_GPU_TOKENS, multiple: int = PADDED_TOKENS
    ) -> None:
        super().__init__(backend.attention)
        self._runtime = runtime = backend.runtime
        self._on_gpu = runtime.is_async  # Triton's interpreter then takes a GPU's path too.
        sizes = (least_tokens, multiple) if self._on_gpu else (1, 1)
        self._splitter = RowSplitter(runtime, *sizes)
        # The first layer of each kind divides a step's rows for the others.
        self._step_lengths: Tensor | None = None
        self._splits: dict[int | None, RowSplit] = {}
        self._buffers: dict[torch.dtype, Tensor] = {}
        # torch keeps cuDNN's plans for each thread, and a change of role brings a new step thread.
        self._of_thread = threading.local()

    def paged_attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        spec, most_slots = cache.spec, self._most_slots(batch, cache.block_size)

        def own_kernel(batch: Batch, out: Tensor, qkv: Tensor) -> None:
            self.inner.paged_attention(out, qkv, cache, batch, options)

        def attend(row: LongRow) -> None:
            shape = (2, len(row.slots), spec.heads, spec.head_size)
            most = 2 * most_slots * spec.heads * spec.head_size
            stored = self._buffer(getattr(torch, spec.dtype), shape, most)
            self.inner.read_cache(stored, cache, row.slots)
            keys, values = self._widened(stored, qkv.dtype, most)
            queries = qkv[row.tokens, : out.shape[1]].unflatten(1, (-1, spec.head_size))
            mixed = self._attend(queries, keys, values, row.context, options.scale, spec.window)
            out[row.tokens].view_as(mixed).copy_(mixed)

        self._run(batch, cache.block_size, spec.window, attend, own_kernel, out, qkv)

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rotary_queries: Tensor,
        cache: LatentCache,
        batch: Batch,
        options: MlaOptions,
    ) -> None:
        _, block_size, width = cache.latents.shape
        most = self._most_slots(batch, block_size) * width

        def own_kernel(batch: Batch, out: Tensor, queries: Tensor, rotary: Tensor) -> None:
            self.inner.latent_attention(out, queries, rotary, cache, batch, options)

        def attend(row: LongRow) -> None:
            stored = self._buffer(cache.latents.dtype, (len(row.slots), width), most)
            # Not every device can index FP8, so the latents are picked as words.
            words = cache.latents.flatten(0, 1).view(torch.int64)
            torch.index_select(words, 0, row.slots, out=stored.view(torch.int64))
            latents = self._widened(stored, queries.dtype, most)[:, None]
            whole = torch.cat([queries[row.tokens], rotary_queries[row.tokens]], dim=-1)
            # Fused kernels want values as wide as keys, so the rotary part is mixed and dropped.
            mixed = self._attend(whole, latents, latents, row.context, options.scale, None)
            out[row.tokens] = mixed[..., : cache.spec.rank]

        self._run(batch, block_size, None, attend, own_kernel, out, queries, rotary_queries)

    def _run(
        self,
        batch: Batch,
        block_size: int,
        window: int | None,
        attend: Callable[[LongRow], None],
        own_kernel: Callable[..., None],
        out: Tensor,
        *inputs: Tensor,
    ) -> None:
        """`own_kernel` takes a batch, and then `out` and `inputs` for that batch's tokens."""

        def run() -> None:
            split = self._split(batch, block_size, window)
            if not split.long:
                own_kernel(batch, out, *inputs)
            elif short := split.short:
                part = out.new_empty(len(short.tokens), *out.shape[1:])
                own_kernel(short.batch, part, *(x.index_select(0, short.tokens) for x in inputs))
                out.index_copy_(0, short.tokens, part)
            for row in split.long:
                attend(row)

        if self._on_gpu and not (batch.has_prompts and len(out) >= self._splitter.least_tokens):
            own_kernel(batch, out, *inputs)
        else:
            self._runtime.host_call(run)

    def _split(self, batch: Batch, block_size: int, window: int | None) -> RowSplit:
        split = functools.partial(self._splitter.split, batch, block_size, window)
        if not self._on_gpu:  # A CPU's replay brings the same tensors, with new values in them.
            return split()
        if batch.lengths is not self._step_lengths:
            self._step_lengths, self._splits = batch.lengths, {}
        if window not in self._splits:
            self._splits[window] = split()
        return self._splits[window]

    def _attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        context: int,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """The keys and values after the first `context` are padding."""
        is_causal = not window or context <= window
        has_flash = self._on_gpu and dense.has_flash_kernels(queries)
        if has_flash and context == len(queries):
            self._plan_first_chunks(queries, keys, values, scale, window)
        if is_causal and context == len(queries) and (has_flash or not self._on_gpu):
            return dense.first_chunk(queries, keys, values, scale)
        keys, values = keys[:context], values[:context]
        if len(queries) == 1:
            return dense.one_token(queries, keys, values, scale)
        if is_causal and has_flash:
            return dense.later_chunk(queries, keys, values, scale)
        return dense.masked(queries, keys, values, scale, window)

    def _plan_first_chunks(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> None:
        """Runs every padded length up to this one. So the warm-up builds all of cuDNN's plans."""
        kind, step = (queries.shape[1:], keys.shape[1:], scale), self._splitter.multiple
        longest = min(len(keys), self._splitter.padded(window or len(keys)))
        planned = vars(self._of_thread).setdefault("planned_tokens", {})
        for tokens in range(planned.get(kind, 0) + step, longest + 1, step):
            dense.first_chunk(queries[:tokens], keys[:tokens], values[:tokens], scale)
            planned[kind] = tokens

    def _most_slots(self, batch: Batch, block_size: int) -> int:
        return self._splitter.padded(batch.block_tables.shape[1] * block_size)

    def _buffer(self, dtype: torch.dtype, shape: tuple[int, ...], most: int) -> Tensor:
        """A buffer holds the longest context from its first use, so the memory profile sees it."""
        if dtype not in self._buffers or len(self._buffers[dtype]) < most:
            self._buffers[dtype] = torch.empty(most, dtype=dtype, device=self._runtime.device)
        return self._buffers[dtype][: math.prod(shape)].view(shape)

    def _widened(self, stored: Tensor, dtype: torch.dtype, most: int) -> Tensor:
        if stored.dtype == dtype:
            return stored
        return self._buffer(dtype, tuple(stored.shape), most).copy_(stored)
