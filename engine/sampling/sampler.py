"""Samples a step's logits, from what the device keeps for each request: parameters and counts.

Penalties, min_p and the draw are kernels, so a graph replays them with the model. When a step needs
the host between the model and the draw, those kernels skip every sample in the graph, and run after
it instead. Either way a batch is sampled once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.backends.arguments import Batch, Penalties, Sampling
from engine.backends.base import Backend
from engine.config import EngineSettings
from engine.protocol.messages import SamplingParams
from engine.scheduling.output import SCRATCH_ROW, Row

_INTEGERS = ("skips", "top_ks", "count_rows")
_FLOATS = ("temperatures", "top_ps", "repetition", "frequency", "presence", "min_p_gaps")
_IN_PROMPT, _IN_OUTPUT = 1, 2  # What a token adds to its count. See Penalties.


def _parameter_words(params: SamplingParams, request_row: int) -> np.ndarray:
    """Returns a request's column of the parameter table."""
    integers = [request_row == SCRATCH_ROW, params.top_k, request_row if params.has_penalty else -1]
    floats = [
        params.temperature,
        params.top_p,
        params.repetition_penalty,
        params.frequency_penalty,
        params.presence_penalty,
        params.temperature * math.log(params.min_p) if params.has_min_p else -math.inf,
    ]
    float_words = np.array(floats, np.float32).view(np.int32)
    return np.concatenate([np.array(integers, np.int32), float_words])


def _named(table: Tensor) -> dict[str, Tensor]:
    fields = dict(zip(_INTEGERS + _FLOATS, table, strict=True))
    return fields | {name: fields[name].view(torch.float32) for name in _FLOATS}


class SampleInputs(NamedTuple):
    """The buffers with what changes from step to step. Each has an entry for each sample."""

    request_rows: Tensor
    uncounted: Tensor  # See Penalties.
    noise_keys: Tensor


class BatchSampler:
    def __init__(self, settings: EngineSettings, backend: Backend, inputs: SampleInputs) -> None:
        self._runtime, self._kernels, self._inputs = backend.runtime, backend.sampler, inputs
        request_rows, device = 1 + settings.capacity.max_num_seqs, backend.device
        self._vocab_size = settings.model.vocab_size
        # A row is cleared when a request with a penalty takes it, and no other is ever read.
        self._counts = torch.empty(request_rows, self._vocab_size, dtype=torch.int32, device=device)
        self._flat_counts = self._counts.view(-1)
        self._increment = torch.tensor(_IN_OUTPUT, dtype=torch.int32, device=device)
        self._assumed: list[int] = []  # Drafts in flight are counted at these places.

        scratch = torch.from_numpy(_parameter_words(SamplingParams(1), SCRATCH_ROW)).to(device)
        self._by_request_row = scratch[:, None].repeat(1, request_rows)
        # Its rows are padded, since Triton compiles another kernel for a pointer out of line.
        self._by_sample = scratch[:, None].repeat(1, 16 * math.ceil(settings.max_samples / 16))
        self._fields = _named(self._by_sample)
        self._by_draft_row = self._by_sample.clone()

    def update(self, rows: Sequence[Row]) -> None:
        """Sends what the request rows lack. `rows` are those of a step that sample."""
        # A draft in flight counts for one step only, since it may be rejected. It is taken off
        # first, because its request row may have a new owner.
        self._count(self._assumed, -1)
        if new := [row for row in rows if row.is_first_sample]:
            self._set_parameters(new)
        vocab_size = self._vocab_size
        places = [
            row.request_row * vocab_size + token_id
            for row in rows
            if row.history
            for token_id in (self._start_counts(row) if row.is_first_sample else row.history)
        ]
        self._assumed = [
            row.request_row * vocab_size + token_id
            for row in rows
            if row.assumes and row.params.has_penalty
            for token_id in row.assumes
        ]
        self._count(places + self._assumed, 1)

    def select(self, samples: int) -> None:
        """Gives each of the step's samples the parameters of its request."""
        owners = self._inputs.request_rows[:samples]
        source, selected = self._by_request_row, self._by_sample[:, :samples]
        self._runtime.host_call(lambda: selected.copy_(source.index_select(1, owners)))

    def select_none(self) -> None:
        """Makes the kernels skip every sample."""
        scratch = self._by_request_row[:, SCRATCH_ROW, None]
        self._runtime.host_call(lambda: self._by_sample.copy_(scratch))

    def penalize(self, logits: Tensor, batch: Batch) -> None:
        fields, samples = self._fields, len(logits)
        penalties = Penalties(
            counts=self._counts,
            rows=fields["count_rows"][:samples],
            uncounted=self._inputs.uncounted[:samples],
            repetition=fields["repetition"][:samples],
            frequency=fields["frequency"][:samples],
            presence=fields["presence"][:samples],
            min_p_gaps=fields["min_p_gaps"][:samples],
        )
        self._kernels.penalize(logits, batch, penalties)

    def sample(self, out: Tensor, logits: Tensor) -> None:
        self._draw(out, logits, self._fields, self._inputs.noise_keys)

    def sample_drafts(
        self, out: Tensor, logits: Tensor, owners: Tensor, noise_keys: Tensor
    ) -> None:
        """Draws from a drafter's logits as these request rows would, but without penalties."""
        source, selected = self._by_request_row, self._by_draft_row[:, : len(logits)]
        self._runtime.host_call(lambda: selected.copy_(source.index_select(1, owners)))
        self._draw(out, logits, _named(self._by_draft_row), noise_keys)

    def _draw(
        self, out: Tensor, logits: Tensor, fields: dict[str, Tensor], noise_keys: Tensor
    ) -> None:
        samples = len(logits)
        sampling = Sampling(
            temperatures=fields["temperatures"][:samples],
            top_ks=fields["top_ks"][:samples],
            top_ps=fields["top_ps"][:samples],
            noise_keys=noise_keys[:samples],
            skips=fields["skips"][:samples],
        )
        self._kernels.sample(out[:samples], logits, sampling)

    def _set_parameters(self, rows: Sequence[Row]) -> None:
        columns = [_parameter_words(row.params, row.request_row) for row in rows]
        words = self._runtime.upload(np.stack(columns, axis=1), torch.int32)
        owners = self._runtime.upload([row.request_row for row in rows], torch.int64)
        self._runtime.host_call(lambda: self._by_request_row.index_copy_(1, owners, words))

    def _start_counts(self, row: Row) -> Sequence[int]:
        """Resets a request's counts to its prompt, and returns the rest of its history."""
        outputs = max((row.samples or 0) - 1 - len(row.assumes), 0)
        prompt_end = len(row.history) - outputs
        prompt = self._runtime.upload(row.history[:prompt_end], torch.int64)
        counts = self._counts[row.request_row]
        self._runtime.host_call(lambda: counts.zero_().index_fill_(0, prompt, _IN_PROMPT))
        return row.history[prompt_end:]

    def _count(self, places: list[int], sign: int) -> None:
        if places:
            indices = self._runtime.upload(places, torch.int64)
            counts, increments = self._flat_counts, self._increment.expand(len(places))
            self._runtime.host_call(lambda: counts.index_add_(0, indices, increments, alpha=sign))
