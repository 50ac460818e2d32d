"""The one builder of a step's tensors. Eager steps, captures and replays all use its buffers."""

import itertools
import math
import struct
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from engine.backends.arguments import Batch, BatchImages
from engine.backends.runtime import Runtime, Wait
from engine.config import EngineSettings
from engine.runner.batch_images import batch_images
from engine.runner.block_tables import BlockTables
from engine.sampling.sampler import SampleInputs
from engine.scheduling.kv.block_pool import SCRATCH_BLOCK
from engine.scheduling.output import NO_ADAPTER, SCRATCH_ROW, ModelInput, SchedulerOutput

_ALIGNMENT_WORDS = 16  # Triton compiles another kernel for a pointer that is not aligned.
_NO_NOISE = (0, 0)  # A greedy sample does not read its key.


class StepShape(NamedTuple):
    """A step's sizes, with its padding."""

    rows: int
    tokens: int
    samples: int
    has_prompts: bool = False
    decode_rows: int = 0  # See Batch.


def noise_key(seed: int, choice: int, position: int) -> tuple[int, ...]:
    """Returns a sample's two int32 words of noise.

    They depend on nothing else, so no generator state has to follow a request around.
    """
    return struct.unpack("<ii", xxhash.xxh3_64_digest(struct.pack("<qqq", seed, choice, position)))


@dataclass
class _HostCopy:
    words: Tensor
    arrays: dict[str, np.ndarray]
    uploaded: Wait = lambda: None


class InputBatch:
    """The inputs share one buffer, so that one copy takes them to the device."""

    def __init__(self, settings: EngineSettings, runtime: Runtime) -> None:
        tokens, rows = settings.max_step_tokens, settings.max_samples
        self._block_size = settings.capacity.block_size
        self._runtime = runtime
        shapes: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(("token_ids", "feed_rows", "positions", "slots"), (tokens,)),
            **dict.fromkeys(("lengths", "request_rows"), (rows,)),
            **dict.fromkeys(("logit_tokens", "sample_rows", "uncounted"), (rows,)),
            "query_starts": (rows + 1,),
            "noise_keys": (rows, 2),
        }
        self._window_tables = None
        if settings.cache_sizes.window:
            shapes["window_slots"], self._window_tables = (tokens,), BlockTables(settings, runtime)
        self._request_rows = settings.capacity.max_num_seqs  # Saved states follow theirs.
        self._saves_states = bool(settings.state_checkpoints)
        if self._saves_states:
            shapes |= {"first_states": (rows,), "saved_states": (tokens,)}
        self._has_lora = settings.model.lora is not None
        if self._has_lora:
            shapes |= {"lora_slots": (tokens,), "sample_lora_slots": (rows,)}
        self._has_mrope = bool(settings.model.vision and settings.model.vision.mrope)
        if self._has_mrope:
            shapes["rope_positions"] = (tokens,)
        self._max_positions = settings.max_model_len
        self._images: BatchImages | None = None
        sizes = (_aligned(math.prod(shape)) for shape in shapes.values())
        *starts, size = itertools.accumulate(sizes, initial=0)

        def fields(words: Tensor) -> dict[str, Tensor]:
            return {
                name: words[start : start + math.prod(shape)].view(shape)
                for (name, shape), start in zip(shapes.items(), starts, strict=True)
            }

        self._words = torch.zeros(size, dtype=torch.int32, device=runtime.device)
        self._tensors = tensors = fields(self._words)
        self.sample_inputs = SampleInputs(
            tensors["sample_rows"], tensors["uncounted"], tensors["noise_keys"]
        )
        self._tables = BlockTables(settings, runtime)
        hosts = [self._words]
        if runtime.is_async or runtime.device.type != "cpu":
            # With two, a step is filled while the copy for the one before still waits its turn.
            hosts = [runtime.host_tensor((size,), torch.int32).zero_() for _ in range(2)]
        self._hosts = deque(
            _HostCopy(words, {name: field.numpy() for name, field in fields(words).items()})
            for words in hosts
        )

    def fill(self, output: SchedulerOutput, padded_rows: int = 0, width: int = 1) -> StepShape:
        """Rewrites every row in use, padding too.

        Padding brings a step of decode rows to `padded_rows` rows of `width` tokens on average.
        """
        self._hosts.rotate()
        host, step = self._hosts[0], output.model_input
        host.uploaded()
        padding = even_shares(padded_rows * width - output.tokens, padded_rows - len(step.starts))
        request_rows = step.request_rows + [SCRATCH_ROW] * len(padding)
        shape = self._fill_layout(host.arrays, step, request_rows, padding)
        _fill_samples(host.arrays, output)
        if self._window_tables:  # Padding and warm-up rows use the scratch block of both pools.
            host.arrays["window_slots"][: shape.tokens] = host.arrays["slots"][: shape.tokens]
            host.arrays["window_slots"][: len(step.window_slots)] = step.window_slots
        if self._saves_states:
            self._fill_states(host.arrays, step, shape)
        if self._has_lora:
            _fill_lora_slots(host.arrays, step, shape)
        self._images = batch_images(output, self._runtime)
        if self._has_mrope:
            self._fill_rope_positions(host.arrays, step, shape)
        if host.words is not self._words:
            self._runtime.copy(self._words, host.words)
            host.uploaded = self._runtime.record_event()
        self._tables.update(request_rows, self._tensors["request_rows"], step.block_updates)
        if windows := self._window_tables:
            windows.update(request_rows, self._tensors["request_rows"], step.window_updates)
        return shape

    def batch(self, shape: StepShape) -> Batch:
        tensors, windowed = self._tensors, None
        rows, tokens, samples, has_prompts, decode_rows = shape
        if self._window_tables:
            windowed = tensors["window_slots"][:tokens], self._window_tables.by_step_row[:rows]
        return Batch(
            token_ids=tensors["token_ids"][:tokens],
            feed_rows=tensors["feed_rows"][:tokens],
            positions=tensors["positions"][:tokens],
            slots=tensors["slots"][:tokens],
            query_starts=tensors["query_starts"][: rows + 1],
            lengths=tensors["lengths"][:rows],
            block_tables=self._tables.by_step_row[:rows],
            logit_tokens=tensors["logit_tokens"][:samples],
            states=tensors["request_rows"][:rows],
            first_states=tensors["first_states"][:rows] if self._saves_states else None,
            saved_states=tensors["saved_states"][:tokens] if self._saves_states else None,
            windowed=windowed,
            has_prompts=has_prompts,
            decode_rows=decode_rows,
            lora_slots=tensors["lora_slots"][:tokens] if self._has_lora else None,
            sample_lora_slots=tensors["sample_lora_slots"][:samples] if self._has_lora else None,
            rope_positions=tensors["rope_positions"][:tokens] if self._has_mrope else None,
            images=self._images,
        )

    def _fill_rope_positions(
        self, arrays: dict[str, np.ndarray], step: ModelInput, shape: StepShape
    ) -> None:
        positions = arrays["rope_positions"]
        positions[: shape.tokens] = arrays["positions"][: shape.tokens]
        positions[: len(step.rope_positions)] = step.rope_positions
        # The angles of an image's tokens lie past the table's positions: see images/mrope.py.
        for span in self._images.spans if self._images else ():
            tokens = span.tokens
            positions[tokens] = self._max_positions + np.arange(tokens.start, tokens.stop)

    def _fill_states(
        self, arrays: dict[str, np.ndarray], step: ModelInput, shape: StepShape
    ) -> None:
        arrays["first_states"][: shape.rows] = arrays["request_rows"][: shape.rows]
        arrays["saved_states"][: shape.tokens] = 0
        for row, state in step.first_states:
            arrays["first_states"][row] = self._request_rows + state
        for token, state in step.saved_states:
            arrays["saved_states"][token] = self._request_rows + state

    def _fill_layout(
        self,
        arrays: dict[str, np.ndarray],
        step: ModelInput,
        request_rows: list[int],
        padding: list[int],
    ) -> StepShape:
        """`padding` has the token count of each padding row. All of those tokens sample."""
        starts = np.array(step.starts + [0] * len(padding))
        token_counts = np.array(step.token_counts + padding)
        sample_counts = np.array(step.sample_counts + padding)
        ends, sample_ends = token_counts.cumsum(), sample_counts.cumsum()
        firsts, live = ends - token_counts, len(step.token_ids)
        rows, tokens, samples = len(starts), int(ends[-1]), int(sample_ends[-1])

        arrays["request_rows"][:rows] = request_rows
        arrays["query_starts"][1 : rows + 1] = ends
        arrays["lengths"][:rows] = starts + token_counts

        positions = np.arange(tokens) + (starts - firsts).repeat(token_counts)
        arrays["positions"][:tokens] = positions
        arrays["token_ids"][:live] = step.token_ids
        arrays["slots"][:live] = step.slots
        if padding:
            arrays["token_ids"][live:tokens] = 0
            scratch = SCRATCH_BLOCK * self._block_size
            arrays["slots"][live:tokens] = scratch + positions[live:] % self._block_size
        arrays["feed_rows"][:tokens] = -1
        arrays["feed_rows"][firsts[: len(step.feed_rows)]] = step.feed_rows

        # A row samples after its last tokens.
        logit_tokens = np.arange(samples) + (ends - sample_ends).repeat(sample_counts)
        arrays["logit_tokens"][:samples] = logit_tokens
        arrays["sample_rows"][:samples] = arrays["request_rows"][:rows].repeat(sample_counts)
        if step.decode_only:
            return StepShape(rows, tokens, samples)
        decode_rows = next((row for row, count in enumerate(step.token_counts) if count > 1), 0)
        return StepShape(rows, tokens, samples, True, decode_rows)


