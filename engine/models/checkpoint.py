"""Reads parts of a model's tensors by name, from its files or from a seeded generator."""

import math
import pkgutil
import re
import zlib
from pathlib import Path

import torch
from torch import Tensor

from engine.errors import ConfigError
from engine.models.hub import weight_files
from engine.models.spec import ModelSpec
from engine.quantization.layouts import DENSE_READER
from engine.quantization.tensor_files import TensorFiles
from engine.quantization.weight import DenseWeight, Weight

_DUMMY_PERIOD = 1_048_573  # The period is a prime, so that a matrix's rows differ.
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.weight")


class Checkpoint:
    """A checkpoint's tensors stay on the host. Dummy ones are made on `device`."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._folder, self._device = spec.folder, device
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._files = TensorFiles(weight_files(Path(spec.folder)) if spec.folder else [])
        self._quantization = spec.quantization
        reader = spec.quantization.layout.reader if spec.quantization else DENSE_READER
        self._suffix = spec.quantization.layout.suffix if spec.quantization else ".weight"
        self._reader = pkgutil.resolve_name(reader)

    def read_tensor(
        self, name: str, shape: tuple[int, ...], rows: range | None = None, is_exact: bool = False
    ) -> Tensor:
        """Reads a tensor that is never quantised, in the model's dtype or in exact float32."""
        dtype, rows = torch.float32 if is_exact else self._dtype, rows or range(shape[0])
        if self._folder is None:
            return _dummy(name, shape, dtype, self._device)[rows.start : rows.stop]
        return self._files.read_unquantized(self._require(name), shape, [rows]).to(dtype)

    def read_weight(self, name: str, shape: tuple[int, int], rows: range) -> Weight:
        """Reads some rows of a matrix, in the format that its checkpoint's layout gives."""
        if self._folder is None:
            return DenseWeight(self.read_tensor(name, shape, rows))
        name = self._find(name.removesuffix(".weight") + self._suffix) or name
        place = self._in_stack(name, shape, rows) or (self._require(name), shape, [rows])
        weight: Weight = self._reader(self._files, *place, self._quantization)
        return weight

    def _find(self, name: str) -> str | None:
        """A bare model's names lack the prefix, and a multimodal model's have a longer one."""
        names = (
            name,
            name.removeprefix("model."),
            name.replace("model.", "model.language_model.", 1),
        )
        return next((name for name in names if name in self._files), None)

    def _require(self, name: str) -> str:
        if stored := self._find(name):
            return stored
        raise ConfigError(
            f"model: the weights in {self._folder} lack {name}, which config.json calls for"
        )

    def _in_stack(
        self, name: str, shape: tuple[int, int], rows: range
    ) -> tuple[str, tuple[int, ...], list[range]] | None:
        """Some checkpoints hold a layer's experts in two tensors, with gate above up."""
        if not (found := _EXPERT.fullmatch(name)) or self._find(name):
            return None
        prefix, expert, kind = found[1], int(found[2]), found[3]
        if not (stored := self._find(prefix + ("down_proj" if kind == "down" else "gate_up_proj"))):
            return None
        count = max(self._files.shape(stored)[0], expert + 1)
        first = shape[0] if kind == "up" else 0
        whole = (count, shape[0] if kind == "down" else 2 * shape[0], shape[1])
        cuts = [range(expert, expert + 1), range(first + rows.start, first + rows.stop)]
        return stored, whole, cuts


def _dummy(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The noise is seeded by name, on the host, because every worker must hold the same model.

    A large tensor repeats its noise: drawing eight billion numbers would take a minute.
    """
    generator, size = torch.Generator().manual_seed(zlib.crc32(name.encode())), math.prod(shape)
    noise = torch.empty(min(size, _DUMMY_PERIOD)).uniform_(-1, 1, generator=generator)
    noise = 1 + noise / 10 if name.endswith("norm.weight") else noise * shape[-1] ** -0.5
    return noise.to(device, dtype).repeat(-(-size // len(noise)))[:size].view(shape)
