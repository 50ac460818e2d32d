"""One rank's LoRA slots: their memory for each product, and which slot each token of a step has.

A slot's memory never moves, so a captured step serves whichever adapters are in the slots.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.arguments import LoraWeights
from engine.backends.base import Backend
from engine.lora.files import StoredMatrix, StoredModule
from engine.lora.targets import lora_targets
from engine.models.spec import ModelSpec

_MOST_PARTS = 3  # The kernels take no more.


class Origin(NamedTuple):
    """Some of a product's rows are these rows and columns of a checkpoint's matrix."""

    module: str
    rows: range
    columns: range


class _Part(NamedTuple):
    """Neighbouring rows of a product that come from one module, and so share its A."""

    weights: LoraWeights
    number: int
    origins: tuple[Origin, ...]


# For each part, this has its A and its B as a slot holds them, or None if they stay unused.
ShardedAdapter = list[tuple[Tensor, Tensor] | None]


class LoraSlots:
    def __init__(self, spec: ModelSpec, backend: Backend) -> None:
        assert spec.lora
        self._sizes, self._backend = spec.lora, backend
        self.targets = lora_targets(spec, spec.lora.max_rank)
        self._parts: list[_Part] = []
        self._token_slots: Tensor | None = None

    # The model calls these.

    def allocate(self, origins: Sequence[Origin]) -> LoraWeights:
        """Makes room for a product whose rows are those of `origins`, in turn."""
        parts = [tuple(run) for _, run in itertools.groupby(origins, lambda each: each.module)]
        assert len(parts) <= _MOST_PARTS
        ends = tuple(itertools.accumulate(sum(len(each.rows) for each in part) for part in parts))
        slots, rank, dtype = self._sizes.slots, self._sizes.max_rank, self._backend.options.dtype
        allocate = self._backend.runtime.weight_tensor
        weights = LoraWeights(
            a=allocate((slots, len(parts), rank, len(origins[0].columns)), dtype),
            b=allocate((slots, rank, ends[-1]), dtype),
            ranks=torch.zeros(slots, len(parts), dtype=torch.int32, device=self._backend.device),
            part_ends=ends,
        )
        self._parts += [_Part(weights, index, part) for index, part in enumerate(parts)]
        return weights

    def select(self, token_slots: Tensor | None) -> None:
        """Says which slot each row of the following products has."""
        self._token_slots = token_slots

    def add(self, out: Tensor, x: Tensor, weights: LoraWeights) -> None:
        assert self._token_slots is not None and len(self._token_slots) == len(x)
        self._backend.matmul.add_lora(out, x, weights, self._token_slots)

    # A worker calls these.

    def shard(self, modules: Iterable[StoredModule]) -> ShardedAdapter:
        """Cuts this rank's part out of an adapter, on the host. Any thread may call it.

        Where ranks divide a product's columns, they divide A's too, and their all-reduce adds the
        adapter's terms up with the base's.
        """
        by_name, dtype = {module.name: module for module in modules}, self._backend.options.dtype

        def cut(origins: tuple[Origin, ...]) -> tuple[Tensor, Tensor] | None:
            if not (module := by_name.get(origins[0].module)):
                return None
            a, b = _tensor(module.a), _tensor(module.b)
            own_b = torch.cat([b[_slice(origin.rows)] for origin in origins]).float() * module.scale
            own_a = a[:, _slice(origins[0].columns)]
            return own_a.to(dtype).contiguous(), own_b.T.to(dtype).contiguous()

        return [cut(part.origins) for part in self._parts]

    def write(self, slot: int, adapter: ShardedAdapter) -> None:
        """Must be called between steps, on their thread."""
        for (weights, part, _), matrices in zip(self._parts, adapter, strict=True):
            rank = len(matrices[0]) if matrices else 0
            weights.ranks[slot, part] = rank
            if matrices:
                (a, b), end = matrices, weights.part_ends[part]
                weights.a[slot, part, :rank].copy_(a)
                weights.b[slot, :rank, end - b.shape[1] : end].copy_(b)


def _tensor(stored: StoredMatrix) -> Tensor:
    return torch.frombuffer(stored.data, dtype=getattr(torch, stored.dtype)).view(stored.shape)


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)
