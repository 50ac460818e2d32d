"""The reference kernels behind version 1 of the interface, for plug-ins that subclass them.

A subclass may set `device` at any time, so each call makes the part that it needs.
"""

from typing import Any

from torch import Tensor

from engine.backends.arguments import AttentionOptions, Norm
from engine.backends.interface import Backend, Batch, KVSpec, LayerCache, Sampling
from engine.backends.reference.attention import ReferenceAttention, attend, rotate_qkv
from engine.backends.reference.matmul import ReferenceMatmul
from engine.backends.reference.ops import ReferenceOps
from engine.backends.reference.sampler import ReferenceSampler


class ReferenceBackend(Backend):
    def prepare_weight(self, weight: Tensor) -> Any:
        return weight.to(self.device, copy=True)

    def allocate_cache(self, spec: KVSpec, blocks: int, block_size: int) -> LayerCache:
        return ReferenceAttention(self.device).allocate_cache(spec, blocks, block_size)

    def read_cache(self, out: Tensor, cache: LayerCache, slots: Tensor) -> None:
        ReferenceAttention(self.device).read_cache(out, cache, slots)

    def write_cache(self, cache: LayerCache, slots: Tensor, data: Tensor) -> None:
        ReferenceAttention(self.device).write_cache(cache, slots, data)

    def feed_tokens(self, token_ids: Tensor, feed_rows: Tensor, sampled: Tensor) -> None:
        ReferenceSampler().feed_tokens(token_ids, feed_rows, sampled)

    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None:
        ReferenceMatmul(self.device, self.options.dtype).embed(out, weight, token_ids)

    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, gain: Tensor, epsilon: float
    ) -> None:
        ReferenceOps().add_norm(out, residual, delta, Norm(gain, epsilon))

    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        ReferenceMatmul(self.device, self.options.dtype).linear(out, x, weight, bias)

    def rotary_write(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        head_gains: tuple[Tensor, Tensor] | None,
        epsilon: float,
        cache: LayerCache,
        batch: Batch,
    ) -> None:
        options = AttentionOptions(
            scale=1, cos_sin=cos_sin, qk_norm_weights=head_gains, qk_norm_epsilon=epsilon
        )
        self.write_cache(cache, batch.slots, rotate_qkv(qkv, cache.spec, batch.positions, options))

    def attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, scale: float
    ) -> None:
        attend(out, qkv, cache, batch, AttentionOptions(scale=scale, cos_sin=qkv[:0]))

    def gated_activation(self, out: Tensor, gate_up: Tensor) -> None:
        ReferenceOps().gated_activation(out, gate_up)

    def select_rows(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        ReferenceOps().select_rows(out, x, indices)

    def sample(self, out: Tensor, logits: Tensor, sampling: Sampling) -> None:
        ReferenceSampler().sample(out, logits, sampling)
