"""The rules for the order of prompts and the size of their chunks. `cluster plan` shares them."""

# A prompt lets shorter ones go first until the worker has prefilled this many times its length.
PATIENCE = 4


def prompt_due(arrived: int, tokens_left: int) -> int:
    """Returns a prompt's sort key. `arrived` is the worker's count of prefilled tokens by then."""
    return arrived + PATIENCE * tokens_left


def chunk_budget(max_num_batched_tokens: int, scheduled_tokens: int, decodes: bool) -> int:
    """Returns how many more prompt tokens a step may take. None fit if that is not positive.

    On a prefill worker, a second prompt joins only when the first is finished, and that prompt's
    first token waits for the whole step. So more is added only while the step is too small to be
    worth its reading of the weights.
    """
    if decodes or not scheduled_tokens:
        return max_num_batched_tokens - scheduled_tokens
    return max_num_batched_tokens // 4 - scheduled_tokens
