"""The `triton` backend's penalties and sampling, with a program for each sample."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from engine.backends.arguments import Batch, Penalties, Sampling
from engine.backends.base import Sampler
from engine.backends.triton.kernels import penalize, rowwise, sample
from engine.backends.triton.runtime import TritonRuntime


def _lanes(vocab: int) -> int:
    """How many logits a program takes at a time."""
    return min(4096, next_power_of_2(max(vocab, 512)))


class TritonSampler(Sampler):
    def __init__(self, runtime: TritonRuntime) -> None:
        self._runtime = runtime

    def feed_tokens(self, token_ids: Tensor, feed_rows: Tensor, sampled: Tensor) -> None:
        tokens = len(token_ids)
        arguments = (token_ids, feed_rows, sampled, tokens)
        self._runtime.launch(rowwise.feed_tokens, (cdiv(tokens, 128),), *arguments, BLOCK=128)

    def penalize(self, logits: Tensor, batch: Batch, penalties: Penalties) -> None:
        samples, vocab = logits.shape
        self._runtime.launch(
            penalize.penalize,
            (samples,),
            logits,
            batch.token_ids,
            batch.logit_tokens,
            penalties.counts,
            penalties.rows,
            penalties.uncounted,
            penalties.repetition,
            penalties.frequency,
            penalties.presence,
            penalties.min_p_gaps,
            VOCAB=vocab,
            LANES=_lanes(vocab),
            num_warps=_lanes(vocab) // 256,
        )

    def sample(self, out: Tensor, logits: Tensor, sampling: Sampling) -> None:
        rows, vocab = logits.shape
        lanes = _lanes(vocab)
        self._runtime.launch(
            sample.sample,
            (rows,),
            out,
            logits,
            self._runtime.workspace("gaps", rows * (vocab + lanes)),
            sampling.temperatures,
            sampling.top_ks,
            sampling.top_ps,
            sampling.noise_keys,
            sampling.skips,
            VOCAB=vocab,
            LANES=lanes,
            num_warps=lanes // 256,
        )
