"""The embedding and the output head. Each of several ranks holds the rows of some tokens."""

import functools

import torch
from torch import Tensor

from engine.models.layers.builder import ModelBuilder
from engine.models.spec import ModelSpec


class Vocabulary:
    """Every rank must call both methods. Only the first has a step's tokens, and gets logits."""

    def __init__(
        self, builder: ModelBuilder, own: ModelSpec, names: tuple[str, str], max_samples: int
    ) -> None:
        """`names` are those of the embedding and of the head, which are equal if they are tied."""
        self._spec, self._backend, self._group = own, builder.backend, builder.collectives.group
        size, rank = own.vocab_part, self._group.rank
        # All ranks hold equally many rows, so the last may repeat some of its neighbour's.
        self._starts = [min(each * size, own.vocab_size - size) for each in range(self._group.size)]
        self._rows = range(self._starts[rank], self._starts[rank] + size)
        self._embeds = range(rank * size, (rank + 1) * size)
        tables = {
            name: builder.table(name, self._rows, own.vocab_size) for name in dict.fromkeys(names)
        }
        self._embedding, self._head = (tables[name] for name in names)
        self._own_ids = {n: builder.buffer(n, each) for n, each in own.vocab_buffers.items()}
        self.sample_buffers = {
            n: builder.allocate(max_samples, b) for n, b in own.logit_buffers.items()
        }
        # Gemma was trained with its scale rounded to the dtype of its weights.
        self._scale = float(torch.tensor(own.embedding_scale, dtype=getattr(torch, own.dtype)))

    def embed(self, out: Tensor, token_ids: Tensor) -> None:
        matmul, host_call = self._backend.matmul, self._backend.runtime.host_call
        if self._group.size == 1:
            matmul.embed(out, self._embedding, token_ids)
        else:
            own_ids = self._own_ids["own_ids"][: len(token_ids)]
            host_call(functools.partial(self._share_tokens, own_ids, token_ids))
            matmul.embed(out, self._embedding, own_ids)
            host_call(functools.partial(self._sum_rows, out, token_ids))
        if self._scale != 1:
            self._backend.ops.scale_add(out, self._scale)

    def head(self, states: Tensor) -> Tensor:
        """Returns the logits of these final states, or none on a later rank."""
        spec, ops, logits = (
            self._spec,
            self._backend.ops,
            self.sample_buffers["logits"][: len(states)],
        )
        own = self.sample_buffers.get("own_logits", logits)[: len(states)]
        self._backend.matmul.linear(own, states, self._head, None)
        if spec.logit_scale != 1:
            ops.scale_add(own, spec.logit_scale)
        if spec.logit_soft_cap:
            ops.soft_cap(own, spec.logit_soft_cap)
        if self._group.size > 1:
            self._backend.runtime.host_call(functools.partial(self._gather, logits, own))
        return logits[:0] if self._group.rank else logits

    def _share_tokens(self, own_ids: Tensor, token_ids: Tensor) -> None:
        self._group.broadcast(token_ids)  # The first rank may have fed in the last step's samples.
        torch.clamp(token_ids - self._rows.start, 0, len(self._rows) - 1, out=own_ids)

    def _sum_rows(self, out: Tensor, token_ids: Tensor) -> None:
        is_other = (token_ids < self._embeds.start) | (token_ids >= self._embeds.stop)
        self._group.all_reduce(out.masked_fill_(is_other[:, None], 0))

    def _gather(self, logits: Tensor, own: Tensor) -> None:
        (samples, width), ranks = own.shape, self._group.size
        received = [0 if self._group.rank else samples] * ranks
        parts = self.sample_buffers["logit_parts"].view(-1, width)[: sum(received)]
        self._group.all_to_all(parts, own, received, [samples] + [0] * (ranks - 1))
        if self._group.rank == 0:
            for start, part in zip(self._starts, parts.split(samples), strict=True):
                logits[:, start : start + width] = part
