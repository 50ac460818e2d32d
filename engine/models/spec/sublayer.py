"""What every mixer and MLP declares: its matrices, its buffers and how ranks divide it.

A shape is written here once. The memory plan adds these declarations up, and the layers are loaded
from them.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, Self

import msgspec

from engine.backends.info import Feature


def part_of(total: int, rank: int, ranks: int) -> range:
    """Returns a rank's heads or columns. With fewer of those than ranks, neighbours share one."""
    first = rank * total // ranks
    return range(first, max((rank + 1) * total // ranks, first + 1))


class MatrixSpec(NamedTuple):
    rows: int
    columns: int
    has_bias: bool = False
    # So many of its rows are never held quantised: their results choose experts or step sizes,
    # or they are multiplied transposed.
    dense_rows: int = 0
    is_sensitive: bool = False  # Rounding it to 4 bits costs the most accuracy.
    copies: int = 1  # It is held so many times. A layer's first expert stands for all of them.

    @property
    def is_dense(self) -> bool:
        return self.dense_rows == self.rows


class BufferSpec(NamedTuple):
    """Working memory with a row for each token. Layers share a buffer of one name and shape."""

    shape: tuple[int, ...]
    dtype: Literal["float32", "int32"] | None = None  # None is the backend's activation dtype.

    def token_bytes(self, value_bytes: int) -> int:
        return math.prod(self.shape) * (4 if self.dtype else value_bytes)


class NormSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """An RMS norm, by its name in the checkpoint."""

    name: str
    epsilon: float
    is_centered: bool = False  # The checkpoint stores the weight's distance from 1.


class SublayerSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """A mixer or an MLP. `hidden` is always the model's hidden size."""

    name: str  # The checkpoint has the sublayer under this name, within its layer. It may be "".

    @property
    def prefix(self) -> str:
        return f"{self.name}." if self.name else ""

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        """Returns the weight matrices, by their names within the sublayer."""
        raise NotImplementedError

    def tensor_names(self, hidden: int) -> Iterator[str]:
        """Yields the name, within the sublayer, of every tensor that its layer reads."""
        for name, matrix in self.matrices(hidden).items():
            yield f"{name}.weight"
            if matrix.has_bias:
                yield f"{name}.bias"

    def spare_modules(self) -> tuple[str, ...]:
        """Returns the modules that a checkpoint may store here, though nothing ever reads them."""
        return ()

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        raise NotImplementedError

    def shard(self, ranks: int) -> Self:
        """Returns the sizes of what each of so many ranks holds."""
        raise NotImplementedError

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        """Returns the sizes that a TP size must divide, by the words that an error uses."""
        raise NotImplementedError

    def problems(self) -> Iterator[str]:
        """Yields each size that the kernels cannot compute."""
        yield from ()

    def features(self) -> set[Feature]:
        """Returns what a backend must offer for this sublayer."""
        return set()

    def all_matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        """Returns its own matrices, and those of the sublayers within it."""
        return self.matrices(hidden)
