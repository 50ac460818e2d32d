"""What each rank of a prefill worker is told to do with the KV store, one operation at a time.

Blocks pass through a rank's landing buffer: CopyOut then Put, or Get then CopyIn. So the store
never reads or writes the cache, and only the two copies name its blocks.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec

from engine.scheduling.events import Op
from kvtransfer.store.layout import Place

ErrorKind = Literal["timeout", "error", "corrupt", "full"]
# After one of these, the store is left alone until a probe succeeds.
OUTAGES: tuple[ErrorKind, ...] = ("timeout", "error")


class Outcome(msgspec.Struct, frozen=True):
    missing: tuple[int, ...] = ()  # It failed for the hashes at these rising indices.
    error_kind: ErrorKind | None = None
    detail: str = ""

    @classmethod
    def of_ranks(cls, outcomes: Sequence["Outcome"]) -> "Outcome":
        """A block counts only if every rank has its part."""
        missing = tuple(sorted({place for outcome in outcomes for place in outcome.missing}))
        worst = max(
            outcomes, key=lambda outcome: (outcome.error_kind in OUTAGES, bool(outcome.error_kind))
        )
        return cls(missing, worst.error_kind, worst.detail)

    def leading(self, total: int) -> int:
        """Counts the blocks before the first gap, since the others are of no use."""
        return self.missing[0] if self.missing else total


class _Call(Op, frozen=True):
    result_type = Outcome

    hashes: Sequence[bytes] = ()


class Probe(_Call, frozen=True):
    """Reads the health key, which needs the master and the segment server. It connects first."""


class Find(_Call, frozen=True):
    """Looks for blocks, and makes those that it finds the last to be evicted."""


class Get(_Call, frozen=True):
    pass


class Put(_Call, frozen=True):
    pass


class Remove(_Call, frozen=True):
    pass


class _Copy(Op, frozen=True):
    result_type = Outcome

    blocks: tuple[Place, ...]  # Slices come last.


class CopyIn(_Copy, frozen=True):
    pass


class CopyOut(_Copy, frozen=True):
    pass


StoreCall = Probe | Find | Get | Put | Remove
StoreOp = StoreCall | CopyIn | CopyOut
