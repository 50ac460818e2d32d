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
from engine.protocol.messages import AttemptId
from engine.sampling.grammar import GrammarError
from engine.scheduling.output import Row

# Far below what penalties and temperature can make up for, and far from overflowing with them.
_LAST_RESORT = -1e9


class LogitsProcessors:
    """For one step. `rows` are those that sample, in the order of `logits`.

    A row with a draft has several samples, each steered as if the guesses before it had held.
    """

    def __init__(self, logits: Tensor, rows: Sequence[Row], streams: Streams) -> None:
        self._logits, self._flat = logits, logits.view(-1)
        # Each sample's row, and how many of that row's guesses it follows.
        self._samples = [(row, ahead) for row in rows for ahead in range(row.sample_count)]
        self._streams = streams
        self._complete: set[int] = set()  # The samples at which a grammar has ended.

    def follow_grammars(self, previous: Callable[[], list[int]]) -> dict[AttemptId, str]:
        """Returns why each row that cannot go on has failed.

        `previous` waits for the samples of the step before. This step is already on the device, so
        the masks are made while it runs.
        """
        masks, failures = {}, {}
        for first, (row, ahead) in enumerate(self._samples):
            if ahead or not row.matcher or row.samples is None:
                continue
            last_id = row.token_ids[-1 - row.drafted]
            if row.feed_row >= 0:
                *held, last_id = previous()[row.feed_row - len(row.assumes) : row.feed_row + 1]
                if row.assumes and (held != list(row.assumes) or last_id < 0):
                    continue  # The row is void, so its grammar stays where it is.
            try:
                mask = row.matcher.mask(row.samples, max(last_id, 0))
            except GrammarError as error:
                failures[row.key] = str(error)
                continue
            states = [(mask, row.matcher.is_complete), *row.matcher.look_ahead(row.draft)]
            # Where the grammar refuses a guess, nothing may follow: those samples come out as -1.
            states += [(bytes(len(mask)), False)] * (row.sample_count - len(states))
            for index, (mask, is_complete) in enumerate(states, first):
                masks[index] = mask
                if is_complete:
                    self._complete.add(index)
        if masks:
            words = self._upload(np.frombuffer(b"".join(masks.values()), np.uint8), torch.uint8)
            bits = self._upload([1 << bit for bit in range(8)], torch.uint8)
            barred = (words[:, None] & bits == 0).view(len(masks), -1)[:, : self._logits.shape[1]]
            chosen = self._upload(list(masks), torch.int64)
            self._logits[chosen] = self._logits[chosen].masked_fill_(barred, -torch.inf)
        return failures

    def adjust(self, last_ids: Tensor) -> None:
        """`last_ids` has each sample's last input, which the host may not know yet."""
        self._add_biases()
        self._penalise(last_ids)
        self._drop_unlikely()

    def _add_biases(self) -> None:
        places, biases = [], []
        for index, (row, ahead) in enumerate(self._samples):
            pairs = list(row.params.logit_bias)
            is_early = (row.samples or 0) + ahead < row.params.min_tokens
            if is_early and index not in self._complete:
                bar = _LAST_RESORT if row.matcher else -math.inf  # A grammar may leave no other.
                pairs += [(token_id, bar) for token_id in row.params.stop_token_ids]
            places += [index * self._logits.shape[1] + token_id for token_id, _ in pairs]
            biases += [bias for _, bias in pairs]
        if places:
            added = self._upload(biases, torch.float32)
            self._flat.index_add_(0, self._upload(places, torch.int64), added)

    def _penalise(self, last_ids: Tensor) -> None:
        flat, rows = self._flat, [(i, row) for i, (row, _) in enumerate(self._samples)]
        if seen := {i: row.history for i, row in rows if row.params.repetition_penalty != 1}:
            places, owners = self._places(seen, last_ids)
            factors = [row.params.repetition_penalty for _, row in rows]
            scores, factor = flat[places], self._upload(factors, torch.float32)[owners]
            flat[places] = torch.where(scores > 0, scores / factor, scores * factor)
        if said := {
            i: row.history[len(row.history) + 1 - row.samples :]
            for i, row in rows
            if row.samples and (row.params.frequency_penalty or row.params.presence_penalty)
        }:
            places, owners = self._places(said, last_ids)
            amounts = [(r.params.frequency_penalty, r.params.presence_penalty) for _, r in rows]
            frequency, presence = self._upload(amounts, torch.float32)[owners].unbind(1)
            flat.index_add_(0, places, frequency, alpha=-1)  # Once for each time that it is named,
            flat[places] -= presence  # and this once in all.

    def _drop_unlikely(self) -> None:
        if gaps := {
            index: row.params.temperature * math.log(row.params.min_p)
            for index, (row, _) in enumerate(self._samples)
            if row.params.min_p and row.params.temperature
        }:
            chosen = self._upload(list(gaps), torch.int64)
            logits = self._logits[chosen]
            floors = logits.amax(1) + self._upload(list(gaps.values()), torch.float32)
            self._logits[chosen] = logits.masked_fill_(logits < floors[:, None], -torch.inf)

    def _places(self, known: dict[int, Sequence[int]], last_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Where the ids before these samples lie in the flat logits, and the sample of each.

        They are a sample's known ids, and the last ids of its row's samples up to itself.
        """
        ids = self._upload(np.concatenate([*map(np.asarray, known.values())]), torch.int64)
        pairs = [(i, i - back) for i in known for back in range(1 + self._samples[i][1])]
        samples, sources = zip(*pairs, strict=True)
        owners = np.concatenate([np.repeat(list(known), [*map(len, known.values())]), samples])
        on_device = self._upload(owners, torch.int64)
        ids = torch.cat([ids, last_ids[self._upload(sources, torch.int64)].long()])
        return on_device * self._logits.shape[1] + ids, on_device

    def _upload(self, values: ArrayLike, dtype: torch.dtype) -> Tensor:
        return self._streams.upload(values, dtype, self._logits.device)
