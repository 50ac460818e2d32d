"""What each rank of a prefill worker is told to do with the pool, one order at a time.

Blocks pass through a rank's landing buffer: CopyOut then Put, or Get then CopyIn. So the store
never reads or writes the cache, and only the two copies name its blocks.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec

# After the first two, the pool is left alone until a probe succeeds.
ErrorKind = Literal["timeout", "error", "corrupt", "full"]
OUTAGES: tuple[ErrorKind, ...] = ("timeout", "error")


class Call(msgspec.Struct, frozen=True, tag=True):
    """To the store."""

    hashes: Sequence[bytes] = ()


class Probe(Call, frozen=True):
    """Reads the holder's beacon, which takes both master and holder. Connects first if need be."""


class Find(Call, frozen=True):
    """It also makes what it finds the last to be evicted."""


class Get(Call, frozen=True):
    pass


class Put(Call, frozen=True):
    pass


class Remove(Call, frozen=True):
    pass


class Copy(msgspec.Struct, frozen=True, tag=True):
    blocks: tuple[int, ...]


class CopyIn(Copy, frozen=True):
    pass


class CopyOut(Copy, frozen=True):
    pass


StoreCall = Probe | Find | Get | Put | Remove
Order = StoreCall | CopyIn | CopyOut


class Outcome(msgspec.Struct, frozen=True):
    missing: tuple[int, ...] = ()  # The places, in rising order, of the hashes that it failed for.
    trouble: ErrorKind | None = None
    detail: str = ""

    @classmethod
    def of_ranks(cls, outcomes: Sequence["Outcome"]) -> "Outcome":
        """A block counts only if every rank has its part."""
        missing = tuple(sorted({place for outcome in outcomes for place in outcome.missing}))
        worst = max(
            outcomes, key=lambda outcome: (outcome.trouble in OUTAGES, bool(outcome.trouble))
        )
        return cls(missing, worst.trouble, worst.detail)

    def leading(self, total: int) -> int:
        """A block is of no use without all those before it."""
        return self.missing[0] if self.missing else total
