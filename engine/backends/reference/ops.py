"""Norms, activations, expert routing and recurrence in plain torch."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.arguments import Batch, Norm, ScanWeights, StateCache
from engine.backends.base import Ops
from engine.backends.reference.attention import rms_norm, rows_of
from engine.models.spec import Activation, Routing


def _state(states: Tensor, batch: Batch, row: int, position: int) -> Tensor:
    assert batch.states is not None
    state = states[int(batch.states[row])]
    if not position:
        return state.zero_()
    return (
        state if batch.first_states is None else state.copy_(states[int(batch.first_states[row])])
    )


def _saved_states(batch: Batch, tokens: slice) -> dict[int, int]:
    """Returns the state that is to be saved after each of a row's tokens that has one."""
    saved = [] if batch.saved_states is None else batch.saved_states[tokens].tolist()
    return {token: state for token, state in enumerate(saved, tokens.start) if state}


def _convolved(
    x: Tensor, taps: Tensor, bias: Tensor | None, cache: StateCache, batch: Batch
) -> Iterator[tuple[slice, Tensor]]:
    for row, tokens, first in rows_of(batch):
        state = _state(cache.inputs, batch, row, first)
        inputs = torch.cat([state, x[tokens].float()])
        state.copy_(inputs[-len(state) :])
        for token, saved in _saved_states(batch, tokens).items():
            cache.inputs[saved] = inputs[token - tokens.start + 1 :][: len(state)]
        mixed = (inputs.unfold(0, len(taps), 1) * taps.T).sum(-1)
        yield tokens, mixed if bias is None else mixed + bias


def activated(x: Tensor, activation: Activation) -> Tensor:
    gate, up = x.chunk(2, dim=-1) if activation.is_gated else (x, x.new_ones(1))
    match activation.function:
        case "silu":
            return functional.silu(gate) * up
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * up
        case "relu2":
            return gate.relu().square() * up
        case "clamped_silu":
            gate, up = (
                gate.clamp(max=activation.limit),
                up.clamp(-activation.limit, activation.limit),
            )
            return gate * (activation.alpha * gate).sigmoid() * (up + 1)


def _best(ranks: Tensor, count: int) -> Tensor:
    return ranks.sort(dim=-1, descending=True, stable=True).indices[:, :count]


class ReferenceOps(Ops):
    def add_norm(self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm) -> None:
        if delta is not None:
            residual += delta
        out.copy_(rms_norm(residual, norm.weight, norm.epsilon))

    def gated_activation(self, out: Tensor, gate_up: Tensor) -> None:
        gate, up = gate_up.chunk(2, dim=-1)
        out.copy_(functional.silu(gate) * up)

    def select_rows(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        out.copy_(x[indices])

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

    def convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        for tokens, mixed in _convolved(x, taps, bias, cache, batch):
            out[tokens] = functional.silu(mixed)

    def short_convolve(
        self,
        out: Tensor,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        cache: StateCache,
        batch: Batch,
    ) -> None:
        for tokens, mixed in _convolved(x, taps, bias, cache, batch):
            out[tokens] = mixed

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
        for row, tokens, first in rows_of(batch):
            memory, saved = _state(cache.memories, batch, row, first), _saved_states(batch, tokens)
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
                if token in saved:
                    cache.memories[saved[token]] = memory

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm, size: int, gates_first: bool) -> None:
        factors = functional.silu(gate.float())
        parts = (x * factors if gates_first else x.float()).unflatten(1, (-1, size))
        normed = functional.rms_norm(parts, (size,), None, norm.epsilon).flatten(1) * norm.weight
        x.copy_(normed if gates_first else normed * factors)

    def activate(self, out: Tensor, x: Tensor, activation: Activation) -> None:
        out.copy_(activated(x.float(), activation))

    def scale_add(self, x: Tensor, scale: float, y: Tensor | None = None) -> None:
        x.copy_(scale * (x.float() if y is None else x.float() + y))

    def multiply(self, x: Tensor, y: Tensor) -> None:
        x *= y

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def sum_squares(self, out: Tensor, x: Tensor, columns: range) -> None:
        out.copy_(x[:, columns.start : columns.stop].float().square().sum(1, keepdim=True))

    def norm_by_squares(
        self, x: Tensor, columns: range, squares: Tensor, count: int, norm: Norm
    ) -> None:
        x[:, columns.start : columns.stop] *= (squares / count + norm.epsilon).rsqrt() * norm.weight
