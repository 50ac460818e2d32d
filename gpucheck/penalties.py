"""The case for `Sampler.penalize`, against its rule written out token by token."""

import math

import torch
from torch import Tensor

from engine.backends.arguments import Batch, Penalties
from engine.backends.base import Backend
from gpucheck.paged import ints

_TOKEN_IDS = (5, 3, 6, 3, 0, 2, 2)
# Each sample's token, row of counts, uncounted tokens, repetition, frequency, presence and gap.
_SAMPLES = (
    (0, 1, 0, 1.3, 0.0, 0.0, -math.inf),
    (3, 0, 3, 0.8, 0.7, -0.4, -math.inf),  # One of its uncounted tokens comes twice.
    (4, 2, 1, 1.0, -0.3, 1.5, -1.0),
    (5, -1, 1, 2.0, 1.0, 1.0, -0.5),
    (6, -1, 2, 2.0, 1.0, 1.0, -math.inf),
    (6, 2, 2, 2.0, 1.0, 1.0, -math.inf),
)


def _by_the_rule(logits: Tensor, counts: Tensor) -> Tensor:
    expected = logits.clone()
    for x, sample in zip(expected, _SAMPLES, strict=True):
        last, row, uncounted, repetition, frequency, presence, gap = sample
        if row >= 0:
            seen = counts[row].clone()
            for token_id in _TOKEN_IDS[last + 1 - uncounted : last + 1]:
                seen[token_id] += 2
            for token_id in seen.nonzero()[:, 0].tolist():
                value = float(x[token_id])
                value = value / repetition if value > 0 else value * repetition
                times = int(seen[token_id]) // 2
                x[token_id] = value - frequency * times - presence if times else value
        x[x < x.max() + gap] = -math.inf
    return expected


def penalize(backend: Backend, vocab: int) -> None:
    logits, counts = 2 * torch.randn(len(_SAMPLES), vocab), torch.randint(8, (3, vocab)).int()
    counts[torch.rand(3, vocab) < 0.7] = 0
    counts[:, -1], counts[0, 3], counts[1, 1] = 5, 1, 3
    logits[0, 1], logits[1, 6] = torch.nan, -torch.inf
    expected, device = _by_the_rule(logits, counts), backend.device

    columns = list(zip(*_SAMPLES, strict=True))
    logit_tokens, rows, uncounted = (ints(column).to(device) for column in columns[:3])
    amounts = (torch.tensor(column, device=device) for column in columns[3:])
    penalties = Penalties(counts.to(device, copy=True), rows, uncounted, *amounts)
    unread = ints([]).to(device)
    batch = Batch(
        token_ids=ints(_TOKEN_IDS).to(device),
        logit_tokens=logit_tokens,
        feed_rows=unread,
        positions=unread,
        slots=unread,
        query_starts=unread,
        lengths=unread,
        block_tables=unread,
    )
    backend.sampler.penalize(logits := logits.to(device), batch, penalties)
    torch.testing.assert_close(logits.cpu(), expected, rtol=1e-6, atol=2e-6, equal_nan=True)
    assert penalties.counts.cpu().equal(counts), "it wrote the counts"
