"""The measured costs of one prefill and one decode worker, as bench results store them."""

import statistics
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from engine.protocol.messages import Capacity
from engine.scheduling.step_time import LinearTime, StepCurve

_Count = Annotated[int, msgspec.Meta(ge=1)]


class WorkerCosts(msgspec.Struct, frozen=True):
    units: Annotated[float, msgspec.Meta(gt=0)]  # The worker had this many cores or GPUs.
    blocks: _Count
    block_size: _Count
    max_num_seqs: _Count
    max_num_batched_tokens: _Count
    curve: StepCurve

    def capacity(self, block_size: int) -> Capacity:
        """Returns the same memory in blocks of another size."""
        return Capacity(self.blocks * self.block_size // block_size, block_size, self.max_num_seqs)

    def rate_for(self, busy_workers: float, prompts_tokens: Iterable[int]) -> float:
        """Returns the requests a second that keep so many workers busy, with nothing cached."""
        chunk_tokens = self.max_num_batched_tokens
        prompts_s = (self.curve.prompt_s(tokens, chunk_tokens) for tokens in prompts_tokens)
        return busy_workers / statistics.mean(prompts_s)


class Costs(msgspec.Struct, frozen=True):
    model: str
    hardware: str
    unit: Literal["core", "card"]  # Stored results call a GPU a "card".
    max_model_len: Annotated[int, msgspec.Meta(ge=2)]
    reuses_prefixes: bool
    prefill: WorkerCosts
    decode: WorkerCosts
    intake: LinearTime  # This is all that a first token takes outside the steps.
    transfer: LinearTime

    @property
    def unit_name(self) -> str:
        return "core" if self.unit == "core" else "GPU"

    def amount(self, units: float) -> str:
        return f"{units:g} {self.unit_name}" + ("" if units == 1 else "s")

    @property
    def longest_tokens(self) -> int:
        pools_tokens = (role.blocks * role.block_size for role in (self.prefill, self.decode))
        return min(self.max_model_len, *pools_tokens)
