"""Turns a GPU's lack of memory at a worker's start into advice on the cluster file."""

import contextlib
from collections.abc import Iterator

import torch

from engine.config import WorkerSettings
from engine.errors import ConfigError

# Only torch's own allocator raises OutOfMemoryError. CUDA and cuBLAS say these.
_SIGNS = ("out of memory", "OUT_OF_MEMORY", "ALLOC_FAILED")


@contextlib.contextmanager
def advising_on_memory(settings: WorkerSettings, doing: str, or_else: str = "") -> Iterator[None]:
    """`doing` completes "ran out of memory while it", and `or_else` is a further fix."""
    try:
        yield
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        key = "gpu_memory_utilization" if settings.engine.kv_budget else "kv_cache_memory_bytes"
        raise ConfigError(
            f"{settings.role}.{key}: {settings.engine_id}'s GPU ran out of memory while it {doing}."
            f" Lower it, {or_else + ', ' if or_else else ''}or stop the other programs that"
            " nvidia-smi lists"
        ) from error


def _is_out_of_memory(error: BaseException | None) -> bool:
    """A capture that fails raises another error as it ends, so the earlier errors count too."""
    if error is None:
        return False
    says_so = isinstance(error, torch.OutOfMemoryError) or any(s in str(error) for s in _SIGNS)
    return says_so or _is_out_of_memory(error.__context__)
