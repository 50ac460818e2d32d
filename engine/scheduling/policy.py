"""The rules for the order of prompts and the size of their chunks. `cluster plan` shares them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.scheduling.step_time import MedianFit

# A prompt lets shorter ones go first until the worker has prefilled this many times its length.
PATIENCE = 4
# A prompt that is late anyway lets others go first until it has waited this many times `slo.ttft`.
_LATE_PATIENCE = 10


def prompt_due(arrived: int, tokens_left: int) -> int:
    """Returns a prompt's sort key. `arrived` is the worker's count of prefilled tokens by then."""
    return arrived + PATIENCE * tokens_left


class PendingPrompt(NamedTuple):
    arrived: int  # The worker had prefilled so many tokens by then.
    tokens_left: int
    weight: int = 1  # It lets others go first as if it were this many times as long.
    is_resumed: bool = False  # Its answer has begun, so `slo.ttft` does not apply.


def prompt_order(
    prompts: Sequence[PendingPrompt],
    last_tokens_left: int,
    prefilled: int,
    ttft_tokens: float,
) -> list[int]:
    """Returns the prompts' indices in the order in which to compute them.

    `last_tokens_left` is what the first prompt of the last step had left before that step. A much
    shorter prompt goes next, even if others are overdue. It thus waits for one chunk of a long
    prompt, and the long prompt still gets about every other step.

    The worker has `prefilled` so many tokens by now, and gets through `ttft_tokens` in `slo.ttft`.
    Prompts that can no longer meet that limit go after those that can.
    """
    sizes = [prompt.weight * prompt.tokens_left for prompt in prompts]
    order = sorted(range(len(prompts)), key=lambda at: prompt_due(prompts[at].arrived, sizes[at]))
    if (
        order
        and PATIENCE * sizes[shortest := min(order, key=sizes.__getitem__)] <= last_tokens_left
    ):
        order.remove(shortest)
        order.insert(0, shortest)
    in_time, late, ahead = [], [], 0
    for at in order:
        waited, left = prefilled - prompts[at].arrived, prompts[at].tokens_left
        may_wait = not prompts[at].is_resumed and waited < _LATE_PATIENCE * ttft_tokens
        if may_wait and waited + ahead + left > ttft_tokens:
            late.append(at)
        else:
            in_time.append(at)
            ahead += left
    return in_time + late


class PrefillSpeed:
    """Turns `slo.ttft` into the tokens that a worker prefills in that time, by its last steps."""

    def __init__(self, ttft_s: float | None) -> None:
        self._ttft_s, self._fit = ttft_s, MedianFit(memory_steps=16)

    @property
    def ttft_tokens(self) -> float:
        token_s = self._ttft_s and self._fit.model.token_s
        return self._ttft_s / token_s if self._ttft_s and token_s else math.inf

    def add_step(self, prompt_tokens: int, elapsed_s: float) -> None:
        if prompt_tokens:
            self._fit.add(prompt_tokens, elapsed_s)


def chunk_budget(
    max_num_batched_tokens: int, scheduled_tokens: int, decodes: bool, prefill_fill: float = 1.0
) -> int:
    """Returns how many more prompt tokens a step may take. None fit if that is not positive.

    On a prefill worker, a second prompt joins only when the first is finished, and that prompt's
    first token waits for the whole step. So more is added only while the step is too small to be
    worth its reading of the weights. The device's `StepCosts.prefill_fill` says how long that is.
    """
    if decodes or not scheduled_tokens:
        return max_num_batched_tokens - scheduled_tokens
    return int(max_num_batched_tokens * prefill_fill) - scheduled_tokens


def times_prefill(tokens: int, prompt_tokens: int, max_num_batched_tokens: int) -> bool:
    """Returns whether a step shows how fast prompts go. A few tokens beside answers do not."""
    return prompt_tokens == tokens or 4 * tokens >= max_num_batched_tokens
