"""Reading a model's tensors by name, from safetensors files or from a seeded generator."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from engine.errors import ConfigError
from engine.models.files import weight_files
from engine.models.spec import ModelSpec

# (name, shape) -> the tensor, in the model's dtype
ReadWeight = Callable[[str, tuple[int, ...]], torch.Tensor]
_DUMMY_PERIOD = 1_048_573  # A prime, so that a matrix's rows differ.


def weight_reader(spec: ModelSpec, device: torch.device) -> ReadWeight:
    """A checkpoint's tensors stay on the host. Dummy ones are made on `device`."""
    dtype = getattr(torch, spec.dtype)
    if spec.folder is None:
        return lambda name, shape: _dummy(name, shape, dtype, device)
    checkpoint = _Checkpoint(Path(spec.folder))
    return lambda name, shape: checkpoint.read(name, shape).to(dtype)


def _dummy(
    name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """Seeded by name, on the host, because every worker must hold the same model.

    A large tensor repeats its noise: drawing eight billion numbers would take a minute.
    """
    generator, size = torch.Generator().manual_seed(zlib.crc32(name.encode())), math.prod(shape)
    noise = torch.empty(min(size, _DUMMY_PERIOD)).uniform_(-1, 1, generator=generator)
    noise = 1 + noise / 10 if name.endswith("norm.weight") else noise * shape[-1] ** -0.5
    return noise.to(device, dtype).repeat(-(-size // len(noise)))[:size].view(shape)


class _Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file_of: dict[str, Path] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "pt") as file:
                    self._file_of |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise ConfigError(
                    f"model: cannot read {path} ({error}). Download or save it again"
                ) from error

    def read(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        stored = name if name in self._file_of else name.removeprefix("model.")
        if stored not in self._file_of:
            raise ConfigError(
                f"model: the weights in {self._folder} lack {name}, which config.json calls for"
            )
        # Opened anew each time, so that the file's pages leave this process with the tensor.
        with safe_open(self._file_of[stored], "pt") as file:
            tensor: torch.Tensor = file.get_tensor(stored)
        if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
            raise ConfigError(
                f"model: {name} is quantised ({tensor.dtype}), which is not supported"
            )
        if tensor.shape != shape:
            raise ConfigError(
                f"model: {name} has the shape {tuple(tensor.shape)}, but config.json (with"
                f" hf_overrides) calls for {shape}"
            )
        return tensor
