"""Reads slices of named tensors from a set of safetensors files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from engine.errors import ConfigError

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class TensorFiles:
    def __init__(self, file_of: Mapping[str, Path]) -> None:
        """`file_of` gives each tensor's file."""
        self._file_of = file_of
        self._in_module: dict[str, list[str]] = {}
        for name in file_of:
            module, _, last = name.rpartition(".")
            self._in_module.setdefault(module, []).append(last)

    def in_module(self, module: str) -> Sequence[str]:
        """Returns the last part of the name of each of a module's own tensors."""
        return self._in_module.get(module, ())

    def shape(self, name: str) -> tuple[int, ...]:
        with safe_open(self._file_of[name], "pt") as file:
            return tuple(file.get_slice(name).get_shape())

    def holds_floats(self, name: str) -> bool:
        """Whether a tensor's type is one of FLOATS."""
        with safe_open(self._file_of[name], "pt") as file:
            return file.get_slice(name).get_dtype() in ("BF16", "F16", "F32", "F64")

    def read(self, name: str, shape: tuple[int, ...], cuts: Sequence[range]) -> Tensor:
        """Checks the tensor's shape, and reads the given range of each leading dimension."""
        # The file is opened anew each time, so that its pages leave this process with the tensor.
        with safe_open(self._file_of[name], "pt") as file:
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != shape:
                raise ConfigError(
                    f"model: {name} has the shape {tuple(stored.get_shape())}, but config.json"
                    f" (with hf_overrides) calls for {shape}"
                )
            ranges = [*cuts, *map(range, shape[len(cuts) :])]
            tensor: Tensor = stored[tuple(slice(cut.start, cut.stop) for cut in ranges)]
        return tensor

    def read_unquantized(self, name: str, shape: tuple[int, ...], cuts: Sequence[range]) -> Tensor:
        tensor = self.read(name, shape, cuts)
        if tensor.dtype not in FLOATS:
            raise ConfigError(
                f"model: {name} is quantised ({tensor.dtype}), which is not supported"
            )
        return tensor
