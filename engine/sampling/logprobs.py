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
        all_ids, all_values = (
            top_ids.numpy().astype("<i4"),
            top_values.float().numpy().astype("<f4"),
        )
        return [
            Logprob(value, ids[:n].tobytes(), best[:n].tobytes())
            for value, ids, best, n in zip(
                values.tolist(), all_ids, all_values, alternatives, strict=True
            )
        ]

    return read
