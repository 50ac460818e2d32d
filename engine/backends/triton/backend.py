"""The backend interface on the Triton kernels. Each method works out a grid from shapes alone."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.interface import Batch, KVSpec, LayerCache, Sampling
from engine.backends.triton.kernels import attention, frames, rowwise, sample
from engine.backends.triton.launcher import BLOCK
from engine.backends.triton.ops import TritonOps
from engine.backends.triton.tiling import tile_attention

_SAMPLE_LANES = 4096


class TritonBackend(TritonOps):
    """The pool is [blocks, block_size, heads, head_size]. Activations have the model's dtype."""

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return self.streams.capture(step)

    def prepare_weight(self, weight: Tensor) -> Any:
        return weight.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def allocate_cache(self, spec: KVSpec, blocks: int, block_size: int) -> LayerCache:
        shape = (2, blocks, block_size, spec.heads, spec.head_size)
        keys, values = torch.empty(shape, dtype=self.options.dtype, device=self.device)
        return LayerCache(spec, block_size, keys, values)

    def read_cache(self, out: Tensor, cache: LayerCache, slots: Tensor) -> None:
        self._copy_tokens(out, cache, slots, into_cache=False)

    def write_cache(self, cache: LayerCache, slots: Tensor, data: Tensor) -> None:
        self._copy_tokens(data, cache, slots, into_cache=True)

    def checksum(self, out: Tensor, data: Tensor) -> None:
        words = data.view(torch.int64)
        out.zero_()
        self._launch(frames.checksum, (cdiv(len(words), 4096),), out, words, len(words), BLOCK=4096)

    def feed_tokens(self, token_ids: Tensor, feed_rows: Tensor, sampled: Tensor) -> None:
        tokens = len(token_ids)
        arguments = (token_ids, feed_rows, sampled, tokens)
        self._launch(rowwise.feed_tokens, (cdiv(tokens, 128),), *arguments, BLOCK=128)

    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None:
        self.select_rows(out, weight, token_ids)

    def select_rows(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        torch.index_select(x, 0, indices, out=out)

    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, gain: Tensor, epsilon: float
    ) -> None:
        tokens, width = out.shape
        block = next_power_of_2(width)
        self._launch(
            rowwise.add_norm,
            (tokens,),
            *(out, residual, delta, gain, float(epsilon)),
            WIDTH=width,
            BLOCK=block,
            num_warps=max(1, min(16, block // 512)),
        )

    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        if out.dtype != x.dtype:
            self.streams.wide_product(out, x, weight.t())
            if bias is not None:
                out += bias
        elif bias is None:
            torch.mm(x, weight.t(), out=out)
        else:
            torch.addmm(bias, x, weight.t(), out=out)

    def rotary_write(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        head_gains: tuple[Tensor, Tensor] | None,
        epsilon: float,
        cache: LayerCache,
        batch: Batch,
    ) -> None:
        spec = cache.spec
        all_heads, block = qkv.shape[1] // spec.head_size, 2 * BLOCK // spec.head_size
        self._launch(
            rowwise.rotary_write,
            (len(qkv), cdiv(all_heads, block)),
            *(qkv, cache.keys, cache.values, cos_sin, batch.positions, batch.slots),
            *(head_gains or (None, None)),
            float(epsilon),
            HEADS=all_heads - 2 * spec.heads,
            KV_HEADS=spec.heads,
            HEAD_SIZE=spec.head_size,
            BLOCK=block,
        )

    def attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, scale: float
    ) -> None:
        spec, tokens = cache.spec, len(out)
        heads = out.shape[1] // spec.head_size
        rows, table_width = batch.block_tables.shape
        tiling = tile_attention(spec, heads // spec.heads, rows, tokens, self.streams.processors)
        with self._merging(out, spec.head_size, tiling) as outputs:
            self._launch(
                attention.paged_attention,
                (tiling.tiles * spec.heads, tiling.splits),
                *(*outputs, qkv, cache.keys, cache.values),
                *(batch.query_starts, batch.lengths, batch.block_tables, rows, table_width),
                scale * math.log2(math.e),
                KV_HEADS=spec.heads,
                GROUP=heads // spec.heads,
                HEAD_SIZE=spec.head_size,
                BLOCK_SIZE=cache.block_size,
                QUERIES=tiling.queries,
                KEYS=tiling.keys,
                WIDEN=self._widens(qkv.dtype),
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )

    def gated_activation(self, out: Tensor, gate_up: Tensor) -> None:
        tokens, width = out.shape
        grid = (tokens, cdiv(width, BLOCK))
        self._launch(rowwise.gated_activation, grid, out, gate_up, WIDTH=width, BLOCK=BLOCK)

    def sample(self, out: Tensor, logits: Tensor, sampling: Sampling) -> None:
        rows, vocab = logits.shape
        lanes = min(_SAMPLE_LANES, next_power_of_2(max(vocab, 512)))
        self._launch(
            sample.sample,
            (rows,),
            *(out, logits, self._workspace("gaps", rows * (vocab + lanes))),
            *(sampling.temperatures, sampling.top_ks, sampling.top_ps, sampling.noise_keys),
            VOCAB=vocab,
            LANES=lanes,
            num_warps=lanes // 256,
        )

    def _copy_tokens(
        self, flat: Tensor, cache: LayerCache, slots: Tensor, into_cache: bool
    ) -> None:
        width = cache.spec.heads * cache.spec.head_size
        columns = min(BLOCK, next_power_of_2(width))
        per_program = 2 * BLOCK // columns
        self._launch(
            frames.copy_tokens,
            (cdiv(len(slots), per_program), cdiv(width, columns)),
            *(flat, cache.keys, cache.values, slots, len(slots)),
            INTO_CACHE=into_cache,
            WIDTH=width,
            TOKENS=per_program,
            COLUMNS=columns,
        )
