"""Reads parts of a model's tensors by name, from its files or from a seeded generator."""

import math
import pkgutil
import zlib

import torch
from torch import Tensor

from engine.errors import ConfigError
from engine.models.inventory import Inventory
from engine.models.spec import ModelSpec
from engine.quantization.layouts import DENSE_READER
from engine.quantization.tensor_files import TensorFiles
from engine.quantization.weight import DenseWeight, Weight

_DUMMY_PERIOD = 1_048_573  # The period is a prime, so that a matrix's rows differ.


class Checkpoint:
    """A checkpoint's tensors stay on the host. Dummy ones are made on `device`."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._folder, self._device = spec.folder, device
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self.inventory = Inventory(spec)
        self._files = TensorFiles(self.inventory.file_of)
        self._quantization = spec.quantization
        reader = spec.quantization.layout.reader if spec.quantization else DENSE_READER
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
        name = self.inventory.find_matrix(name) or name
        place = self._in_stack(name, shape, rows) or (self._require(name), shape, [rows])
        weight: Weight = self._reader(self._files, *place, self._quantization)
        return weight

    def _require(self, name: str) -> str:
        if stored := self.inventory.find(name):
            return stored
        raise ConfigError(
            f"model: the weights in {self._folder} lack {name}, which config.json calls for"
        )

    def _in_stack(
        self, name: str, shape: tuple[int, int], rows: range
    ) -> tuple[str, tuple[int, ...], list[range]] | None:
        if not (found := self.inventory.find_stack(name)):
            return None
        stored, expert, kind = found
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
