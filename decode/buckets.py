"""The shapes of a decode worker's graphs, and which of them a step is padded to."""

import bisect
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine.config import EngineSettings
from engine.scheduling.output import StepSize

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

    def _holding(self, rows: int, tokens: int, other_rows: int = 0) -> Bucket | None:
        """Returns the smallest bucket that a step of decode rows can be padded to.

        In lockstep, it must also hold another group's `other_rows`, which may have no drafts.
        """
        others = [StepSize(other_rows, other_rows, True)] if other_rows else []
        return self.holding_all([StepSize(rows, tokens, True), *others])

    def holding_all(self, sizes: Sequence[StepSize]) -> Bucket | None:
        """Returns the smallest bucket that the steps of all a replica's groups can be padded to."""
        if not all(size.decode_only for size in sizes):
            return None
        has_drafts, distinct = any(size.rows < size.tokens for size in sizes), set(sizes)
        most = max(size.tokens for size in sizes)
        large = self.all[bisect.bisect_left(self.all, most, key=lambda b: b.tokens) :]
        alike = (bucket for bucket in large if (bucket.width > 1) == has_drafts)
        fitting = (b for b in alike if all(self._holds(b, s.rows, s.tokens) for s in distinct))
        return next(fitting, None)

    def _holds(self, bucket: Bucket, rows: int, tokens: int) -> bool:
        # Padding tokens have rows of their own, so they never touch a sequence's blocks.
        spare_rows, spare_tokens = bucket.rows - rows, bucket.tokens - tokens
        return 0 <= spare_rows <= spare_tokens <= spare_rows * self._longest_row
