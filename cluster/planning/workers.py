"""The plans of one node's workers: its layout and the role specs, fitted to its memory."""

import hashlib
from collections.abc import Mapping

import msgspec

from cluster.config.schema import ClusterConfig, RoleConfig
from cluster.planning import host_memory
from cluster.planning.checkpoint import Checkpoint
from cluster.planning.gpu_memory import GpuMemory, require_length
from cluster.planning.layout import Assignment, NodeLayout
from cluster.planning.roles import RoleSpec, resolve_role
from cluster.planning.slots import ROLES
from engine.config import EngineSettings, KVCacheBudget
from engine.protocol.address import Address
from engine.protocol.messages import Capacity, Role


class WorkerPlan(msgspec.Struct, frozen=True):
    """Every decision about one worker. It stays as it is while the worker is on its node."""

    spec: RoleSpec
    host: str
    assignment: Assignment
    capacity: Capacity
    kv_budget: KVCacheBudget | None  # With a budget, `capacity.blocks` is only an estimate.

    @property
    def engine_id(self) -> str:
        return self.assignment.ports.engine_id

    @property
    def role(self) -> Role:
        return self.spec.role

    @property
    def address(self) -> Address:
        return Address(self.host, self.assignment.ports.ranks[0])

    @property
    def gpu_share(self) -> float:
        return self.assignment.gpu.share if self.assignment.gpu else 0.0

    def engine_settings(
        self, rank: int = 0, rendezvous_file: str = "", weights_file: str | None = None
    ) -> EngineSettings:
        threads = self.assignment.cpu.threads
        return self.spec.engine_settings(
            rank, rendezvous_file, threads, self.capacity, self.kv_budget, weights_file
        )


def plan_workers(
    config: ClusterConfig,
    transport: str,
    checkpoint: Checkpoint,
    layout: NodeLayout,
    replicas: Mapping[Role, int],
) -> tuple[list[WorkerPlan], int]:
    """Returns the workers, and the bytes of main memory that the node needs with them."""
    facts, model, length = layout.facts, checkpoint.model, checkpoint.max_model_len
    if facts.model_folder:
        model = msgspec.structs.replace(model, folder=facts.model_folder)
    backend, on_gpu = facts.backend.name, bool(facts.backend.gpus)
    specs = {
        role: resolve_role(config, role, model, length, backend, on_gpu, transport, replicas)
        for role in ROLES
        if layout.slots.count(role)
    }
    if facts.backend.shares_weights:
        specs = {
            role: msgspec.structs.replace(spec, weights_key=_weights_key(config.section(role)))
            for role, spec in specs.items()
        }
    workers, longest = [], {}
    for name, assignment in layout.assignments.items():
        spec = specs[assignment.ports.role]
        capacity, budget = spec.capacity, None
        if assignment.gpu:
            memory = GpuMemory(spec, config.section(spec.role))
            capacity, budget = memory.size_cache(name, assignment.gpu)
            if budget:
                longest[name] = memory.longest_sequence(assignment.gpu)
        workers.append(WorkerPlan(spec, facts.host, assignment, capacity, budget))
    by_name = {worker.engine_id: worker.spec for worker in workers}
    require_length(longest, by_name)
    needed_bytes = host_memory.require_fit(
        list(by_name.values()), on_gpu, facts.store_bytes, facts.memory_bytes
    )
    return workers, needed_bytes


def _weights_key(section: RoleConfig) -> str:
    """The environment may choose another instruction set, and that packs weights differently."""
    decisive = msgspec.json.encode([section.tensor_parallel_size, section.env], order="sorted")
    return hashlib.sha256(decisive).hexdigest()[:16]
