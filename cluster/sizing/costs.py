"""What one worker's steps cost on some hardware. It is stored in `cluster bench`'s results."""

import bisect
import statistics
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from engine.protocol.messages import Capacity

_Count = Annotated[int, msgspec.Meta(ge=1)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
_Point = tuple[_Count, Annotated[float, msgspec.Meta(gt=0, le=1e6)]]


class Curve(msgspec.Struct, frozen=True):
    """A step's time by its tokens, and what it adds for each earlier token that one attends to."""

    steps_s: Annotated[tuple[_Point, ...], msgspec.Meta(min_length=1)]
    context_s: _Seconds = 0.0

    def __post_init__(self) -> None:
        if (sizes := [size for size, _ in self.steps_s]) != sorted(set(sizes)):
            raise ValueError("the steps' sizes must rise")

    def at(self, tokens: int) -> float:
        """Straight between the measured sizes, and in proportion beyond them."""
        points = self.steps_s
        index = bisect.bisect_left(points, (tokens,))
        if index == len(points):
            return points[-1][1] * tokens / points[-1][0]
        if index == 0:
            return points[0][1]
        (low, low_s), (high, high_s) = points[index - 1 : index + 1]
        return low_s + (high_s - low_s) * (tokens - low) / (high - low)


class WorkerCosts(msgspec.Struct, frozen=True):
    units: Annotated[float, msgspec.Meta(gt=0)]  # The cores or GPUs that it was measured on.
    blocks: _Count
    block_size: _Count
    max_num_seqs: _Count
    max_num_batched_tokens: _Count
    curve: Curve

    def capacity(self, block_size: int) -> Capacity:
        """The same memory in blocks of another size."""
        return Capacity(self.blocks * self.block_size // block_size, block_size, self.max_num_seqs)

    def rate_for(self, busy_workers: float, prompts_tokens: Iterable[int]) -> float:
        """The requests a second that would keep so many busy, with nothing cached."""
        return busy_workers / statistics.mean(map(self._prompt_s, prompts_tokens))

    def _prompt_s(self, tokens: int) -> float:
        curve, chunk = self.curve, self.max_num_batched_tokens
        chunks = ((at, min(chunk, tokens - at)) for at in range(0, tokens, chunk))
        return sum(curve.at(size) + curve.context_s * size * at for at, size in chunks)


class Delay(msgspec.Struct, frozen=True):
    fixed_s: _Seconds
    token_s: _Seconds

    def at(self, tokens: int) -> float:
        return self.fixed_s + self.token_s * tokens


class Costs(msgspec.Struct, frozen=True):
    model: str
    hardware: str
    unit: Literal["core", "card"]
    max_model_len: Annotated[int, msgspec.Meta(ge=2)]
    reuses_prefixes: bool
    prefill: WorkerCosts
    decode: WorkerCosts
    intake: Delay  # All that a first token takes beside the steps.
    transfer: Delay

    def amount(self, units: float) -> str:
        return f"{units:g} {self.unit}{'s' * (units != 1)}"

    @property
    def longest_tokens(self) -> int:
        pools = (role.blocks * role.block_size for role in (self.prefill, self.decode))
        return min(self.max_model_len, *pools)
