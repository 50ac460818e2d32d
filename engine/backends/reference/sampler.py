"""Penalties and seeded sampling in plain torch."""

import torch
from torch import Tensor

from engine.backends.arguments import Batch, Penalties, Sampling
from engine.backends.base import Sampler

_WORD = 0xFFFFFFFF


def gumbel_noise(noise_key: Tensor, vocab_size: int) -> Tensor:
    """Returns one draw per token id, from a hash of the id and the key's two words."""

    def scramble(x: Tensor) -> Tensor:  # MurmurHash3's 32-bit finaliser.
        x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _WORD
        x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _WORD
        return x ^ (x >> 16)

    first, second = noise_key.long() & _WORD
    ids = torch.arange(vocab_size, device=noise_key.device)
    random = scramble((scramble(ids ^ first) + second) & _WORD)
    return -torch.log(-torch.log(((random >> 9).float() + 0.5) / 2**23))


def _keep_likeliest(scores: Tensor, top_k: int, top_p: Tensor) -> Tensor:
    ranked = scores.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        mass = ranked.double().softmax(0).cumsum(0)
        ranked = ranked[: int((mass < top_p).sum()) + 1]
    return scores.masked_fill(scores < ranked[-1], -torch.inf)


class ReferenceSampler(Sampler):
    # Its penalties pass over all logits about ten times, so only steps that have some call them.
    # The graphs of a version 1 plug-in could not hold them either.
    can_capture_penalties = False

    def feed_tokens(self, token_ids: Tensor, feed_rows: Tensor, sampled: Tensor) -> None:
        fed = sampled[feed_rows.clamp(min=0)].clamp(min=0)
        token_ids.copy_(torch.where(feed_rows >= 0, fed, token_ids))

    def penalize(self, logits: Tensor, batch: Batch, penalties: Penalties) -> None:
        """Every sample takes the same operations, so the host never waits for the device."""
        places = torch.arange(len(batch.token_ids), device=logits.device)
        tokens_back = batch.logit_tokens[:, None] - places
        is_uncounted = (tokens_back >= 0) & (tokens_back < penalties.uncounted[:, None])
        counts = penalties.counts[penalties.rows.clamp(min=0)]
        counts.scatter_add_(
            1, batch.token_ids.long().expand_as(tokens_back), 2 * is_uncounted.int()
        )
        counts.masked_fill_(penalties.rows[:, None] < 0, 0)

        repetition = penalties.repetition[:, None]
        x = torch.where(logits > 0, logits / repetition, logits * repetition)
        x = torch.where(counts > 0, x, logits)
        lowered = x - penalties.frequency[:, None] * (counts >> 1) - penalties.presence[:, None]
        x = torch.where(counts > 1, lowered, x)
        floors = x.amax(1) + penalties.min_p_gaps
        logits.copy_(x.masked_fill_(x < floors[:, None], -torch.inf))

    def sample(self, out: Tensor, logits: Tensor, sampling: Sampling) -> None:
        for row, scores in enumerate(logits):
            if not scores.max().isfinite():
                out[row] = -1
                continue
            if temperature := float(sampling.temperatures[row]):
                scores = (scores - scores.max()) / temperature
                scores = _keep_likeliest(scores, int(sampling.top_ks[row]), sampling.top_ps[row])
                scores += gumbel_noise(sampling.noise_keys[row], len(scores))
            out[row] = scores.argmax()
