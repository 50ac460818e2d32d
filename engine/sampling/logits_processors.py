"""The logits processors that need the host: grammars, logit_bias and min_tokens.

They work on any backend's logits, after the model's graph, on all rows at once. Each is a function
of a row's parameters and token ids, so it survives a handoff and a resume. Penalties and min_p are
kernels: see sampler.py.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.backends.runtime import Runtime
from engine.protocol.messages import AttemptId, Returned
from engine.sampling.masks import MaskJob, make_masks
from engine.scheduling.output import Row

# This bias is far below what penalties and temperature can make up for, and cannot overflow.
_LAST_RESORT = -1e9


class LogitsProcessors:
    """Processes one step's logits. `rows` are those that sample, in the order of `logits`.

    A row with a draft has several samples, each processed as if the draft before it were right.
    """

    def __init__(self, logits: Tensor, rows: Sequence[Row], runtime: Runtime) -> None:
        self._logits = logits
        # This has each sample's row, and how many of that row's draft tokens it follows.
        self._samples = [(row, ahead) for row in rows for ahead in range(row.sample_count)]
        self._runtime = runtime
        self._complete: set[int] = set()  # The samples at which a grammar has ended.

    def apply_grammars(self, previous: Callable[[], list[int]]) -> dict[AttemptId, Returned]:
        """Masks what each row's grammar forbids. Returns why any row cannot go on.

        `previous` waits for the samples of the step before. This step is already on the device, so
        the masks are made while it runs.
        """
        jobs = {}
        for first, (row, ahead) in enumerate(self._samples):
            if ahead or not row.matcher or row.samples is None:
                continue
            last_id = row.token_ids[-1 - row.drafted]
            if row.feed_row >= 0:
                *held, last_id = previous()[row.feed_row - len(row.assumes) : row.feed_row + 1]
                if row.assumes and (held != list(row.assumes) or last_id < 0):
                    continue  # The row is void, so its grammar stays where it is.
            jobs[first] = MaskJob(row, row.matcher, max(last_id, 0))
        masks, failures = {}, {}
        for first, result in zip(jobs, make_masks([*jobs.values()]), strict=True):
            if isinstance(result, Returned):
                failures[result.key] = result
                continue
            for index, (mask, is_complete) in enumerate(result, first):
                masks[index] = mask
                if is_complete:
                    self._complete.add(index)
        if masks:
            words = self._runtime.upload(
                np.frombuffer(b"".join(masks.values()), np.uint8), torch.uint8
            )
            bits = self._runtime.upload([1 << bit for bit in range(8)], torch.uint8)
            chosen = self._runtime.upload(list(masks), torch.int64)
            self._runtime.host_call(lambda: _bar(self._logits, chosen, words, bits))
        return failures

    def add_biases(self) -> None:
        """Applies `logit_bias`, and bars the stop tokens until `min_tokens`."""
        places, biases = [], []
        for index, (row, ahead) in enumerate(self._samples):
            pairs = list(row.params.logit_bias)
            is_early = (row.samples or 0) + ahead < row.params.min_tokens
            if is_early and index not in self._complete:
                bar = _LAST_RESORT if row.matcher else -math.inf  # A grammar may leave no other.
                pairs += [(token_id, bar) for token_id in row.params.stop_token_ids]
            places += [index * self._logits.shape[1] + token_id for token_id, _ in pairs]
            biases += [bias for _, bias in pairs]
        if places:
            added = self._runtime.upload(biases, torch.float32)
            indices, flat = self._runtime.upload(places, torch.int64), self._logits.view(-1)
            self._runtime.host_call(lambda: flat.index_add_(0, indices, added))


def _bar(logits: Tensor, rows: Tensor, masks: Tensor, bits: Tensor) -> None:
    barred = (masks[:, None] & bits == 0).view(len(rows), -1)[:, : logits.shape[1]]
    logits[rows] = logits[rows].masked_fill_(barred, -torch.inf)
