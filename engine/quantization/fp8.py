"""The FP8 weight format, and the reader for block FP8 checkpoints as DeepSeek publishes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.errors import ConfigError
from engine.quantization.dense import read_dense
from engine.quantization.layouts import Quantization
from engine.quantization.tensor_files import TensorFiles
from engine.quantization.weight import Weight


@dataclass(frozen=True)
class Fp8Weight(Weight):
    """Each row has a scale for every group of columns, so rows can be rearranged freely."""

    format = "fp8"
    values: Tensor  # [rows, columns] float8_e4m3fn
    scales: Tensor  # [rows, groups] float32
    group_size: int
    offset: int = 0  # The first column lies this far into its group.

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def select_rows(self, rows: range) -> Weight:
        cut = slice(rows.start, rows.stop)
        return replace(self, values=self.values[cut], scales=self.scales[cut])

    def select_columns(self, columns: range) -> Weight:
        first_group, offset = divmod(self.offset + columns.start, self.group_size)
        end_group = -(-(self.offset + columns.stop) // self.group_size)
        values = self.values[:, columns.start : columns.stop]
        return Fp8Weight(values, self.scales[:, first_group:end_group], self.group_size, offset)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        groups = (self.offset + torch.arange(self.shape[1])) // self.group_size
        return self.values.float().mul_(self.scales[:, groups]).to(dtype).contiguous()

    def concat(self, others: Sequence[Weight]) -> Weight:
        alike = [
            other
            for other in (self, *others)
            if isinstance(other, Fp8Weight)
            and (other.group_size, other.offset) == (self.group_size, self.offset)
        ]
        if len(alike) <= len(others):
            return super().concat(others)
        values, scales = [each.values for each in alike], [each.scales for each in alike]
        return replace(self, values=torch.cat(values), scales=torch.cat(scales))


def read_block_fp8(
    files: TensorFiles,
    name: str,
    shape: tuple[int, ...],
    cuts: Sequence[range],
    quantization: Quantization,
) -> Weight:
    values = files.read(name, shape, cuts)
    if values.dtype != torch.float8_e4m3fn:  # Such a checkpoint leaves some matrices as they were.
        return read_dense(files, name, shape, cuts, None)
    if (scale_name := f"{name}_scale_inv") not in files:
        raise ConfigError(f"model: {name} is in FP8, but the weights lack {scale_name}")
    options = dict(quantization.options)
    block_rows, block_columns = int(options["block_rows"]), int(options["block_columns"])
    grid = (*shape[:-2], -(-shape[-2] // block_rows), -(-shape[-1] // block_columns))
    scales = files.read(scale_name, grid, cuts[:-1])
    if not scales.is_floating_point():
        raise ConfigError(
            f"model: {scale_name} has the type {scales.dtype}, which is not supported"
        )
    blocks = torch.arange(cuts[-1].start, cuts[-1].stop) // block_rows
    return Fp8Weight(values.flatten(0, -2), scales.float().flatten(0, -2)[blocks], block_columns)
