"""Log-probabilities of chosen tokens, with the likeliest alternatives."""

from collections.abc import Callable, Sequence

from torch import Tensor

from engine.backends.runtime import Runtime
from engine.protocol.messages import Logprob

_LEAST = -9999.0  # OpenAI gives this for a token that cannot be drawn. JSON has no infinity.


def queue_logprobs(
    logprobs: Tensor, token_ids: Tensor, alternatives: Sequence[int], runtime: Runtime
) -> Callable[[], list[Logprob]]:
    """Takes a token and a count for each row of `logprobs`. Read the result after a later event."""
    top = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
    chosen = logprobs.gather(1, token_ids.long().clamp(min=0)[:, None])[:, 0]
    values, top_values = (
        runtime.download(scores.nan_to_num(_LEAST).clamp(min=_LEAST))
        for scores in (chosen, top.values)
    )
    top_ids = runtime.download(top.indices)

    def read() -> list[Logprob]:
        rows = values.tolist(), top_ids.tolist(), top_values.tolist(), alternatives
        return [
            Logprob(value, ids[:n], best[:n]) for value, ids, best, n in zip(*rows, strict=True)
        ]

    return read
