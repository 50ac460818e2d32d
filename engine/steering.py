"""What changes a step's logits before they are sampled: grammars, biases, penalties and min_p.

It works on any backend's logits, after the model's graph, on all rows at once. All of it is a
function of a row's parameters and token ids, so it survives a handoff and a resume.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from engine.backends.streams import Streams
from engine.grammars import GrammarError
from engine.messages import AttemptId
from engine.plan import Row

# Far below what penalties and temperature can make up for, and far from overflowing with them.
_LAST_RESORT = -1e9


class Steering:
    """For one step. `rows` are those that sample, in the order of `logits`."""

    def __init__(self, logits: Tensor, rows: Sequence[Row], streams: Streams) -> None:
        self._logits, self._flat = logits, logits.view(-1)
        self._rows = rows
        self._streams = streams

    def follow_grammars(self, previous: Callable[[], list[int]]) -> dict[AttemptId, str]:
        """Returns why each row that cannot go on has failed.

        `previous` waits for the samples of the step before. This step is already on the device, so
        the masks are made while it runs.
        """
        masks, failures = {}, {}
        for index, row in enumerate(self._rows):
            if row.guide and row.samples is not None:
                last_id = row.token_ids[-1] if row.feed_row < 0 else previous()[row.feed_row]
                try:
                    masks[index] = row.guide.mask(row.samples, max(last_id, 0))
                except GrammarError as error:
                    failures[row.key] = str(error)
        if masks:
            words = self._upload(np.frombuffer(b"".join(masks.values()), np.uint8), torch.uint8)
            bits = self._upload([1 << bit for bit in range(8)], torch.uint8)
            barred = (words[:, None] & bits == 0).view(len(masks), -1)[:, : self._logits.shape[1]]
            chosen = self._upload(list(masks), torch.int64)
            self._logits[chosen] = self._logits[chosen].masked_fill_(barred, -torch.inf)
        return failures

    def adjust(self, last_ids: Tensor) -> None:
        """`last_ids` has each row's last input, which the host may not know yet."""
        self._add_biases()
        self._penalise(last_ids)
        self._drop_unlikely()

    def _add_biases(self) -> None:
        places, biases = [], []
        for index, row in enumerate(self._rows):
            pairs = list(row.params.logit_bias)
            is_early = (row.samples or 0) < row.params.min_tokens
            if is_early and not (row.guide and row.guide.is_complete):
                bar = _LAST_RESORT if row.guide else -math.inf  # A grammar may leave no other.
                pairs += [(token_id, bar) for token_id in row.params.stop_token_ids]
            places += [index * self._logits.shape[1] + token_id for token_id, _ in pairs]
            biases += [bias for _, bias in pairs]
        if places:
            added = self._upload(biases, torch.float32)
            self._flat.index_add_(0, self._upload(places, torch.int64), added)

    def _penalise(self, last_ids: Tensor) -> None:
        flat, rows = self._flat, list(enumerate(self._rows))
        if seen := {i: row.history for i, row in rows if row.params.repetition_penalty != 1}:
            places, owners = self._places(seen, last_ids)
            factors = [row.params.repetition_penalty for row in self._rows]
            scores, factor = flat[places], self._upload(factors, torch.float32)[owners]
            flat[places] = torch.where(scores > 0, scores / factor, scores * factor)
        if said := {
            i: row.history[len(row.history) + 1 - row.samples :]
            for i, row in rows
            if row.samples and (row.params.frequency_penalty or row.params.presence_penalty)
        }:
            places, owners = self._places(said, last_ids)
            amounts = [(r.params.frequency_penalty, r.params.presence_penalty) for r in self._rows]
            frequency, presence = self._upload(amounts, torch.float32)[owners].unbind(1)
            flat.index_add_(0, places, frequency, alpha=-1)  # Once for each time that it is named,
            flat[places] -= presence  # and this once in all.

    def _drop_unlikely(self) -> None:
        if gaps := {
            index: row.params.temperature * math.log(row.params.min_p)
            for index, row in enumerate(self._rows)
            if row.params.min_p and row.params.temperature
        }:
            chosen = self._upload(list(gaps), torch.int64)
            logits = self._logits[chosen]
            floors = logits.amax(1) + self._upload(list(gaps.values()), torch.float32)
            self._logits[chosen] = logits.masked_fill_(logits < floors[:, None], -torch.inf)

    def _places(self, known: dict[int, Sequence[int]], last_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Where these rows' known ids and last ids lie in the flat logits, and the row of each."""
        ids = self._upload(np.concatenate([*map(np.asarray, known.values())]), torch.int64)
        rows = list(known)
        owners = np.concatenate([np.repeat(rows, [*map(len, known.values())]), rows])
        on_device = self._upload(owners, torch.int64)
        ids = torch.cat([ids, last_ids[on_device[len(ids) :]].long()])
        return on_device * self._logits.shape[1] + ids, on_device

    def _upload(self, values: ArrayLike, dtype: torch.dtype) -> Tensor:
        return self._streams.upload(values, dtype, self._logits.device)
