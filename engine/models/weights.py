"""Reading parts of a model's tensors by name, from safetensors files or from a seeded generator."""

import math
import re
import zlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.errors import ConfigError
from engine.models.hub import weight_files
from engine.models.spec import ModelSpec

_DUMMY_PERIOD = 1_048_573  # A prime, so that a matrix's rows differ.
_PLAIN = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.weight")


class Weights:
    """A checkpoint's tensors stay on the host. Dummy ones are made on `device`."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._file_of: dict[str, Path] = {}
        for path in weight_files(Path(spec.folder)) if spec.folder else ():
            try:
                with safe_open(path, "pt") as file:
                    self._file_of |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise ConfigError(
                    f"model: cannot read {path} ({error}). Download or save it again"
                ) from error

    def read(
        self, name: str, shape: tuple[int, ...], *cuts: range | None, is_exact: bool = False
    ) -> Tensor:
        """Only the given range of each leading dimension, in the model's dtype or exact float32."""
        dtype = torch.float32 if is_exact else getattr(torch, self._spec.dtype)
        ranges = [
            cut or range(size) for size, cut in zip(shape, [*cuts, None, None, None], strict=False)
        ]
        if self._spec.folder is None:
            return _dummy(name, shape, dtype, self._device)[_slices(ranges)]
        if stored := self._stored(name):
            return self._read(stored, shape, ranges).to(dtype)
        return self._read_from_stack(name, shape, ranges).to(dtype)

    def _stored(self, name: str) -> str | None:
        """A bare model has no prefix, and one that also sees images has a longer one."""
        names = (
            name,
            name.removeprefix("model."),
            name.replace("model.", "model.language_model.", 1),
        )
        return next((name for name in names if name in self._file_of), None)

    def _read_from_stack(self, name: str, shape: tuple[int, ...], ranges: list[range]) -> Tensor:
        """Some checkpoints hold a layer's experts in two tensors, with gate above up."""
        found, experts = _EXPERT.fullmatch(name), self._spec.experts
        if found and experts:
            is_down, (rows, columns) = found[3] == "down", ranges
            if stored := self._stored(found[1] + ("down_proj" if is_down else "gate_up_proj")):
                whole = (experts.count, shape[0] * (1 if is_down else 2), shape[1])
                first, expert = shape[0] * (found[3] == "up"), int(found[2])
                rows = range(first + rows.start, first + rows.stop)
                return self._read(stored, whole, [range(expert, expert + 1), rows, columns])[0]
        raise ConfigError(
            f"model: the weights in {self._spec.folder} lack {name}, which config.json calls for"
        )

    def _read(self, name: str, shape: tuple[int, ...], ranges: list[range]) -> Tensor:
        tensor, block = self._cut(name, shape, ranges), self._spec.fp8_block
        if tensor.dtype in _PLAIN:
            return tensor
        if not (block and tensor.dtype == torch.float8_e4m3fn and len(shape) > 1):
            raise ConfigError(
                f"model: {name} is quantised ({tensor.dtype}), which is not supported"
            )
        if (scale_name := f"{name}_scale_inv") not in self._file_of:
            raise ConfigError(f"model: {name} is in FP8, but the weights lack {scale_name}")
        grid = (
            *shape[:-2],
            *(-(-size // step) for size, step in zip(shape[-2:], block, strict=True)),
        )
        scales = self._cut(scale_name, grid, [*ranges[:-2], *map(range, grid[-2:])])
        if not scales.is_floating_point():
            raise ConfigError(
                f"model: {scale_name} has the type {scales.dtype}, which is not supported"
            )
        rows, columns = (
            torch.arange(cut.start, cut.stop) // step
            for cut, step in zip(ranges[-2:], block, strict=True)
        )
        return tensor.float().mul_(scales.float()[..., columns][..., rows, :])

    def _cut(self, name: str, shape: tuple[int, ...], ranges: list[range]) -> Tensor:
        # Opened anew each time, so that the file's pages leave this process with the tensor.
        with safe_open(self._file_of[name], "pt") as file:
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != shape:
                raise ConfigError(
                    f"model: {name} has the shape {tuple(stored.get_shape())}, but config.json"
                    f" (with hf_overrides) calls for {shape}"
                )
            tensor: Tensor = stored[_slices(ranges)]
        return tensor


def _slices(ranges: list[range]) -> tuple[slice, ...]:
    return tuple(slice(cut.start, cut.stop) for cut in ranges)


def _dummy(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Seeded by name, on the host, because every worker must hold the same model.

    A large tensor repeats its noise: drawing eight billion numbers would take a minute.
    """
    generator, size = torch.Generator().manual_seed(zlib.crc32(name.encode())), math.prod(shape)
    noise = torch.empty(min(size, _DUMMY_PERIOD)).uniform_(-1, 1, generator=generator)
    noise = 1 + noise / 10 if name.endswith("norm.weight") else noise * shape[-1] ** -0.5
    return noise.to(device, dtype).repeat(-(-size // len(noise)))[:size].view(shape)
