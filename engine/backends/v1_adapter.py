"""Makes a current Backend of a plug-in that was written against version 1 (interface.py).

Each kernel that version 1 has goes to the plug-in. The others are the reference backend's.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from engine.backends import interface as v1
from engine.backends.arguments import AttentionOptions, Batch, LayerCache, Norm, Sampling
from engine.backends.base import Backend
from engine.backends.info import V1_FEATURES
from engine.backends.reference import ReferenceBackend
from engine.backends.reference.attention import (
    ReferenceAttention,
    split_heads,
    spread_pairs,
    widen_angles,
)
from engine.backends.reference.matmul import ReferenceMatmul
from engine.backends.reference.ops import ReferenceOps
from engine.backends.reference.sampler import ReferenceSampler
from engine.backends.runtime import Graph, Runtime
from engine.models.spec import KVSpec
from engine.quantization.weight import Weight


def adapt(plug_in: v1.Backend) -> Backend:
    return Backend(
        options=plug_in.options,
        activation_dtype=plug_in.activation_dtype,
        runtime=_Runtime(plug_in),
        attention=_Attention(plug_in),
        matmul=_Matmul(plug_in),
        ops=_Ops(plug_in),
        sampler=_Sampler(plug_in),
        # The features run in plain torch, which only a subclass of the reference must expect.
        features=V1_FEATURES if isinstance(plug_in, ReferenceBackend) else frozenset(),
    )


@dataclasses.dataclass(frozen=True)
class _Graph:
    """A plug-in's graph, with the one of its two replay methods that suits it."""

    graph: Graph
    replay: Callable[[Graph, int], None]

    def __call__(self) -> None:
        self.graph()


class _Runtime(Runtime):
    def __init__(self, plug_in: v1.Backend) -> None:
        self._plug_in, self.device = plug_in, plug_in.device
        self.can_capture = plug_in.can_capture
        self.can_capture_host_calls = plug_in.can_capture_host_calls

    def capture(self, step: Callable[[], None], tokens_per_row: int = 1) -> Graph:
        replay = self._plug_in.replay if tokens_per_row == 1 else self._plug_in.replay_drafts
        return _Graph(self._plug_in.capture(step), replay)

    def replay(self, graph: Graph, live_tokens: int) -> None:
        assert isinstance(graph, _Graph)
        graph.replay(graph.graph, live_tokens)

    def host_call(self, call: Callable[[], Any]) -> None:
        self._plug_in.host_call(call)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PartlyRotary(AttentionOptions):
    """Options for heads that `spread_pairs` has reordered. Version 1 rotates only whole heads."""

    rotary_size: int


class _Attention(ReferenceAttention):
    def __init__(self, plug_in: v1.Backend) -> None:
        super().__init__(plug_in.device)
        self._plug_in = plug_in
        self._widen_angles = functools.cache(widen_angles)  # Layers share their table.

    def prepare_layer(self, spec: KVSpec, options: AttentionOptions) -> AttentionOptions:
        rotary_size, weights = options.cos_sin.shape[1], options.qk_norm_weights
        if rotary_size == spec.head_size:
            return options
        if weights:
            weights = spread_pairs(weights[0], rotary_size), spread_pairs(weights[1], rotary_size)
        return _PartlyRotary(
            scale=options.scale,
            cos_sin=self._widen_angles(options.cos_sin, spec.head_size),
            qk_norm_weights=weights,
            qk_norm_epsilon=options.qk_norm_epsilon,
            rotary_size=rotary_size,
        )

    def allocate_cache(self, spec: KVSpec, blocks: int, block_size: int) -> LayerCache:
        return self._plug_in.allocate_cache(spec, blocks, block_size)

    def read_cache(self, out: Tensor, cache: LayerCache, slots: Tensor) -> None:
        self._plug_in.read_cache(out, cache, slots)

    def write_cache(self, cache: LayerCache, slots: Tensor, data: Tensor) -> None:
        # Version 1 lets a plug-in alter `data`, which may be another worker's memory.
        self._plug_in.write_cache(cache, slots, data.clone())

    def rotary_write(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        if isinstance(options, _PartlyRotary):
            queries, keys, _ = split_heads(qkv, cache.spec)
            for heads in (queries, keys):
                heads.copy_(spread_pairs(heads, options.rotary_size))
        self._plug_in.rotary_write(
            qkv, options.cos_sin, options.qk_norm_weights, options.qk_norm_epsilon, cache, batch
        )

    def paged_attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, options: AttentionOptions
    ) -> None:
        self._plug_in.attention(out, qkv, cache, batch, options.scale)


class _Matmul(ReferenceMatmul):
    def __init__(self, plug_in: v1.Backend) -> None:
        super().__init__(plug_in.device, plug_in.options.dtype)
        self._plug_in = plug_in

    def prepare_weight(self, weight: Weight) -> Any:
        return self._plug_in.prepare_weight(weight.dequantize(self.dtype))

    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        self._plug_in.linear(out, x, weight, bias)

    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None:
        self._plug_in.embed(out, weight, token_ids)


class _Ops(ReferenceOps):
    def __init__(self, plug_in: v1.Backend) -> None:
        self._plug_in = plug_in

    def add_norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        self._plug_in.add_norm(out, residual, delta, norm.weight, norm.epsilon)

    def gated_activation(self, out: Tensor, gate_up: Tensor) -> None:
        self._plug_in.gated_activation(out, gate_up)

    def select_rows(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        self._plug_in.select_rows(out, x, indices)


class _Sampler(ReferenceSampler):
    def __init__(self, plug_in: v1.Backend) -> None:
        self._plug_in = plug_in

    def feed_tokens(self, token_ids: Tensor, feed_rows: Tensor, sampled: Tensor) -> None:
        self._plug_in.feed_tokens(token_ids, feed_rows, sampled)

    def sample(self, out: Tensor, logits: Tensor, sampling: Sampling) -> None:
        self._plug_in.sample(out, logits, sampling)