def _fill_samples(arrays: dict[str, np.ndarray], output: SchedulerOutput) -> None:
    """Fills what depends on each sample's output position."""
    samples = [
        (row, row.samples, ahead)
        for row in output.rows
        if row.samples is not None
        for ahead in range(1 + row.drafted)
    ]
    keys = [
        noise_key(row.params.seed, row.key.choice, first + ahead)
        if row.params.temperature
        else _NO_NOISE
        for row, first, ahead in samples
    ]
    arrays["noise_keys"].ravel()[: 2 * len(keys)] = [*itertools.chain.from_iterable(keys)]
    # The token counts end before a row's first sampling input, unless that belongs to the prompt.
    uncounted = [ahead + 1 if first else ahead for _, first, ahead in samples]
    arrays["uncounted"][: len(samples)] = uncounted


def _fill_lora_slots(arrays: dict[str, np.ndarray], step: ModelInput, shape: StepShape) -> None:
    by_token = arrays["lora_slots"]
    by_token[: shape.tokens] = NO_ADAPTER
    if step.adapter_slots:
        by_token[: len(step.token_ids)] = np.repeat(step.adapter_slots, step.token_counts)
    arrays["sample_lora_slots"][: shape.samples] = by_token[arrays["logit_tokens"][: shape.samples]]


def _aligned(words: int) -> int:
    return words + -words % _ALIGNMENT_WORDS


def even_shares(total: int, count: int) -> list[int]:
    if count <= 0:
        return []
    size, longer = divmod(total, count)
    return [size] * (count - longer) + [size + 1] * longer
