"""What a supervisor writes down for the next one, in the cluster's private folder.

A record may be older than the truth, as on a full disk. So the next supervisor adopts only the
actors that Ray still has, and removes those that no record names.
"""

from typing import Any

import msgspec

from cluster.host.machine import Core
from cluster.planning.deployment import DeploymentPlan
from cluster.ray_runtime.bootstrap import PrivateRay
from cluster.ray_runtime.nodes import NodeRecord
from cluster.supervisor.rollout.machine import Rollout
from cluster.supervisor.workers.generation import Generation
from engine.protocol.messages import Role
from router.config import Changes


class ProcessRecord(msgspec.Struct, frozen=True):
    """Each kind of ProcessSupervisor has its own type of `status`, and its own `details`."""

    status: dict[str, Any]
    starts: int
    actors: dict[str, str]  # The keys are process names, and the values are Ray's names.
    details: dict[str, Any] = {}


class RoutersRecord(msgspec.Struct, frozen=True):
    processes: dict[str, ProcessRecord]  # These are the dispatcher and the routers.


class ApplyRecord(msgspec.Struct, frozen=True):
    changes: Changes
    last_generation: int  # A generation that was rolled back has used up its number too.
    rollout: Rollout | None


class ControllerRecord(msgspec.Struct, frozen=True):
    """It holds the plans too, so that a supervisor's death cannot set them apart from the rest."""

    secret: str
    current: Generation
    other: Generation | None  # A rollout is starting or removing this one.
    replicas: dict[Role, int]  # The last change that was completed has left these.
    planned: dict[Role, int]  # These were asked for, before any worker changed its role.
    role_switches: int
    processes: dict[str, ProcessRecord]
    routers: RoutersRecord
    apply: ApplyRecord

    @property
    def plan(self) -> DeploymentPlan:
        return self.current.plan


class ClusterRecord(msgspec.Struct, frozen=True):
    """A cluster has one from the moment at which it is first ready."""

    # A later supervisor starts pinned, and beside the workers, so it cannot measure these two.
    cores: tuple[Core, ...]
    memory_bytes: int
    private_ray: PrivateRay | None
    token: str | None  # It is the private Ray's.
    nodes: list[NodeRecord]
    hosts: int  # So many of the nodes have ranks or routers.
    controller: ControllerRecord
    failed_starts: int = 0  # It counts the attempts in a row to start again on a new Ray.
