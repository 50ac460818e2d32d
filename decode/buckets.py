"""The shapes of a decode worker's graphs, and which of them a step is padded to."""

import bisect
import functools
from collections.abc import Iterable
from typing import NamedTuple

from engine.config import EngineSettings

_REMEMBERED_STEPS = 1 << 16


class Bucket(NamedTuple):
    rows: int
    width: int  # This counts tokens per row. Rows may differ, and padding makes up the sum.

    @property
    def tokens(self) -> int:
        return self.rows * self.width


class Buckets:
    def __init__(self, settings: EngineSettings, capture_sizes: Iterable[int]) -> None:
        """Sizes count tokens. Each gives a graph for plain rows, and a few for rows with drafts."""
        self._longest_row = settings.max_model_len
        buckets = set()
        for size in capture_sizes:
            buckets.add(Bucket(min(size, settings.capacity.max_num_seqs), 1))
            tokens = min(size, settings.max_verified_tokens)
            width = min(1 + settings.speculative_tokens, tokens, self._longest_row)
            while width > 1:  # The narrower ones are for steps in which only some rows draft.
                buckets.add(Bucket(tokens // width, width))
                width = (width + 1) // 2
        self.all = sorted(buckets, key=lambda bucket: (bucket.tokens, bucket.rows))
        self.holding = functools.lru_cache(_REMEMBERED_STEPS)(self._holding)

    def _holding(self, *steps: tuple[int, int]) -> Bucket | None:
        """Returns the smallest bucket that each of these steps of decode rows can be padded to.

        A step is its rows and its tokens. Groups in lockstep have one each.
        """
        has_drafts = any(rows < tokens for rows, tokens in steps)
        most = max(tokens for _, tokens in steps)
        large = self.all[bisect.bisect_left(self.all, most, key=lambda b: b.tokens) :]
        alike = (bucket for bucket in large if (bucket.width > 1) == has_drafts)
        fitting = (b for b in alike if all(self._holds(b, *step) for step in steps))
        return next(fitting, None)

    def _holds(self, bucket: Bucket, rows: int, tokens: int) -> bool:
        # Padding tokens have rows of their own, so they never touch a sequence's blocks.
        spare_rows, spare_tokens = bucket.rows - rows, bucket.tokens - tokens
        return 0 <= spare_rows <= spare_tokens <= spare_rows * self._longest_row
