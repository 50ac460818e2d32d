"""The `chunked_scan` option: `Ops.scan` for long rows, as matrix products in plain torch.

Within a chunk, let g[t] be the sum of the log decays up to token t, and u[t] what the token writes
under its key. The memory after token t is then

    exp(g[t]) * M + the sum over j <= t of exp(g[t] - g[j]) * outer(k[j], u[j])

Mamba's u is step * v. The delta rule's depends on the earlier ones, through a triangular system.
Chunks start at multiples of CHUNK, wherever a step starts.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.arguments import Batch, ScanWeights, StateCache
from engine.backends.base import Backend
from engine.models.layers.long_rows import StepRow, long_rows
from engine.models.spec import StateSpec

CHUNK = 32
# So many chunks are prepared at once. A CPU's cache holds one, and a GPU needs fewer launches.
CHUNKS_AT_ONCE = {"cpu": 1, "cuda": 16}
# A decay beyond this leaves nothing that float32 can see. The limit keeps the differences of g
# accurate, and slow denormal numbers out of the products.
_LEAST_LOG_DECAY = -30.0


class _Chunks(NamedTuple):
    """Each is [chunks, groups, a group's heads or 1, CHUNK, columns]. Padding changes no memory."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    log_decays: Tensor  # This is g. It and the next have one column.
    strengths: Tensor  # Mamba's step, or the delta rule's sigmoid(b).


def chunked_scan(
    backend: Backend,
    out: Tensor,
    x: Tensor,
    gates: Tensor,
    weights: ScanWeights,
    cache: StateCache,
    batch: Batch,
) -> None:
    """Takes the arguments of `Ops.scan`, which still gets the rows shorter than a chunk."""

    def usual(out: Tensor, x: Tensor, gates: Tensor, batch: Batch) -> None:
        backend.ops.scan(out, x, gates, weights, cache, batch)

    def run() -> None:
        for row in long_rows(
            batch, lambda positions: len(positions) >= CHUNK, usual, out, x, gates
        ):
            _scan_row(out[row.tokens], x[row.tokens], gates[row.tokens], weights, cache, batch, row)

    backend.runtime.host_call(run)


def _scan_row(
    out: Tensor,
    x: Tensor,
    gates: Tensor,
    weights: ScanWeights,
    cache: StateCache,
    batch: Batch,
    row: StepRow,
) -> None:
    assert batch.states is not None
    memories = cache.memories.unflatten(1, (cache.spec.groups, -1))
    memory = memories[int(batch.states[row.number])]
    if not row.positions.start:
        memory.zero_()
    elif batch.first_states is not None:
        memory.copy_(memories[int(batch.first_states[row.number])])
    saved = [] if batch.saved_states is None else batch.saved_states[row.tokens].tolist()

    span = CHUNK * CHUNKS_AT_ONCE[x.device.type]
    for start in range(-(row.positions.start % CHUNK), len(x), span):
        own, before = slice(max(start, 0), start + span), max(-start, 0)
        chunks = _chunks(x[own], gates[own], before, weights, cache.spec)
        copies = {at: memories[state] for at, state in enumerate(saved[own], before) if state}
        results = _scan_chunks(chunks, memory, copies, weights.skips)
        by_token = results.permute(0, 3, 1, 2, 4).reshape(-1, out.shape[1])
        out[own] = by_token[before : before + len(x[own])]


def _chunks(
    x: Tensor, gates: Tensor, before: int, weights: ScanWeights, spec: StateSpec
) -> _Chunks:
    """`before` tokens of the first chunk belong to an earlier step."""

    def in_chunks(by_token: Tensor, columns: int) -> Tensor:
        shaped = by_token.reshape(len(x), spec.groups, -1, columns)
        if any(padding := (before, -(before + len(x)) % CHUNK)):
            shaped = functional.pad(shaped, (0, 0, 0, 0, 0, 0, *padding))
        return shaped.view(-1, CHUNK, *shaped.shape[1:]).permute(0, 2, 3, 1, 4)

    queries, keys, values = x.float().tensor_split([spec.key_size, 2 * spec.key_size], dim=-1)
    strengths = functional.softplus(gates[:, : spec.heads] + weights.step_biases)
    strengths = strengths.clamp_(*weights.step_limits)
    log_decays = (-weights.rates * strengths).clamp_(min=_LEAST_LOG_DECAY)
    if weights.skips is None:
        queries, keys = (t * (t.square().sum(-1, True) + 1e-6).rsqrt() for t in (queries, keys))
        queries, strengths = queries * spec.key_size**-0.5, gates[:, spec.heads :].sigmoid()
    return _Chunks(
        in_chunks(queries, spec.key_size),
        in_chunks(keys, spec.key_size),
        in_chunks(values, spec.value_size),
        in_chunks(log_decays, 1).cumsum(-2),
        in_chunks(strengths, 1),
    )


def _decays(log_decays: Tensor) -> Tensor:
    return log_decays.clamp(_LEAST_LOG_DECAY, 0).exp_()


def _scan_chunks(
    chunks: _Chunks, memory: Tensor, copies: dict[int, Tensor], skips: Tensor | None
) -> Tensor:
    """Takes `memory` through the chunks. Each of `copies` gets it as it is after that token."""
    queries, keys, values, log_decays, strengths = chunks
    from_start, between = _decays(log_decays), _decays(log_decays - log_decays.mT)
    if skips is None:
        # The solver reads only below the diagonal, and takes the diagonal for ones.
        overlaps = keys @ keys.mT * between * strengths
        solved = torch.linalg.solve_triangular(
            overlaps, torch.diag_embed(strengths[..., 0]), upper=False, unitriangular=True
        )
    writes, results = values.new_empty(values.shape), values.new_empty(values.shape)
    for chunk, (key, log_decay) in enumerate(zip(keys, log_decays, strict=True)):
        if skips is None:
            missing = values[chunk].addcmul(from_start[chunk], key @ memory, value=-1)
            torch.matmul(solved[chunk], missing, out=writes[chunk])
        else:
            torch.mul(values[chunk], strengths[chunk], out=writes[chunk])
        torch.matmul(queries[chunk], memory, out=results[chunk])
        for token, copy in copies.items():
            if token // CHUNK == chunk:
                _advance(copy.copy_(memory), key, writes[chunk], log_decay, token % CHUNK + 1)
        _advance(memory, key, writes[chunk], log_decay, CHUNK)
    within = between.mul_((queries @ keys.mT).tril_())
    results.mul_(from_start).flatten(0, 2).baddbmm_(within.flatten(0, 2), writes.flatten(0, 2))
    if skips is not None:
        results.addcmul_(values, skips.view(*values.shape[1:3], 1, 1))
    return results


def _advance(memory: Tensor, keys: Tensor, writes: Tensor, log_decays: Tensor, count: int) -> None:
    """Takes a memory from a chunk's start through its first so many tokens."""
    last = log_decays[:, :, count - 1 : count]
    faded = writes[:, :, :count] * _decays(last - log_decays[:, :, :count])
    by_head = keys[:, :, :count].expand(*faded.shape[:3], -1).flatten(0, 1)
    memory.mul_(_decays(last)).flatten(0, 1).baddbmm_(by_head.mT, faded.flatten(0, 1))
