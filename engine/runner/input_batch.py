"""The one builder of a step's tensors. Eager steps, captures and replays all use its buffers."""

import itertools
import math
import struct
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

from engine.backends.interface import Batch, Sampling
from engine.backends.streams import Streams, Wait
from engine.config import EngineSettings
from engine.protocol.messages import AttemptId, SamplingParams
from engine.scheduling.block_pool import SCRATCH_BLOCK
from engine.scheduling.output import Row, SchedulerOutput

_ALIGNMENT_WORDS = 16  # Triton compiles another kernel for a pointer that is not aligned.


def scratch_row(tokens: int = 1, drafted: int = 0) -> Row:
    """A row of padding or of a warm-up. All of its positions fall in the scratch block."""
    return Row(AttemptId(""), 0, [0] * tokens, (), False, SamplingParams(1), 0, drafted=drafted)


def padding(rows: int, tokens: int) -> tuple[Row, ...]:
    """Rows that share the tokens evenly, and sample after each."""
    if not rows:
        return ()
    size, longer = divmod(tokens, rows)
    shorter = (scratch_row(size, size - 1),) * (rows - longer)
    return shorter + (scratch_row(size + 1, size),) * longer if longer else shorter


def noise_key(seed: int, choice: int, position: int) -> tuple[int, ...]:
    """Noise depends on nothing else, so no generator state has to follow a request around."""
    return struct.unpack("<ii", xxhash.xxh3_64_digest(struct.pack("<qqq", seed, choice, position)))


@dataclass
class _HostCopy:
    words: torch.Tensor
    arrays: dict[str, np.ndarray]
    uploaded: Wait = lambda: None


class InputBatch:
    """The inputs share one buffer, so that one copy takes them to a device."""

    def __init__(self, settings: EngineSettings, device: torch.device, streams: Streams) -> None:
        tokens, rows = settings.max_step_tokens, settings.max_samples
        self._block_size = settings.capacity.block_size
        self._streams = streams
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("token_ids", "feed_rows", "positions", "slots"), (tokens,)),
            **dict.fromkeys(("lengths", "logit_tokens", "temperatures", "top_ks"), (rows,)),
            **dict.fromkeys(("top_ps", "states"), (rows,)),
            "query_starts": (rows + 1,),
            "noise_keys": (rows, 2),
            # Last, so that the copy can stop after the rows in use.
            "block_tables": (rows, settings.capacity.blocks_for(settings.max_model_len)),
        }
        sizes = (
            math.prod(shape) + -math.prod(shape) % _ALIGNMENT_WORDS for shape in shapes.values()
        )
        *starts, size = itertools.accumulate(sizes, initial=0)
        self._tables_start = starts[-1]

        def fields(words: torch.Tensor) -> dict[str, torch.Tensor]:
            named = {
                name: words[start : start + math.prod(shape)].view(shape)
                for (name, shape), start in zip(shapes.items(), starts, strict=True)
            }
            return named | {n: named[n].view(torch.float32) for n in ("temperatures", "top_ps")}

        self._words = torch.zeros(size, dtype=torch.int32, device=device)
        self._tensors = fields(self._words)
        hosts = [self._words]
        if streams.queues or device.type != "cpu":
            # Two, so that a step is filled while the copy for the one before still waits its turn.
            hosts = [streams.host_tensor((size,), torch.int32).zero_() for _ in range(2)]
        self._hosts = deque(
            _HostCopy(words, {name: field.numpy() for name, field in fields(words).items()})
            for words in hosts
        )

    def fill(
        self, plan: SchedulerOutput, padded_rows: int = 0, width: int = 1
    ) -> tuple[int, int, int]:
        """Rewrites every row in use, padding too. Returns the counts that `views` takes.

        Padding brings a step of decode rows to `padded_rows` rows of `width` tokens on average.
        """
        self._hosts.rotate()
        host = self._hosts[0]
        host.uploaded()
        arrays = host.arrays
        rows = plan.rows
        if padded_rows > len(rows):
            rows += padding(padded_rows - len(rows), padded_rows * width - plan.tokens)
        tokens = samples = 0
        for index, row in enumerate(rows):
            self._fill_row(arrays, index, row, tokens)
            tokens += len(row.token_ids)
            if row.samples is None:
                continue
            for ahead in range(1 + row.drafted):
                arrays["logit_tokens"][samples] = tokens - 1 - row.drafted + ahead
                arrays["temperatures"][samples] = row.params.temperature
                arrays["top_ks"][samples] = row.params.top_k
                arrays["top_ps"][samples] = row.params.top_p
                key = noise_key(row.params.seed, row.key.choice, row.samples + ahead)
                arrays["noise_keys"][samples] = key
                samples += 1
        if host.words is not self._words:
            used = self._tables_start + arrays["block_tables"][: len(rows)].size
            self._streams.copy(self._words[:used], host.words[:used])
            host.uploaded = self._streams.mark()
        return len(rows), tokens, samples

    def views(self, rows: int, tokens: int, samples: int) -> tuple[Batch, Sampling]:
        tensors = self._tensors
        batch = Batch(
            token_ids=tensors["token_ids"][:tokens],
            feed_rows=tensors["feed_rows"][:tokens],
            positions=tensors["positions"][:tokens],
            slots=tensors["slots"][:tokens],
            query_starts=tensors["query_starts"][: rows + 1],
            lengths=tensors["lengths"][:rows],
            block_tables=tensors["block_tables"][:rows],
            logit_tokens=tensors["logit_tokens"][:samples],
            states=tensors["states"][:rows],
        )
        sampling = Sampling(
            temperatures=tensors["temperatures"][:samples],
            top_ks=tensors["top_ks"][:samples],
            top_ps=tensors["top_ps"][:samples],
            noise_keys=tensors["noise_keys"][:samples],
        )
        return batch, sampling

    def _fill_row(
        self, arrays: dict[str, np.ndarray], index: int, row: Row, first_token: int
    ) -> None:
        tokens = slice(first_token, first_token + len(row.token_ids))
        table = arrays["block_tables"][index]
        table[: len(row.blocks)] = row.blocks
        table[len(row.blocks) :] = SCRATCH_BLOCK
        arrays["token_ids"][tokens] = row.token_ids
        arrays["feed_rows"][tokens] = -1
        arrays["feed_rows"][first_token] = row.feed_row
        # Arrays cost microseconds each, which a decode row does not need to pay.
        positions = row.start if len(row.token_ids) == 1 else np.arange(row.start, row.end)
        arrays["positions"][tokens] = positions
        arrays["slots"][tokens] = slots_of(table, positions, self._block_size)
        arrays["query_starts"][index + 1] = tokens.stop
        arrays["lengths"][index] = row.end
        arrays["states"][index] = row.state


def slots_of(table: np.ndarray, positions: np.ndarray | int, block_size: int) -> np.ndarray:
    slots: np.ndarray = table[positions // block_size] * block_size + positions % block_size
    return slots
