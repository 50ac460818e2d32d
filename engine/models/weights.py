"""Reading a model's tensors by name, from safetensors files or from a seeded generator."""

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


def weight_reader(spec: ModelSpec) -> ReadWeight:
    read = _Checkpoint(Path(spec.folder)).read if spec.folder else _dummy
    return lambda name, shape: read(name, shape).to(getattr(torch, spec.dtype))


def _dummy(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Seeded by name, because every worker must hold the same model."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.empty(shape).uniform_(-1, 1, generator=generator)
    return 1 + noise / 10 if name.endswith("norm.weight") else noise * shape[-1] ** -0.5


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
