"""The mixture of experts. Each rank has some columns of every expert, or some whole experts."""

from collections.abc import Iterator
from typing import Self

import msgspec
from msgspec.structs import replace

from engine.backends.info import Feature
from engine.models.spec.activation import SWIGLU
from engine.models.spec.mlp import MlpSpec
from engine.models.spec.sublayer import BufferSpec, MatrixSpec, NormSpec, SublayerSpec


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
    router_name: str = "gate"
    router_has_bias: bool = False  # This bias is a part of the logits, unlike the routing bias.
    routing_bias_name: str = "gate.e_score_correction_bias"
    scales_name: str | None = None  # This tensor has a factor for each expert's routing weight.
    # If it is set, the experts work at this width, between two projections that all of them share.
    latent_size: int | None = None
    # Unless this is 0, the experts are divided: each of a replica's ranks holds so many whole ones.
    slots_per_rank: int = 0

    def matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        router = MatrixSpec(self.count, hidden, self.router_has_bias, dense_rows=self.count)
        matrices = {self.router_name: router}
        if self.latent_size:
            matrices["fc1_latent_proj"] = MatrixSpec(self.latent_size, hidden)
            matrices["fc2_latent_proj"] = MatrixSpec(hidden, self.latent_size)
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
            yield self.routing_bias_name
        if self.scales_name:
            yield self.scales_name

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        chosen, inner = self.chosen, self.expert.inner_size
        buffers = {
            "expert_logits": BufferSpec((self.count,), "float32"),
            "expert_ids": BufferSpec((chosen,), "int32"),
            "expert_weights": BufferSpec((chosen,), "float32"),
        }
        if not self.slots_per_rank:  # Divided experts work in buffers that `dispatch_bytes` counts.
            buffers |= {
                "expert_gate_up": BufferSpec((chosen, self.expert.activation.inputs * inner)),
                "expert_gated": BufferSpec((chosen, inner)),
                "expert_outputs": BufferSpec((chosen, self.latent_size or hidden)),
            }
        if self.latent_size:
            buffers["latent_input"] = buffers["latent_sum"] = BufferSpec((self.latent_size,))
            buffers["expert_sum"] = BufferSpec((hidden,))
        if self.shared_gate:
            buffers["shared_gates"] = BufferSpec((1,))
        return buffers | self.shared.buffers(hidden) if self.shared else buffers

    def shard(self, ranks: int) -> Self:
        shared = self.shared.shard(ranks) if self.shared else None
        expert = self.expert if self.slots_per_rank else self.expert.shard(ranks)
        return replace(self, expert=expert, shared=shared)

    def sharded_sizes(self, ranks: int) -> dict[str, int]:
        sizes = {} if self.slots_per_rank else {"columns of an expert": self.expert.inner_size}
        if self.shared:
            sizes["columns of its shared expert"] = self.shared.inner_size
        return sizes

    def problems(self) -> Iterator[str]:
        rule = self.routing
        size, left = divmod(self.count, rule.groups)
        is_grouped = not left and rule.kept_groups <= rule.groups and (size > 1 or rule.groups == 1)
        if not (is_grouped and 0 < self.chosen <= min(32, size * rule.kept_groups)):
            groups = f" in {rule.kept_groups} of {rule.groups} groups" if rule.groups > 1 else ""
            yield f"choosing {self.chosen} of {self.count} experts{groups}"
        if self.count > 1024:
            yield f"a layer of {self.count} experts (more than 1024)"

    def features(self) -> set[Feature]:
        features: set[Feature] = {"moe", *(self.shared.features() if self.shared else ())}
        if self.expert.activation != SWIGLU or self.expert.has_bias or self.scales_name:
            features.add("expert_options")
        return features | {"elementwise"} if self.latent_size else features

    def all_matrices(self, hidden: int) -> dict[str, MatrixSpec]:
        matrices, held = self.matrices(hidden), self.slots_per_rank or self.count
        for name, matrix in self.expert.matrices(self.latent_size or hidden).items():
            matrices[f"{self.expert.name}.0.{name}"] = matrix._replace(copies=held)
        if shared := self.shared:
            matrices |= {f"{shared.name}.{n}": each for n, each in shared.matrices(hidden).items()}
        return matrices


class ParallelMoeSpec(MoeSpec, frozen=True, kw_only=True, tag="parallel_moe"):
    """Gemma 4's experts, which run beside a layer's MLP. The two results are normed and added.

    The router and the experts each norm the residual for themselves.
    """

    input_norm: NormSpec
    output_norm: NormSpec
    mlp_output_norm: NormSpec

    def tensor_names(self, hidden: int) -> Iterator[str]:
        yield from super().tensor_names(hidden)
        norms = (self.input_norm, self.output_norm, self.mlp_output_norm)
        yield from (f"{norm.name}.weight" for norm in norms)
        yield "router.scale"

    def buffers(self, hidden: int) -> dict[str, BufferSpec]:
        own = dict.fromkeys(("router_input", "expert_input", "expert_sum"), BufferSpec((hidden,)))
        return super().buffers(hidden) | own

    def features(self) -> set[Feature]:
        return super().features() | {"elementwise"}
