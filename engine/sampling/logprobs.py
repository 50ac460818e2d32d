"""Log-probabilities of chosen tokens, with the likeliest alternatives."""

from collections.abc import Callable, Sequence

from torch import Tensor

from engine.backends.streams import Streams
from engine.protocol.messages import Logprob

_LEAST = -9999.0  # What OpenAI gives for a token that cannot be drawn. JSON has no infinity.


def queue_scores(
    logprobs: Tensor, token_ids: Tensor, alternatives: Sequence[int], streams: Streams
) -> Callable[[], list[Logprob]]:
    """A row of `logprobs`, a token and a count for each. Call the result after a later mark."""
    top = logprobs.topk(min(max(alternatives), logprobs.shape[1]))
    chosen = logprobs.gather(1, token_ids.long().clamp(min=0)[:, None])[:, 0]
    values, top_values = (
        streams.download(scores.nan_to_num(_LEAST).clamp(min=_LEAST))
        for scores in (chosen, top.values)
    )
    top_ids = streams.download(top.indices)

    def read() -> list[Logprob]:
        rows = values.tolist(), top_ids.tolist(), top_values.tolist(), alternatives
        return [
            Logprob(value, ids[:n], best[:n]) for value, ids, best, n in zip(*rows, strict=True)
        ]

    return read
