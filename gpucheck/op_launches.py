"""The launches of the family kernels at real models' sizes, on tensors without data.

Whole models would also compile the dense kernels again at each one's widths, which takes longer.
"""

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.backends.interface import Batch
from engine.backends.ops import ExpertWork, LatentCache, ScanWeights, StateCache
from engine.backends.triton.backend import TritonBackend
from engine.models.spec import Dtype, ExpertSpec, LatentSpec, ModelSpec, Recurrence
from gpucheck.shapes import BLOCK_SIZE, FAMILIES, GLM_4_5_EXPERTS


class _Step:
    def __init__(self, backend: TritonBackend, rows: int, tokens: int) -> None:
        self._backend, self._tokens = backend, tokens
        by_token, by_row = self._ints(tokens), self._ints(rows)
        self._batch = Batch(
            *(by_token, by_token, by_token, by_token),
            *(self._ints(rows + 1), by_row, self._ints(rows, 2048), by_row, by_row),
        )

    def _values(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._backend.options.dtype, device=self._backend.device)

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self._backend.device)

    def _ints(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self._backend.device)

    def experts(self, spec: ExpertSpec, hidden: int) -> None:
        backend, tokens, inner = self._backend, self._tokens, spec.inner_size
        ids, weights = self._ints(tokens, spec.chosen), self._floats(tokens, spec.chosen)
        bias = self._floats(spec.count) if spec.has_bias else None
        backend.route(ids, weights, self._floats(tokens, spec.count), bias, spec.routing)
        x = self._values(tokens, hidden)
        if spec.shared_has_gate:
            backend.sigmoid_gate(x, self._values(tokens, 1))
            backend.sigmoid_gate(x, x)
        stacks = (
            self._values(spec.count, 2 * inner, hidden),
            self._values(spec.count, hidden, inner),
        )
        work = ExpertWork(*(self._values(*ids.shape, size) for size in (2 * inner, inner, hidden)))
        backend.run_experts(x, x, stacks, ids, weights, work, spec.shared_size > 0)

    def latent_attention(self, model: ModelSpec, spec: LatentSpec) -> None:
        backend, tokens, width = self._backend, self._tokens, spec.rank + spec.rotary_size
        cache = LatentCache(spec, self._values(1 << 18, BLOCK_SIZE, width))
        queries = self._values(tokens, model.heads, spec.rank)
        rotary = self._values(tokens, model.heads, spec.rotary_size)
        tables = (self._floats(4096, spec.rotary_size), self._values(spec.rank))
        backend.latent_write(rotary, self._values(tokens, width), *tables, 1e-6, cache, self._batch)
        backend.latent_attention(queries, queries, rotary, cache, self._batch, 0.1)

    def recurrence(self, layer: Recurrence) -> None:
        backend, tokens, spec = self._backend, self._tokens, layer.state
        cache = StateCache(
            spec,
            self._floats(256, spec.taps - 1, spec.channels),
            self._floats(256, spec.heads, spec.key_size, spec.value_size),
        )
        x, taps = self._values(tokens, spec.channels), self._floats(spec.taps, spec.channels)
        backend.convolve(x, x, taps, taps[0] if layer.is_mamba else None, cache, self._batch)
        out, by_head = self._values(tokens, spec.heads * spec.value_size), self._floats(spec.heads)
        weights = ScanWeights(by_head, by_head, by_head if layer.is_mamba else None, (0, 1e30))
        gates = self._floats(tokens, spec.heads * (1 if layer.is_mamba else 2))
        backend.scan(out, x.view(tokens, spec.groups, -1), gates, weights, cache, self._batch)
        size = out.shape[1] // (spec.groups if layer.is_mamba else spec.heads)
        backend.gated_norm(out, out, out[0], size, 1e-6, layer.is_mamba)


def launch_families(backend: TritonBackend, dtype: Dtype, rows: int, tokens: int) -> None:
    step = _Step(backend, rows, tokens)
    step.experts(GLM_4_5_EXPERTS, 5120)
    for model in FAMILIES:
        if model.experts:
            step.experts(model.experts, model.hidden_size)
        if model.recurrence:
            step.recurrence(model.recurrence)
        if isinstance(spec := model.cache_specs[0], LatentSpec):
            step.latent_attention(model, replace(spec, dtype=dtype))
