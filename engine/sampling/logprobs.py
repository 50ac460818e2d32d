"""Log-probabilities of chosen tokens, with the likeliest alternatives."""

import functools
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from engine.backends.runtime import Runtime
from engine.protocol.messages import Logprob

_LEAST = -9999.0  # OpenAI gives this for a token that cannot be drawn. JSON has no infinity.


def queue_rows(source: Tensor, indices: Tensor, runtime: Runtime) -> Tensor:
    out = source.new_empty(len(indices), *source.shape[1:])
    runtime.host_call(lambda: torch.index_select(source, 0, indices, out=out))
    return out


def queue_log_softmax(logits: Tensor, runtime: Runtime) -> Tensor:
    out = torch.empty_like(logits)
    runtime.host_call(lambda: torch.log_softmax(logits, 1, out=out))
    return out


def queue_logprobs(
    parts: Iterable[Tensor], token_ids: Tensor, alternatives: Sequence[int], runtime: Runtime
) -> Callable[[], list[Logprob]]:
    """Takes a token and a count for each row of the parts. Read the result after a later event.

    It holds one part's log-probabilities at a time, and makes three copies to the host in all.
    """
    shape = len(token_ids), max(alternatives)
    found = (
        token_ids.new_empty(shape[:1], dtype=torch.float32),
        token_ids.new_empty(shape, dtype=torch.float32),
        token_ids.new_empty(shape, dtype=torch.int64),
    )
    start = width = 0
    for logprobs in parts:
        own, width = slice(start, start + len(logprobs)), min(shape[1], logprobs.shape[1])
        outs = found[0][own], found[1][own, :width], found[2][own, :width]
        runtime.host_call(functools.partial(_look_up, *outs, logprobs, token_ids[own]))
        start = own.stop
    values, top_values, top_ids = map(runtime.download, found)

    def read() -> list[Logprob]:
        all_ids, all_values = (
            top_ids[:, :width].numpy().astype("<i4"),
            top_values[:, :width].numpy().astype("<f4"),
        )
        return [
            Logprob(value, ids[:n].tobytes(), best[:n].tobytes())
            for value, ids, best, n in zip(
                values.tolist(), all_ids, all_values, alternatives, strict=True
            )
        ]

    return read


def _look_up(
    values: Tensor, top_values: Tensor, top_ids: Tensor, logprobs: Tensor, token_ids: Tensor
) -> None:
    top = logprobs.topk(top_ids.shape[1])
    chosen = logprobs.gather(1, token_ids.long().clamp(min=0)[:, None])[:, 0]
    top_ids.copy_(top.indices)
    for out, scores in ((values, chosen), (top_values, top.values)):
        out.copy_(scores.nan_to_num(_LEAST).clamp(min=_LEAST))
