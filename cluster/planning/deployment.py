"""From a cluster file to the plan of its deployment, refusing what cannot work.

1. `plan_resources` checks the file and chooses the transport. If the cluster has one node, it also
   takes that node's facts, and divides its ports, cores and GPUs (node/). It needs no model and
   takes milliseconds, so Ray can start during the next step.
2. `plan_deployment` finds the model (model/), works out each role's `auto` keys (roles.py),
   and fits the one node's workers into its memory (replicas.py). No weights load before it is done.
3. The supervisor places any replica that has no node yet (placement.py), with the same functions.
   Those are all the replicas of a cluster on several nodes, and any that are added or moved later.
4. Each process's settings are built whole as it starts (settings.py).
"""

import contextlib
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.host.free_ports import (
    check_dispatcher_free,
    check_ray_free,
    check_router_free,
    check_store_free,
    check_workers_free,
)
from cluster.host.machine import Machine
from cluster.planning import autoscale, kv_store
from cluster.planning.model.batch_invariance import require_batch_invariance
from cluster.planning.model.checkpoint import Checkpoint, find_checkpoint
from cluster.planning.model.vision import asks_for_images, text_only_warning
from cluster.planning.node import host_memory
from cluster.planning.node.backend import takes_gpus
from cluster.planning.node.facts import find_facts
from cluster.planning.node.layout import Assignment, NodeLayout, lay_out
from cluster.planning.node.ports import (
    StorePorts,
    dispatcher_host,
    plan_ports,
    plan_store_ports,
    worker_host,
)
from cluster.planning.node.slots import ROLES, Slots
from cluster.planning.replicas import PartPlan, plan_parts
from cluster.planning.routers import routers_on_head
from cluster.planning.tls import certificate_warnings, require_usable_certificate, router_url
from cluster.planning.transport import choose_transport
from cluster.planning.validation import drafting_warnings, exposure_warnings, require_consistent
from engine.backends.registry import backend_info
from engine.errors import ConfigError, ConfigErrors
from engine.protocol.address import Address
from engine.protocol.messages import Role
from kvtransfer.transports.registry import DEFAULT_TRANSPORT


class ResourcePlan(msgspec.Struct, frozen=True):
    """The part of the plan that needs no model."""

    config: ClusterConfig
    transport: str
    transport_note: str
    store_ports: StorePorts | None
    layout: NodeLayout | None  # A cluster on several nodes has none until Ray lists them.
    memory_bytes: int  # This much is available on the node of `cluster up`.
    warnings: list[str]

    @property
    def backend(self) -> str | None:
        """It is None while `backend: auto` still depends on which nodes there are."""
        return self.layout.facts.backend.name if self.layout else self.config.backend

    @property
    def on_gpu(self) -> bool:
        """Whether the workers are already known to get GPUs."""
        if self.layout:
            return bool(self.layout.facts.backend.gpus)
        return self.backend is not None and takes_gpus(self.backend)

    @property
    def assignments(self) -> list[Assignment]:
        return list(self.layout.assignments.values()) if self.layout else []

    @property
    def replicas(self) -> dict[Role, int]:
        return {role: self.config.section(role).replicas for role in ROLES}

    @property
    def url(self) -> str:
        return router_url(self.config.router)

    def check_ports_free(self) -> None:
        config = self.config
        check_router_free(Address(config.router.host, config.router.port))
        if port := config.router.dispatcher_port:
            check_dispatcher_free(Address(dispatcher_host(config, config.ray.host), port))
        ports = [assignment.ports for assignment in self.assignments]
        check_workers_free(worker_host(config), self.transport, ports)
        if config.ray.host:
            check_ray_free(Address(config.ray.host, config.ray.port))
        if self.store_ports:
            check_store_free(config.ray.host or "127.0.0.1", self.store_ports)


class DeploymentPlan(msgspec.Struct, frozen=True):
    resources: ResourcePlan
    checkpoint: Checkpoint
    workers: list[PartPlan]  # Each is a whole replica of `resources.layout`, with prefill's first.
    memory_bytes: int  # The node of `cluster up` needs this much.
    warnings: list[str]


_Planner = Callable[[ResourcePlan, Checkpoint], DeploymentPlan]


