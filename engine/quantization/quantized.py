"""The value that every quantised checkpoint is read into, and that kernels exist for."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.quantization.scheme import Activations, Format
from engine.quantization.weight import Weight

# These are the values of fp4's codes. Bit 3 is the sign.
FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_BY_ROW = ("values", "scales", "zeros", "row_scales")


@dataclass(frozen=True)
class QuantizedWeight(Weight):
    """An entry is (its value - its group's zero) * its group's scale * its row's scale.

    A group is some columns of one row, so rows can be rearranged freely. Values are unpacked here,
    one to a byte, and each backend packs them in its own way.
    """

    format: Format
    # [rows, columns]. The integer formats are signed int8, fp8 is float8_e4m3fn, and fp4 is its
    # codes in uint8.
    values: Tensor
    scales: Tensor  # [rows, groups], of a ScaleDtype. They are float32 for fp8.
    group_size: int
    offset: int = 0  # The first column lies this far into its group.
    zeros: Tensor | None = None  # [rows, groups] int8
    row_scales: Tensor | None = None  # [rows] float32
    # [columns] int64: each column's group, if activation order has scattered the groups.
    scattered_groups: Tensor | None = None
    activations: Activations | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def kind(self) -> Hashable:
        tensors = tuple((name, each.dtype, each.shape[1:]) for name, each in self._by_row().items())
        groups = (self.group_size, self.offset, self.scattered_groups is None)
        return self.format, groups, self.activations, tensors

    @property
    def column_groups(self) -> Tensor:
        if self.scattered_groups is not None:
            return self.scattered_groups
        columns = torch.arange(self.shape[1], device=self.values.device)
        return (self.offset + columns) // self.group_size

    def select_rows(self, rows: range) -> Weight:
        cut = slice(rows.start, rows.stop, rows.step)
        return self._with({name: tensor[cut] for name, tensor in self._by_row().items()})

    def select_columns(self, columns: range) -> Weight:
        cut = slice(columns.start, columns.stop)
        if self.scattered_groups is not None:
            groups = self.scattered_groups[cut]
            return replace(self, values=self.values[:, cut], scattered_groups=groups)
        first, offset = divmod(self.offset + columns.start, self.group_size)
        kept = slice(first, -(-(self.offset + columns.stop) // self.group_size))
        zeros = None if self.zeros is None else self.zeros[:, kept]
        values, scales = self.values[:, cut], self.scales[:, kept]
        return replace(self, values=values, scales=scales, zeros=zeros, offset=offset)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.format == "fp4":
            values = torch.tensor(FP4_VALUES, device=self.values.device)[self.values.int()]
        else:
            values = self.values.float()
        scales, groups = self.scales.float(), self.column_groups
        if self.zeros is not None:
            values -= self.zeros[:, groups]
        if self.row_scales is not None:
            scales = scales * self.row_scales[:, None]
        return values.mul_(scales[:, groups]).to(dtype).contiguous()

    def concat(self, others: Sequence[Weight]) -> Weight:
        parts = [each._by_row() for each in others if isinstance(each, QuantizedWeight)]
        if not all(map(self._can_join, others)):
            return super().concat(others)
        own = self._by_row()
        return self._with({n: torch.cat([own[n], *(part[n] for part in parts)]) for n in own})

    def _can_join(self, other: Weight) -> bool:
        if not isinstance(other, QuantizedWeight) or self.kind != other.kind:
            return False
        return self.scattered_groups is None or self.column_groups.equal(other.column_groups)

    def _by_row(self) -> dict[str, Tensor]:
        return {name: tensor for name in _BY_ROW if (tensor := getattr(self, name)) is not None}

    def _with(self, tensors: dict[str, Tensor]) -> Weight:
        return replace(self, **tensors)  # type: ignore[arg-type]
