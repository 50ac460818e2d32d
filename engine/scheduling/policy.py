"""The rules for the order of prompts and the size of their chunks. `cluster plan` shares them."""

from collections.abc import Sequence
from typing import NamedTuple

# A prompt lets shorter ones go first until the worker has prefilled this many times its length.
PATIENCE = 4


def prompt_due(arrived: int, tokens_left: int) -> int:
    """Returns a prompt's sort key. `arrived` is the worker's count of prefilled tokens by then."""
    return arrived + PATIENCE * tokens_left


class PendingPrompt(NamedTuple):
    arrived: int  # The worker had prefilled so many tokens by then.
    tokens_left: int
    weight: int = 1  # It lets others go first as if it were this many times as long.


def prompt_order(prompts: Sequence[PendingPrompt], last_tokens_left: int) -> list[int]:
    """Returns the prompts' indices in the order in which to compute them.

    `last_tokens_left` is what the first prompt of the last step had left before that step. A much
    shorter prompt goes next, even if others are overdue. It thus waits for one chunk of a long
    prompt, and the long prompt still gets about every other step.
    """
    sizes = [prompt.weight * prompt.tokens_left for prompt in prompts]
    order = sorted(range(len(prompts)), key=lambda at: prompt_due(prompts[at].arrived, sizes[at]))
    if (
        order
        and PATIENCE * sizes[shortest := min(order, key=sizes.__getitem__)] <= last_tokens_left
    ):
        order.remove(shortest)
        order.insert(0, shortest)
    return order


def chunk_budget(max_num_batched_tokens: int, scheduled_tokens: int, decodes: bool) -> int:
    """Returns how many more prompt tokens a step may take. None fit if that is not positive.

    On a prefill worker, a second prompt joins only when the first is finished, and that prompt's
    first token waits for the whole step. So more is added only while the step is too small to be
    worth its reading of the weights.
    """
    if decodes or not scheduled_tokens:
        return max_num_batched_tokens - scheduled_tokens
    return max_num_batched_tokens // 4 - scheduled_tokens
