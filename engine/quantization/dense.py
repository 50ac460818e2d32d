"""The reader for checkpoints that are not quantised."""

from collections.abc import Sequence

from engine.quantization.layouts import Quantization
from engine.quantization.tensor_files import TensorFiles
from engine.quantization.weight import DenseWeight, Weight


def read_dense(
    files: TensorFiles,
    name: str,
    shape: tuple[int, ...],
    cuts: Sequence[range],
    quantization: Quantization | None,
) -> Weight:
    return DenseWeight(files.read_unquantized(name, shape, cuts).flatten(0, -2))
