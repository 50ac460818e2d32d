"""The `reference` backend's kernels for experts, latent attention and recurrent state."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.interface import Batch
from engine.backends.ops import ExpertWork, LatentCache, LayerOps, ScanWeights, StateCache
from engine.models.spec import Routing


def rotate(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """`heads` is [tokens, heads, size], and `cos_sin` has a row for each token."""
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _rows(batch: Batch) -> Iterator[tuple[int, slice, int]]:
    """Each row, its tokens, and the position of the first."""
    spans = itertools.pairwise(batch.query_starts.tolist())
    for row, ((start, end), length) in enumerate(zip(spans, batch.lengths.tolist(), strict=True)):
        yield row, slice(start, end), length - (end - start)


def _state(pool: Tensor, batch: Batch, row: int, position: int) -> Tensor:
    assert batch.states is not None
    state = pool[int(batch.states[row])]
    return state if position else state.zero_()


def _best(ranks: Tensor, count: int) -> Tensor:
    return ranks.sort(dim=-1, descending=True, stable=True).indices[:, :count]


class ReferenceOps(LayerOps):
    device: torch.device

    def prepare_stack(self, count: int, read: Callable[[int], Tensor]) -> Any:
        return [read(index).to(self.device, copy=True) for index in range(count)]

    def head_linear(self, out: Tensor, x: Tensor, stack: Any) -> None:
        for head, weight in enumerate(stack):
            out[:, head] = functional.linear(x[:, head], weight)

    def run_experts(
        self,
        out: Tensor,
        x: Tensor,
        stacks: tuple[Any, Any],
        ids: Tensor,
        weights: Tensor,
        work: ExpertWork,
        adds: bool,
    ) -> None:
        for expert in ids.unique().tolist():
            tokens, places = torch.where(ids == expert)
            gate, up = functional.linear(x[tokens], stacks[0][expert]).chunk(2, dim=-1)
            gated = functional.silu(gate) * up
            work.outputs[tokens, places] = functional.linear(gated, stacks[1][expert])
        total = (work.outputs * weights[..., None]).sum(1)
        out.copy_(out + total if adds else total)

    def route(
        self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, rule: Routing
    ) -> None:
        scores = logits.softmax(-1) if bias is None else logits.sigmoid()
        ranks = scores if bias is None else scores + bias
        if rule.kept_groups < rule.groups:
            groups = ranks.unflatten(1, (rule.groups, -1))
            kept = _best(groups.topk(2).values.sum(-1), rule.kept_groups)
            is_out = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, kept, False)
            ranks = groups.masked_fill(is_out[..., None], -torch.inf).flatten(1)
        chosen = scores.gather(1, best := _best(ranks, ids.shape[1]))
        if rule.normalises:
            chosen /= chosen.sum(-1, keepdim=True) + 1e-20
        ids.copy_(best)
        weights.copy_(chosen * rule.scale)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        x *= gate.float().sigmoid()

    def latent_write(
        self,
        rotary_queries: Tensor,
        latents: Tensor,
        cos_sin: Tensor,
        gain: Tensor,
        epsilon: float,
        cache: LatentCache,
        batch: Batch,
    ) -> None:
        angles, rank = cos_sin[batch.positions], cache.spec.rank
        rotary_queries.copy_(rotate(rotary_queries, angles))
        normed = functional.rms_norm(latents[:, :rank].float(), (rank,), gain.float(), epsilon)
        stored = torch.cat([normed, rotate(latents[:, None, rank:], angles)[:, 0]], dim=1)
        cache.latents.flatten(0, 1)[batch.slots] = stored.to(cache.latents)

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        rotary_queries: Tensor,
        cache: LatentCache,
        batch: Batch,
        scale: float,
    ) -> None:
        for row, tokens, first in _rows(batch):
            query = torch.cat([queries[tokens], rotary_queries[tokens]], dim=-1).float()
            length = first + len(query)
            blocks = batch.block_tables[row, : -(-length // cache.latents.shape[1])]
            latents = cache.latents[blocks].flatten(0, 1)[:length].float()
            positions = torch.arange(length, device=self.device)
            is_later = positions > positions[first:, None, None]
            scores = (query @ latents.T * scale).masked_fill(is_later, -torch.inf)
            out[tokens] = scores.softmax(-1) @ latents[:, : cache.spec.rank]

    def convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        for row, tokens, first in _rows(batch):
            state = _state(cache.inputs, batch, row, first)
            inputs = torch.cat([state, x[tokens].float()])
            mixed = (inputs.unfold(0, len(taps), 1) * taps.T).sum(-1)
            out[tokens] = functional.silu(mixed if bias is None else mixed + bias)
            state.copy_(inputs[-len(state) :])

    def scan(
        self,
        out: Tensor,
        x: Tensor,
        gates: Tensor,
        weights: ScanWeights,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        spec = cache.spec
        *keyed, values = x.float().tensor_split([spec.key_size, 2 * spec.key_size], dim=-1)
        values = values.reshape(len(x), spec.heads, spec.value_size)
        if weights.skips is None:
            keyed = [part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in keyed]
        queries, keys = (part.repeat_interleave(spec.heads // spec.groups, 1) for part in keyed)
        steps = functional.softplus(gates[:, : spec.heads] + weights.step_biases)
        steps = steps.clamp(*weights.step_limits)
        for row, tokens, first in _rows(batch):
            memory = _state(cache.memories, batch, row, first)
            for token in range(tokens.start, tokens.stop):
                query, key, value = queries[token, :, None], keys[token, :, None], values[token]
                memory *= torch.exp(-weights.rates * steps[token])[:, None, None]
                if weights.skips is None:
                    change = gates[token, spec.heads :, None].sigmoid() * (
                        value - (key @ memory)[:, 0]
                    )
                    memory += key.mT * change[:, None]
                    out[token] = (query @ memory).flatten() * spec.key_size**-0.5
                else:
                    memory += key.mT * (steps[token, :, None] * value)[:, None]
                    out[token] = ((query @ memory)[:, 0] + weights.skips[:, None] * value).flatten()

    def gated_norm(
        self, x: Tensor, gate: Tensor, gain: Tensor, size: int, epsilon: float, gates_first: bool
    ) -> None:
        factors = functional.silu(gate.float())
        parts = (x * factors if gates_first else x.float()).unflatten(1, (-1, size))
        normed = functional.rms_norm(parts, (size,), None, epsilon).flatten(1) * gain
        x.copy_(normed if gates_first else normed * factors)
