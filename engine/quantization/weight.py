"""A weight matrix as a value with a format. Layers rearrange one; only backends open it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


class Weight(ABC):
    """An [outputs, depth] matrix. A range of columns has a step of 1."""

    format: str  # A backend lists the formats that it takes in BackendInfo.formats.

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind and shape can share a stack."""
        return self.format

    @abstractmethod
    def select_rows(self, rows: range) -> "Weight": ...

    @abstractmethod
    def select_columns(self, columns: range) -> "Weight": ...

    @abstractmethod
    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Returns the values as a contiguous tensor, which may share the weight's memory."""

    def concat(self, others: Sequence["Weight"]) -> "Weight":
        """Appends the rows of `others`. Weights that a format cannot join become dense."""
        return DenseWeight(torch.cat([each.dequantize(torch.float32) for each in (self, *others)]))

    def transposed(self) -> "Weight":
        return DenseWeight(self.dequantize(torch.float32).T)


@dataclass(frozen=True)
class DenseWeight(Weight):
    format = "dense"
    values: Tensor  # They have the checkpoint's dtype, and need not be contiguous.

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    def select_rows(self, rows: range) -> Weight:
        return DenseWeight(self.values[rows.start : rows.stop : rows.step])

    def select_columns(self, columns: range) -> Weight:
        return DenseWeight(self.values[:, columns.start : columns.stop])

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype).contiguous()

    def concat(self, others: Sequence[Weight]) -> Weight:
        alike = [other.values for other in others if isinstance(other, DenseWeight)]
        if len(alike) < len(others):
            return super().concat(others)
        return DenseWeight(torch.cat([self.values, *alike]))
