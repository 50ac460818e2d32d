"""The inputs of a drafter's passes. The device works them out from a step's samples.

So the host never waits to learn how much of each row's draft was accepted. Every method but `fill`
is torch code with fixed shapes, for `Runtime.host_call`.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engine.backends.arguments import Batch
from engine.backends.runtime import Runtime
from engine.config import EngineSettings
from engine.runner.input_batch import noise_key
from engine.scheduling.kv.block_pool import SCRATCH_BLOCK
from engine.scheduling.output import Drafting, SchedulerOutput


class DraftInputs:
    def __init__(self, settings: EngineSettings, runtime: Runtime) -> None:
        def words(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=runtime.device)

        self._runtime, self._block_size = runtime, settings.capacity.block_size
        self._longest, rows = settings.speculative_tokens, settings.max_samples
        # A row of this has a step row's next id, its limit, and the noise keys of its drafts.
        self._from_host = words(rows, 2 + 4 * self._longest)
        self._next_ids, self._limits = self._from_host[:, 0], self._from_host[:, 1]
        self._all_noise_keys = self._from_host[:, 2:].unflatten(1, (-1, 2))

        self.accepted = words(rows, dtype=torch.int64)  # So many of each row's draft tokens hold.
        self.depth = words(1, dtype=torch.int64)  # So many passes have come before this one.
        self.is_live = words(rows, dtype=torch.bool)  # The other rows' results mean nothing.
        self.noise_keys = words(rows, 2)
        self._last_positions = words(rows)  # Each row's latest pass has ended at this position.
        self._token_ids = words(max(settings.max_step_tokens, 2 * rows))
        self._positions, self._slots = words(2 * rows), words(2 * rows)
        self._lengths, self._logit_tokens = words(rows), words(rows)
        self._counting = torch.arange(max(rows, self._longest) + 2, dtype=torch.int32).to(
            runtime.device
        )
        self._evens, self._odds = 2 * self._counting, 2 * self._counting + 1

    def fill(self, output: SchedulerOutput, drafting: Drafting, rows: int) -> None:
        """Sends what only the host knows, for so many rows with their padding."""
        values = np.zeros((rows, self._from_host.shape[1]), np.int32)
        values[: len(drafting.next_ids), 0] = drafting.next_ids
        values[: len(drafting.limits), 1] = drafting.limits
        for index, row in enumerate(output.rows if drafting.passes else ()):
            # With the noise that the model will have there, a draft token is right far more often.
            if row.params.temperature and row.samples is not None:
                ahead = range(row.samples + 1, row.samples + 1 + row.drafted + drafting.passes)
                keys = [w for at in ahead for w in noise_key(row.params.seed, row.key.choice, at)]
                values[index, 2 : 2 + len(keys)] = keys
        uploaded = self._runtime.upload(values, torch.int32)
        self._runtime.host_call(lambda: self._from_host[:rows].copy_(uploaded))

    def shifted_batch(self, step: Batch, rows: int) -> Batch:
        """Returns the batch that `shift` prepares, in which the first so many rows sample."""
        token_ids = self._token_ids[: len(step.token_ids)]
        return replace(step, token_ids=token_ids, logit_tokens=self._logit_tokens[:rows])

    def short_batch(self, step: Batch, rows: int, width: int) -> Batch:
        """Returns the batch that `advance` prepares, or with a width of 2, `restart`."""
        starts, ends = (self._counting, self._counting) if width == 1 else (self._evens, self._odds)
        tokens = rows * width
        return Batch(
            token_ids=self._token_ids[:tokens],
            feed_rows=step.feed_rows,
            positions=self._positions[:tokens],
            slots=self._slots[:tokens],
            query_starts=starts[: rows + 1],
            lengths=self._lengths[:rows],
            block_tables=step.block_tables[:rows],
            logit_tokens=ends[:rows],
        )

    def shift(self, step: Batch, sampled: Tensor) -> None:
        """Gives each of the step's tokens the one after it: a prompt's own, or else its sample."""
        token_ids = self._token_ids[: len(step.token_ids)]
        if len(step.logit_tokens) == len(token_ids):
            torch.clamp(sampled[: len(token_ids)], min=0, out=token_ids)
            return
        token_ids[:-1] = step.token_ids[1:]
        token_ids.index_copy_(
            0, step.query_starts[1:].long() - 1, self._next_ids[: len(step.lengths)]
        )
        samples = sampled[: len(step.logit_tokens)].clamp(min=0)
        token_ids.index_copy_(0, step.logit_tokens.long(), samples)

    def accept(self, step: Batch, sampled: Tensor, rows: int) -> None:
        """Finds each row's last token that holds. In a step of decode rows, every token samples."""
        firsts, ends = step.query_starts[:rows], step.query_starts[1 : rows + 1]
        drafts = firsts[:, None] + self._counting[1 : 1 + self._longest]
        is_draft = drafts < ends[:, None]
        drafted = step.token_ids.take(torch.where(is_draft, drafts, 0).long())
        holds = is_draft & (drafted == sampled.take(torch.where(is_draft, drafts - 1, 0).long()))
        torch.sum(holds.cumprod(1), 1, out=self.accepted[:rows])
        lasts = firsts + self.accepted[:rows]
        self._logit_tokens[:rows] = lasts
        self._last_positions[:rows] = step.positions.take(lasts)
        torch.lt(self._last_positions[:rows], self._limits[:rows], out=self.is_live[:rows])
        self.depth.zero_()
        self._choose_noise(rows)

    def restart(self, step: Batch, sampled: Tensor, rows: int) -> None:
        """Prepares a draft model's first pass, over each row's last token and the sample after it.

        The draft model has the KV of the earlier tokens, since it has drafted them itself.
        """
        lasts = self._logit_tokens[:rows].long()
        pairs = step.token_ids.take(lasts), sampled.take(lasts).clamp(min=0)
        torch.stack(pairs, 1, out=self._token_ids[: 2 * rows].view(rows, 2))
        self._place(step, rows, 2)

    def advance(self, step: Batch, drafted: Tensor, rows: int) -> None:
        """Prepares a further pass, over each row's latest draft token."""
        torch.clamp(drafted[:rows], min=0, out=self._token_ids[:rows])
        self.depth.add_(1).clamp_(max=self._longest - 1)  # A capture repeats this pass alone.
        self._choose_noise(rows)
        self._place(step, rows, 1)

    def _choose_noise(self, rows: int) -> None:
        ahead = (self.accepted[:rows] + self.depth)[:, None, None].expand(rows, 1, 2)
        torch.gather(self._all_noise_keys[:rows], 1, ahead, out=self.noise_keys[:rows, None])

    def _place(self, step: Batch, rows: int, width: int) -> None:
        """Moves each row on by one position. A row past its limit writes to the scratch block."""
        size, lasts, is_live = self._block_size, self._last_positions[:rows], self.is_live[:rows]
        lasts += 1
        torch.lt(lasts, self._limits[:rows], out=is_live)
        lengths = torch.where(is_live, lasts + 1, width)
        positions = lengths[:, None] - width + self._counting[:width]
        blocks = step.block_tables[:rows].gather(1, (positions // size).long())
        blocks = torch.where(is_live[:, None], blocks, SCRATCH_BLOCK)
        self._lengths[:rows] = lengths
        self._positions[: rows * width] = positions.flatten()
        self._slots[: rows * width] = (blocks * size + positions % size).flatten()
