"""How a node's ports, cores and GPUs are divided among its replicas. It needs no model."""

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.host.gpu_probe import VISIBLE_VARIABLE
from cluster.planning.node.cpu_affinity import CorePlan, CpuAffinity, plan_cores
from cluster.planning.node.facts import NodeFacts
from cluster.planning.node.gpu_assignment import GpuAssignment, GpuPlan, plan_gpus
from cluster.planning.node.ports import PartPorts, ephemeral_warnings, plan_ports
from cluster.planning.node.slots import ROLES, Slots
from engine.errors import ConfigError
from kvtransfer.transports.registry import transport_info


class Assignment(msgspec.Struct, frozen=True):
    """What one part of a replica has of its node."""

    ranks: tuple[int, ...]
    ports: PartPorts
    cpu: CpuAffinity
    gpu: GpuAssignment | None


class NodeLayout(msgspec.Struct, frozen=True):
    facts: NodeFacts
    slots: Slots
    assignments: dict[str, Assignment]  # The keys are replicas' names, with prefill's first.
    cores: CorePlan
    warnings: list[str]


def lay_out(
    config: ClusterConfig,
    transport: str,
    facts: NodeFacts,
    slots: Slots,
    previous: NodeLayout | None = None,
) -> NodeLayout:
    """A role that has workers in `previous` keeps the size of its shares of ports and of GPUs.

    Those cannot change under a running worker. Its cores can.
    """
    running = {a.ports.role: a for a in previous.assignments.values()} if previous else {}
    gpus = GpuPlan({}, None)
    if facts.backend.gpus:
        gpu_shares = {role: a.gpu.share for role, a in running.items() if a.gpu}
        gpus = plan_gpus(config, slots, facts.backend.gpus, gpu_shares)
    port_counts = {role: len(a.ports.share.ports) for role, a in running.items()}
    ports = plan_ports(config, slots, transport_info(transport), port_counts)
    cores = plan_cores(config, slots, facts.cores)

    warnings = [gpus.warning, *facts.backend.warnings]
    for role in ROLES:
        section, affinities = config.section(role), cores.of(role)
        if not facts.backend.gpus:
            parts = zip(slots.of(role), affinities, strict=True)
            if any(part and len(part.ranks) > cpu.threads for part, cpu in parts):
                warnings.append(
                    f"{role}.tensor_parallel_size: its ranks outnumber a worker's threads, so they"
                    " take turns. On a CPU, one rank with several `threads` is faster"
                )
        elif VISIBLE_VARIABLE in section.env:
            raise ConfigError(
                f"{role}.env: Ray sets each worker's {VISIBLE_VARIABLE}. To choose among the GPUs,"
                " set it for `cluster up`"
            )
    warnings += [*ephemeral_warnings(ports, facts.ephemeral_ports), cores.warning]

    own_ports = {own.engine_id: own for own in ports}
    assignments = {
        part.replica: Assignment(
            part.ranks, own_ports[part.replica], cpu, gpus.assignments.get(part.replica)
        )
        for role in ROLES
        for part, cpu in zip(slots.of(role), cores.of(role), strict=True)
        if part
    }
    return NodeLayout(facts, slots, assignments, cores, list(filter(None, warnings)))