def plan_resources(
    config: ClusterConfig, machine: Machine, for_other_hosts: bool = False
) -> ResourcePlan:
    """With `for_other_hosts`, nothing is laid out on this machine, even if the file says so."""
    errors, transport = ConfigErrors(), DEFAULT_TRANSPORT
    is_local = not (for_other_hosts or config.ray.spans_hosts)
    slots = Slots.whole(config) if is_local else Slots.one_of_each(config)
    with errors.catching():
        kv_store.require_usable(config, machine.memory_bytes)
    with errors.catching():
        require_consistent(config)
    with errors.catching():
        autoscale.require_valid_limits(config)
    with errors.catching():
        warnings = exposure_warnings(config) + drafting_warnings(config)
        store_ports = plan_store_ports(config)
    with errors.catching():
        require_usable_certificate(config.router)
    with errors.catching():
        transport, note = choose_transport(config)
    # Whatever the nodes turn out to be, they cannot mend a bad range or an unknown backend.
    with errors.catching():
        plan_ports(config, slots, transport)
    with errors.catching():
        if config.backend:
            backend_info(config.backend)
    errors.raise_any()
    warnings += certificate_warnings(config.router)
    layout = None
    if is_local:
        host, store_bytes = worker_host(config), kv_store.memory_bytes(config)
        facts = find_facts(config, config.backend, transport.name, machine, host, store_bytes)
        layout = lay_out(config, transport.name, facts, slots)
        autoscale.require_room_for_most(config, transport.name, layout)
        warnings += layout.warnings
    elif not (config.backend and takes_gpus(config.backend)):
        warnings += autoscale.spreading_warnings(config)
    return ResourcePlan(
        config, transport.name, note, store_ports, layout, machine.memory_bytes, warnings
    )


def plan_deployment(resources: ResourcePlan, needs_tokenizer: bool = True) -> DeploymentPlan:
    return plan_for_checkpoint(resources, find_checkpoint(resources.config, needs_tokenizer))


def plan_for_checkpoint(resources: ResourcePlan, checkpoint: Checkpoint) -> DeploymentPlan:
    """What the file does not ask for is left out if it does not fit: images, or saved states."""
    try:
        return _plan(resources, checkpoint)
    except ConfigError as error:
        simpler: list[tuple[_Planner, Checkpoint]] = []
        if checkpoint.model.state_bytes:
            simpler.append((_plan_without_saved_states, checkpoint))
        if checkpoint.model.vision and not asks_for_images(resources.config):
            as_text = _without_images(checkpoint, error)
            simpler = [(_plan, as_text), *simpler, *((plan, as_text) for plan, _ in simpler)]
        for plan, each in simpler:
            with contextlib.suppress(ConfigError):
                return plan(resources, each)
        raise


def _without_images(checkpoint: Checkpoint, error: ConfigError) -> Checkpoint:
    reason = "the cluster has no room for its vision tower"
    return replace(
        checkpoint,
        model=replace(checkpoint.model, vision=None),
        warnings=[*checkpoint.warnings, f"{text_only_warning(reason)}. With it, {error}"],
        text_only_reason=reason,
    )


def _plan_without_saved_states(resources: ResourcePlan, checkpoint: Checkpoint) -> DeploymentPlan:
    config = resources.config
    sections = {
        str(role): replace(section, max_state_checkpoints=section.max_state_checkpoints or 0)
        for role, section in zip(ROLES, map(config.section, ROLES), strict=True)
    }
    plan = _plan(replace(resources, config=replace(config, **sections)), checkpoint)
    warning = (
        "max_state_checkpoints: there is no memory for the default number of saved states, so"
        " there is no prefix caching. Give each role a smaller number"
    )
    return replace(plan, warnings=[*plan.warnings, warning])


def _plan(resources: ResourcePlan, checkpoint: Checkpoint) -> DeploymentPlan:
    config = resources.config
    warnings = list(checkpoint.warnings)
    warnings += kv_store.check_model(config, checkpoint.model, checkpoint.max_model_len)
    if resources.layout:
        workers, needed_bytes = plan_parts(
            config, resources.transport, checkpoint, resources.layout, resources.replicas
        )
        warnings += autoscale.host_warnings(
            config, resources.transport, checkpoint, resources.layout
        )
    else:
        require_batch_invariance(config, checkpoint.model, resources.backend, resources.replicas)
        workers, store_bytes = [], kv_store.memory_bytes(config)
        needed_bytes = host_memory.require_fit(
            [],
            False,
            store_bytes,
            resources.memory_bytes,
            routers_on_head(config.router),
            checkpoint.model,
        )
    warnings += [
        f"{role}.kv_cache_memory_bytes: the block pool holds {tokens} tokens, fewer than"
        f" max_model_len ({checkpoint.max_model_len}). Longer requests are refused"
        for role, tokens in {worker.role: worker.capacity.tokens for worker in workers}.items()
        if tokens < checkpoint.max_model_len
    ]
    return DeploymentPlan(resources, checkpoint, workers, needed_bytes, warnings)
