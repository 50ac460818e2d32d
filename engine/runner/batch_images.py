"""Turns the images of a scheduled step into what the model's layers take."""

import itertools
from typing import cast

import numpy as np
import torch
from torch import Tensor

from engine.backends.arguments import BatchImages, ImageSpan
from engine.backends.runtime import Runtime
from engine.scheduling.output import ModelInput, SchedulerOutput


def _spans(step: ModelInput) -> tuple[ImageSpan, ...]:
    firsts = [*itertools.accumulate(step.token_counts, initial=0)]

    def span(row: int, start: int, end: int, span_start: int) -> ImageSpan:
        offset = firsts[row] - step.starts[row]
        return ImageSpan(row, slice(offset + start, offset + end), range(span_start, end))

    return tuple(span(row, run.start, run.end, run.span_start) for row, run in step.image_runs)


def batch_images(output: SchedulerOutput, runtime: Runtime) -> BatchImages | None:
    step = output.model_input
    if not step.image_runs:
        return None
    spans = _spans(step)
    tokens = np.concatenate([np.arange(span.tokens.start, span.tokens.stop) for span in spans])
    parts = [
        cast(Tensor, features).narrow(1, run.first_feature, run.end - run.start)
        for row in output.rows
        for run, features in row.images
    ]
    return BatchImages(
        spans,
        runtime.upload(tokens, torch.int64),
        torch.cat(parts, 1) if parts else None,
        runtime.upload(_coordinates(step, tokens), torch.int64) if step.rope_positions else None,
    )


def _coordinates(step: ModelInput, tokens: np.ndarray) -> np.ndarray:
    """An image's frame, rows and columns all count from the position of its first token."""
    offsets = []
    for _, run in step.image_runs:
        rows, columns = np.divmod(run.first_feature + np.arange(run.end - run.start), run.columns)
        offsets.append(np.stack([np.zeros_like(rows), rows, columns], 1))
    coordinates: np.ndarray = np.array(step.rope_positions)[tokens, None] + np.concatenate(offsets)
    return coordinates
