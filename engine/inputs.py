"""The one builder of a step's tensors. Eager steps, captures and replays all use its buffers."""

import struct

import numpy as np
import torch
import xxhash

from engine.backends.interface import Batch, Sampling
from engine.blocks import SCRATCH_BLOCK
from engine.messages import AttemptId, SamplingParams
from engine.plan import Row, StepPlan
from engine.settings import EngineSettings

_PADDING = Row(AttemptId(""), 0, [0], (SCRATCH_BLOCK,), False, SamplingParams(1), samples=0)


def noise_key(seed: int, choice: int, position: int) -> tuple[int, ...]:
    """Noise depends on nothing else, so no generator state has to follow a request around."""
    return struct.unpack("<ii", xxhash.xxh3_64_digest(struct.pack("<qqq", seed, choice, position)))


class _Buffer:
    """A device tensor, and the host array that it is filled through. On a CPU they are one."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *shape: int) -> None:
        self._host = torch.zeros(shape, dtype=dtype)
        self.array = self._host.numpy()
        self.tensor = self._host.to(device)

    def upload(self) -> None:
        if self.tensor is not self._host:
            self.tensor.copy_(self._host)


class StepInputs:
    def __init__(self, settings: EngineSettings, device: torch.device) -> None:
        tokens, rows = settings.max_step_tokens, settings.capacity.max_num_seqs
        self._block_size = settings.capacity.block_size
        self._buffers: list[_Buffer] = []

        def buffer(*shape: int, dtype: torch.dtype = torch.int32) -> _Buffer:
            self._buffers.append(_Buffer(device, dtype, *shape))
            return self._buffers[-1]

        self._token_ids, self._feed_rows = buffer(tokens), buffer(tokens)
        self._positions, self._slots = buffer(tokens), buffer(tokens)
        self._query_starts, self._lengths = buffer(rows + 1), buffer(rows)
        self._block_tables = buffer(rows, settings.capacity.blocks_for(settings.max_model_len))
        self._logit_tokens, self._top_ks = buffer(rows), buffer(rows)
        self._temperatures = buffer(rows, dtype=torch.float32)
        self._top_ps = buffer(rows, dtype=torch.float32)
        self._noise_keys = buffer(rows, 2)

    def fill(self, plan: StepPlan, padded_rows: int = 0) -> tuple[int, int, int]:
        """Rewrites every row in use, padding too. Returns the counts that `views` takes."""
        rows = plan.rows + (_PADDING,) * (padded_rows - len(plan.rows))
        tokens = samples = 0
        for index, row in enumerate(rows):
            self._fill_row(index, row, tokens)
            tokens += len(row.token_ids)
            if row.samples is not None:
                self._logit_tokens.array[samples] = tokens - 1
                self._temperatures.array[samples] = row.params.temperature
                self._top_ks.array[samples] = row.params.top_k
                self._top_ps.array[samples] = row.params.top_p
                key = noise_key(row.params.seed, row.key.choice, row.samples)
                self._noise_keys.array[samples] = key
                samples += 1
        for buffer in self._buffers:
            buffer.upload()
        return len(rows), tokens, samples

    def views(self, rows: int, tokens: int, samples: int) -> tuple[Batch, Sampling]:
        batch = Batch(
            token_ids=self._token_ids.tensor[:tokens],
            feed_rows=self._feed_rows.tensor[:tokens],
            positions=self._positions.tensor[:tokens],
            slots=self._slots.tensor[:tokens],
            query_starts=self._query_starts.tensor[: rows + 1],
            lengths=self._lengths.tensor[:rows],
            block_tables=self._block_tables.tensor[:rows],
            logit_tokens=self._logit_tokens.tensor[:samples],
        )
        sampling = Sampling(
            temperatures=self._temperatures.tensor[:samples],
            top_ks=self._top_ks.tensor[:samples],
            top_ps=self._top_ps.tensor[:samples],
            noise_keys=self._noise_keys.tensor[:samples],
        )
        return batch, sampling

    def _fill_row(self, index: int, row: Row, first_token: int) -> None:
        tokens = slice(first_token, first_token + len(row.token_ids))
        table = self._block_tables.array[index]
        table[: len(row.blocks)] = row.blocks
        table[len(row.blocks) :] = SCRATCH_BLOCK
        self._token_ids.array[tokens] = row.token_ids
        self._feed_rows.array[tokens] = row.feed_row
        # Arrays cost microseconds each, which a decode row does not need to pay.
        positions = row.start if len(row.token_ids) == 1 else np.arange(row.start, row.end)
        self._positions.array[tokens] = positions
        self._slots.array[tokens] = slots_of(table, positions, self._block_size)
        self._query_starts.array[index + 1] = tokens.stop
        self._lengths.array[index] = row.end


def slots_of(table: np.ndarray, positions: np.ndarray | int, block_size: int) -> np.ndarray:
    slots: np.ndarray = table[positions // block_size] * block_size + positions % block_size
    return slots
