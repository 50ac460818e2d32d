"""Reads parts of a model's tensors by name, from its files or from a seeded generator."""

import math
import zlib

import torch
from torch import Tensor

from engine.errors import ConfigError
from engine.models.inventory import Inventory
from engine.models.spec import ModelSpec
from engine.quantization import readers
from engine.quantization.rounding import quantize
from engine.quantization.scheme import Scheme
from engine.quantization.stored import StoredMatrix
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
        self._has_transposed_experts = spec.has_transposed_experts

    def read_tensor(
        self, name: str, shape: tuple[int, ...], rows: range | None = None, is_exact: bool = False
    ) -> Tensor:
        """Reads a tensor that is never quantised, in the model's dtype or in exact float32."""
        dtype, rows = torch.float32 if is_exact else self._dtype, rows or range(shape[0])
        if self._folder is None:
            return _dummy(name, shape, dtype, self._device)[rows.start : rows.stop]
        place = self._in_stack(name, shape, rows) or (self._require(name), shape, [rows])
        return self._files.read_unquantized(*place).reshape(len(rows), *shape[1:]).to(dtype)

    def read_integers(self, name: str, count: int) -> Tensor:
        """Reads a vector as int64. A dummy one has zeros."""
        if self._folder is None:
            return torch.zeros(count, dtype=torch.int64)
        return self._files.read(self._require(name), (count,), ()).long()

    def read_weight(
        self, name: str, shape: tuple[int, int], rows: range, is_dense: bool = False
    ) -> Weight:
        """Reads some rows of a matrix, in the format of its scheme unless it must be dense."""
        stored = self._stored(name, shape, rows) if self._folder else None
        scheme = self._scheme(name, stored)
        if stored and scheme and scheme.reader:
            weight: Weight = getattr(readers, scheme.reader)(stored, scheme)
            stored.require_all_read()
            return DenseWeight(weight.dequantize(torch.float32)) if is_dense else weight
        # Whole rows are rounded before ranks divide them, so every TP size gets the same values.
        values = stored.read_unquantized() if stored else self.read_tensor(name, shape, rows)
        return quantize(values, scheme) if scheme and not is_dense else DenseWeight(values)

    def _scheme(self, name: str, stored: StoredMatrix | None) -> Scheme | None:
        if not (rules := self._quantization):
            return None
        scheme = rules.scheme(name.removesuffix(".weight"))
        if not (stored and rules.is_stored):
            return scheme
        if stored.is_quantized and not (scheme or rules.fallback):
            raise stored.refusal("the config gives it no scheme")
        return (scheme or rules.fallback) if stored.is_quantized else None

    def _stored(self, name: str, shape: tuple[int, int], rows: range) -> StoredMatrix:
        name = self.inventory.find_matrix(name) or name
        if place := self._in_stack(name, shape, rows):
            return StoredMatrix(self._files, *place, self._is_transposed(*place[:2]))
        return StoredMatrix(self._files, self._require(name), shape, [rows])

    def _is_transposed(self, stack: str, shape: tuple[int, ...]) -> bool:
        if self._has_transposed_experts is None:
            return stack in self.inventory.file_of and tuple(self._files.shape(stack)) != shape
        return self._has_transposed_experts

    def _require(self, name: str) -> str:
        if stored := self.inventory.find(name):
            return stored
        raise ConfigError(
            f"model: the weights in {self._folder} lack {name}, which config.json calls for"
        )

    def _in_stack(
        self, name: str, shape: tuple[int, ...], rows: range
    ) -> tuple[str, tuple[int, ...], list[range]] | None:
        if not (found := self.inventory.find_stack(name)):
            return None
        count = max(self._files.shape(found.tensor)[0], found.expert + 1)
        whole = (count, shape[0] if found.half is None else 2 * shape[0], *shape[1:])
        first = (found.half or 0) * shape[0]
        cuts = [range(found.expert, found.expert + 1), range(first + rows.start, first + rows.stop)]
        return found.name, whole, cuts


def _dummy(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The noise is seeded by name, on the host, because every worker must hold the same model.

    A large tensor repeats its noise: drawing eight billion numbers would take a minute.
    """
    generator, size = torch.Generator().manual_seed(zlib.crc32(name.encode())), math.prod(shape)
    noise = torch.empty(min(size, _DUMMY_PERIOD)).uniform_(-1, 1, generator=generator)
    noise = 1 + noise / 10 if name.endswith("norm.weight") else noise * shape[-1] ** -0.5
    return noise.to(device, dtype).repeat(-(-size // len(noise)))[:size].view(shape)
