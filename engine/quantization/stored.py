"""One matrix of a checkpoint, as the tensors that a reader finds beside each other."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.errors import ConfigError
from engine.quantization.tensor_files import FLOATS, TensorFiles

# These change no weight. Kernels find an input's scales themselves, and the KV cache has none.
_UNREAD = frozenset({
    "bias", "weight_shape", "input_scale", "input_zero_point", "input_offset", "input_global_scale",
    "activation_scale", "output_scale", "k_scale", "v_scale", "k_bias", "v_bias", "scale_bias",
    "act_scale", "weight_bias",
})  # fmt: skip


class StoredMatrix:
    """Its tensors are named by their part, such as "weight_scale" or "qzeros".

    A stack of experts has no module of its own. Its name takes the place of the word "weight".
    """

    def __init__(
        self,
        files: TensorFiles,
        name: str,
        shape: tuple[int, ...],
        cuts: Sequence[range],
        is_transposed: bool = False,
    ) -> None:
        """`shape` is the unquantised tensor's. `cuts` select a matrix of a stack, and its rows.

        With `is_transposed`, the part "weight" has the last two of those dimensions swapped.
        """
        self._is_transposed = is_transposed
        self._files, self._stack_shape, self._stack_cuts = files, shape[:-2], cuts[:-1]
        self.outputs, self.depth = shape[-2:]
        self.rows = cuts[-1]
        module, _, last = name.rpartition(".")
        self.name = name if self._stack_shape else module
        self._names = {part: f"{module}.{part}" for part in files.in_module(module)}
        if self._stack_shape:
            own = {part: each for part, each in self._names.items() if part.startswith(last)}
            self._names = {part.replace(last, "weight", 1): each for part, each in own.items()}
        self._unread = self._names.keys() - _UNREAD

    def __contains__(self, part: str) -> bool:
        return part in self._names

    @property
    def is_quantized(self) -> bool:
        return "weight" not in self or not self._files.holds_floats(self._names["weight"])

    def read(
        self,
        part: str,
        shape: tuple[int, ...],
        cuts: Sequence[range] = (),
        dtypes: Sequence[torch.dtype] = FLOATS,
    ) -> Tensor:
        """Checks a tensor's shape and type, and reads the given range of each leading dimension.

        Writers differ in the dimensions of size 1 that they keep, so those are not compared.
        """
        name = self._require(part)
        if part == "weight" and self._is_transposed:  # A square matrix would pass the check below.
            raise self.refusal("its experts are stored transposed")
        whole, stored = (*self._stack_shape, *shape), self._files.shape(name)
        if stored != whole and _squeezed(stored) == _squeezed(whole):
            ranges = [slice(cut.start, cut.stop) for cut in (*self._stack_cuts, *cuts)]
            tensor = self._files.read(name, stored, ()).reshape(whole)[tuple(ranges)]
        else:
            tensor = self._files.read(name, whole, [*self._stack_cuts, *cuts])
        if tensor.dtype not in dtypes:
            raise self.refusal(f"its {part} has the type {tensor.dtype}")
        self._unread.discard(part)
        return tensor[0] if self._stack_shape else tensor

    def read_rows(self, part: str, columns: int, dtypes: Sequence[torch.dtype] = FLOATS) -> Tensor:
        return self.read(part, (self.outputs, columns), [self.rows], dtypes)

    def read_unquantized(self) -> Tensor:
        sizes, ranges = [self.outputs, self.depth], [self.rows, range(self.depth)]
        if self._is_transposed:
            sizes, ranges = sizes[::-1], ranges[::-1]
        shape, cuts = (*self._stack_shape, *sizes), [*self._stack_cuts, *ranges]
        matrix = self._files.read_unquantized(self._require("weight"), shape, cuts).flatten(0, -2)
        return matrix.T if self._is_transposed else matrix

    def require_all_read(self) -> None:
        """A tensor that the reader does not know may change what the others mean."""
        if self._unread:
            raise self.refusal(f"it has a {min(self._unread)}")

    def refusal(self, reason: str) -> ConfigError:
        return ConfigError(
            f"model: {self.name} is quantised in a way that is not supported, or not as its config"
            f" says: {reason}"
        )

    def _require(self, part: str) -> str:
        if part not in self:
            raise self.refusal(f"the weights lack its {part}")
        return self._names[part]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
