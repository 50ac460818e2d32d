"""The gated MLP, alone or as a mixture of experts. Each rank has some columns of every one."""

from collections.abc import Iterator
from typing import Self

import msgspec
from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, SublayerSpec


class MlpSpec(SublayerSpec, frozen=True, tag="mlp"):
    inner_size: int
    has_bias: bool = False

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        up = MatrixSpec(self.inner_size, hidden, self.has_bias)
        down = MatrixSpec(hidden, self.inner_size, self.has_bias)
        return {"gate_proj": up, "up_proj": up, "down_proj": down}

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        inner = self.inner_size
        return {"gate_up": BufferSpec((2 * inner,)), "gated": BufferSpec((inner,))}

    def shard(self, ranks: int) -> Self:
        return replace(self, inner_size=self.inner_size // ranks)

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        return {"MLP columns": self.inner_size}


class Routing(msgspec.Struct, frozen=True):
    """How a token's experts are chosen and weighted. `Ops.route` states the rule."""

    normalises: bool
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1


class MoeSpec(SublayerSpec, frozen=True, tag="moe"):
    count: int
    chosen: int
    expert: MlpSpec  # In the checkpoint, each expert's number follows this spec's name.
    routing: Routing
    has_routing_bias: bool = False
    shared: MlpSpec | None = None  # Every token passes this MLP as well.
    shared_gate: str | None = None  # The name of the matrix that gates the shared MLP.

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        matrices = {"gate": MatrixSpec(self.count, hidden, dense_rows=self.count)}
        if self.shared_gate:
            matrices[self.shared_gate] = MatrixSpec(1, hidden, dense_rows=1)
        return matrices

    def tensor_names(self, hidden: int) -> Iterator[str]:
        yield from super().tensor_names(hidden)
        for name in self.expert.tensor_names(hidden):
            yield from (f"{self.expert.name}.{index}.{name}" for index in range(self.count))
        if self.shared:
            yield from (f"{self.shared.name}.{name}" for name in self.shared.tensor_names(hidden))
        if self.has_routing_bias:
            yield "gate.e_score_correction_bias"

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        chosen, inner = self.chosen, self.expert.inner_size
        buffers = {
            "expert_logits": BufferSpec((self.count,), "float32"),
            "expert_ids": BufferSpec((chosen,), "int32"),
            "expert_weights": BufferSpec((chosen,), "float32"),
            "expert_gate_up": BufferSpec((chosen, 2 * inner)),
            "expert_gated": BufferSpec((chosen, inner)),
            "expert_outputs": BufferSpec((chosen, hidden)),
        }
        if self.shared_gate:
            buffers["shared_gates"] = BufferSpec((1,))
        return buffers | self.shared.buffers(hidden) if self.shared else buffers

    def shard(self, ranks: int) -> Self:
        shared = self.shared.shard(ranks) if self.shared else None
        return replace(self, expert=self.expert.shard(ranks), shared=shared)

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        sizes = {"columns of an expert": self.expert.inner_size}
        if self.shared:
            sizes["columns of its shared expert"] = self.shared.inner_size
        return sizes

    def problems(self) -> Iterator[str]:
        rule = self.routing
        size, left = divmod(self.count, rule.groups)
        is_grouped = not left and rule.kept_groups <= rule.groups and (size > 1 or rule.groups == 1)
        if not (is_grouped and self.chosen <= min(32, size * rule.kept_groups)):
            groups = f" in {rule.kept_groups} of {rule.groups} groups" if rule.groups > 1 else ""
            yield f"choosing {self.chosen} of {self.count} experts{groups}"
        if self.count > 1024:
            yield f"a layer of {self.count} experts (more than 1024)"

    def features(self) -> set[Feature]:
        return {"moe"}

    def all_matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        matrices = self.matrices(hidden)
        for name, matrix in self.expert.matrices(hidden).items():
            matrices[f"{self.expert.name}.0.{name}"] = matrix._replace(copies=self.count)
        if shared := self.shared:
            matrices |= {f"{shared.name}.{n}": each for n, each in shared.matrices(hidden).items()}
        return matrices
