"""The plans of replicas and their parts: a layout and the role specs, fitted to a node."""

import hashlib
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.planning.model.batch_invariance import require_batch_invariance
from cluster.planning.model.checkpoint import Checkpoint
from cluster.planning.model.weight_sources import in_folders
from cluster.planning.node import host_memory
from cluster.planning.node.gpu_defaults import sized_for
from cluster.planning.node.gpu_memory import GpuMemory, require_length
from cluster.planning.node.layout import Assignment, NodeLayout
from cluster.planning.node.slots import GROUP_MARK, ROLES
from cluster.planning.roles import NO_MEETING, Meeting, RoleSpec, resolve_role
from engine.config import EngineSettings, KVCacheBudget
from engine.protocol.address import Address
from engine.protocol.messages import Capacity, Role


class PartPlan(msgspec.Struct, frozen=True):
    """Every decision about a replica's ranks on one node. It holds while they are there."""

    spec: RoleSpec
    host: str
    assignment: Assignment
    capacity: Capacity  # Each attention group has this much.
    kv_budget: KVCacheBudget | None  # With a budget, `capacity.blocks` is only an estimate.
    host_gpus: tuple[str, ...] = ()

    @property
    def engine_id(self) -> str:
        """Returns the replica's name."""
        return self.assignment.ports.engine_id

    @property
    def role(self) -> Role:
        return self.spec.role

    @property
    def ranks(self) -> tuple[int, ...]:
        return self.assignment.ranks

    @property
    def address(self) -> Address:
        return Address(self.host, self.assignment.ports.ranks[0])

    @property
    def gpu_share(self) -> float:
        return self.assignment.gpu.share if self.assignment.gpu else 0.0

    def engine_settings(
        self, rank: int = 0, meeting: Meeting = NO_MEETING, weights_file: str | None = None
    ) -> EngineSettings:
        threads = max(1, self.assignment.cpu.threads // len(self.ranks))
        return self.spec.engine_settings(
            rank, meeting, threads, self.capacity, self.kv_budget, weights_file
        )


class ReplicaPlan(msgspec.Struct, frozen=True):
    parts: dict[str, PartPlan]  # The keys are node ids. The part with the first rank comes first.

    @property
    def first(self) -> PartPlan:
        return next(iter(self.parts.values()))

    @property
    def addresses(self) -> tuple[Address, ...]:
        """Returns where each rank listens, in the ranks' order."""
        by_rank = {
            rank: Address(part.host, port)
            for part in self.parts.values()
            for rank, port in zip(part.ranks, part.assignment.ports.ranks, strict=True)
        }
        return tuple(by_rank[rank] for rank in sorted(by_rank))

    def meeting(self, start_id: str, rendezvous_file: str) -> Meeting:
        if port := self.first.assignment.ports.rendezvous:
            return Meeting(self.addresses, start_id, rendezvous=Address(self.first.host, port))
        return Meeting(self.addresses, start_id, rendezvous_file)


def process_name(part: PartPlan, rank: int) -> str:
    """Names a rank's process and its log. A group's first rank has the group's engine id."""
    group, group_rank = divmod(rank, part.spec.ranks)
    name = f"{part.engine_id}{GROUP_MARK}{group}" if part.spec.groups > 1 else part.engine_id
    return f"{name}.{group_rank}" if group_rank else name


def plan_parts(
    config: ClusterConfig,
    transport: str,
    checkpoint: Checkpoint,
    layout: NodeLayout,
    replicas: Mapping[Role, int],
) -> tuple[list[PartPlan], int]:
    """Returns the node's parts, and the bytes of main memory that the node needs with them."""
    facts, length = layout.facts, checkpoint.max_model_len
    model = in_folders(checkpoint.model, facts.folders)
    backend, on_gpu = facts.backend.name, bool(facts.backend.gpus)
    require_batch_invariance(config, model, backend, replicas)
    specs = {
        role: resolve_role(config, role, model, length, backend, on_gpu, transport, replicas)
        for role in ROLES
        if layout.slots.parts(role)
    }
    if facts.backend.shares_weights:
        specs = {
            role: replace(spec, weights_key=_weights_key(config, role, checkpoint, backend))
            for role, spec in specs.items()
        }
    parts, longest, gpus = [], {}, tuple(gpu.id for gpu in facts.backend.gpus)
    for name, assignment in layout.assignments.items():
        spec = specs[assignment.ports.role]
        capacity, budget = spec.capacity, None
        if assignment.gpu:
            spec = sized_for(spec, config, assignment.gpu)
            memory = GpuMemory(spec, config.section(spec.role))
            capacity, budget = memory.size_cache(name, assignment.gpu)
            if budget:
                longest[name] = memory.longest_sequence(assignment.gpu)
        parts.append(PartPlan(spec, facts.host, assignment, capacity, budget, gpus))
    require_length(longest, {part.engine_id: part.spec for part in parts})
    ranks = [(part.spec, rank) for part in parts for rank in part.ranks]
    routers = 1 if config.ray.spans_hosts else config.router.replicas
    return parts, host_memory.require_fit(
        ranks, on_gpu, facts.store_bytes, facts.memory_bytes, routers, model
    )


def _weights_key(
    config: ClusterConfig, role: Role, checkpoint: Checkpoint, backend: str
) -> str | None:
    """Workers of two plans share their weights too, if nothing that packs them differs."""
    section = config.section(role)
    if section.divides_experts:  # Each rank has other experts, and the balancer overwrites them.
        return None
    # The environment may choose another instruction set, and that packs weights differently.
    kernels = backend, config.attention_backend, config.batch_invariant, section.env
    decisive = checkpoint.model, section.tensor_parallel_size, kernels
    return hashlib.sha256(msgspec.json.encode(decisive, order="sorted")).hexdigest()[:16]
