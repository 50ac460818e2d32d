"""The `cpu` backend's penalties and sampling."""

from torch import Tensor

from engine.backends.arguments import Batch, Penalties, Sampling
from engine.backends.base import Sampler
from engine.backends.cpu.runtime import CpuRuntime


class CpuSampler(Sampler):
    def __init__(self, runtime: CpuRuntime) -> None:
        self._call = runtime.call

    def feed_tokens(self, token_ids: Tensor, feed_rows: Tensor, sampled: Tensor) -> None:
        self._call("feed_tokens", token_ids, feed_rows, sampled, len(token_ids))

    def penalize(self, logits: Tensor, batch: Batch, penalties: Penalties) -> None:
        tokens = (batch.token_ids, batch.logit_tokens)
        counts = (penalties.counts, penalties.rows, penalties.uncounted)
        amounts = (penalties.repetition, penalties.frequency, penalties.presence)
        self._call(
            "penalize", logits, *tokens, *counts, *amounts, penalties.min_p_gaps, *logits.shape
        )

    def sample(self, out: Tensor, logits: Tensor, sampling: Sampling) -> None:
        rules = (sampling.temperatures, sampling.top_ks, sampling.top_ps, sampling.noise_keys)
        self._call("sample", out, logits, *rules, *logits.shape, sampling.skips)
