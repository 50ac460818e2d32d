"""A step's inputs, as a pooling model takes them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.backends.runtime import Runtime


class PoolingInput(NamedTuple):
    token_ids: Sequence[int]
    second_start: int  # The tokens from here on have the token type 1.
    skipped_tokens: int = 0


class PoolingBatch:
    """The inputs lie end to end, without padding."""

    def __init__(self, inputs: Sequence[PoolingInput], runtime: Runtime) -> None:
        def upload(values: np.ndarray) -> Tensor:
            return runtime.upload(values, torch.int64)

        self.lengths = [len(each.token_ids) for each in inputs]
        token_ids = itertools.chain.from_iterable(each.token_ids for each in inputs)
        ends = np.cumsum(self.lengths)
        starts, owners = ends - self.lengths, np.repeat(np.arange(len(inputs)), self.lengths)
        positions = np.arange(len(owners)) - starts[owners]
        second_starts = np.array([each.second_start for each in inputs])
        # These have an entry for each token.
        self.token_ids = upload(np.fromiter(token_ids, np.int64))
        self.token_types = upload(positions >= second_starts[owners])
        self.owners, self.positions = upload(owners), upload(positions)
        # These have an entry for each input. The first two are indices of tokens.
        self.firsts, self.lasts = upload(starts), upload(ends - 1)
        self.skipped_tokens = upload(np.array([each.skipped_tokens for each in inputs]))
