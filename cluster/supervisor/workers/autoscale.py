"""The supervisor's part in autoscaling: it carries out what fits, and asks Ray for the rest.

The router decides what is wanted: see router/routing/autoscaler.py.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from typing import Protocol

from cluster.planning.autoscale import replica_bundles, scaling_limits
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.node.backend import needs_real_gpus
from cluster.planning.node.slots import ROLES
from cluster.planning.placement import Placement
from cluster.ray_runtime.demand import HostDemand
from cluster.ray_runtime.nodes import Nodes
from cluster.supervisor.routers.group import RouterGroup
from cluster.supervisor.state import AutoscaleStatus, ClusterError, State
from engine.errors import ConfigError
from engine.protocol.messages import Role
from router.config import Changes, ScalingDecision, ScalingHold, ScalingLimits, ScalingProgress

log = logging.getLogger(__name__)

_TICK_S = 1.0
_ROOM_RETRY_S = 3.0
# An obstacle, and so a request to Ray, outlasts the need by this long. Otherwise a load that hovers
# at a limit would have hosts requested and cancelled in turns.
_LINGER_S = 30.0
_FIRST_RETRY_S, _LAST_RETRY_S = 60.0, 600.0  # The wait doubles with each start that fails.
_UNUSED_HOST_S = 5.0  # The last lines of a host's logs are fetched within this time.


class Controller(Protocol):
    routers: RouterGroup

    @property
    def placement(self) -> Placement: ...
    @property
    def changes(self) -> Changes: ...
    @property
    def is_changing(self) -> bool: ...
    def replicas(self) -> dict[Role, int]: ...
    async def reconcile(self, replicas: Mapping[Role, int]) -> None: ...
    async def require_room(self, replicas: Mapping[Role, int]) -> None: ...


class Scaler:
    def __init__(
        self, plan: DeploymentPlan, nodes: Nodes, state: State, publish: Callable[[None], None]
    ) -> None:
        self._config, self._layout = plan.resources.config, plan.resources.layout
        self._nodes, self._state, self._publish = nodes, state, publish
        self._clock = asyncio.get_running_loop().time
        self._start_s = state.autoscale.start_s if state.autoscale else 0  # An earlier one's.
        self.limits: ScalingLimits | None = scaling_limits(
            self._config, self._layout, self._start_s
        )
        self.decision: ScalingDecision | None = None  # The router's latest goes here.
        self._demand = HostDemand()
        self._ups = self._downs = 0
        self._obstacle: ScalingHold | None = None
        self._detail = ""
        self._busy_at = self._retry_at = -math.inf  # It last had something to do at `_busy_at`.
        self._retry_s = _FIRST_RETRY_S
        self._show()

    def take_plan(self, plan: DeploymentPlan) -> None:
        """What stood in the way of the old plan's workers may not hold for the new one's."""
        self._config, self._layout = plan.resources.config, plan.resources.layout
        self.limits = scaling_limits(self._config, self._layout, self._start_s)
        self.decision, self._retry_at, self._retry_s = None, -math.inf, _FIRST_RETRY_S
        self._show()

    @property
    def progress(self) -> ScalingProgress:
        return ScalingProgress(self._ups, self._downs, self._obstacle)

    def require_within_limits(self, replicas: Mapping[Role, int]) -> None:
        limits, total = self.limits, sum(replicas.values())
        if limits and not limits.min_workers <= total <= limits.max_workers:
            raise ConfigError(
                f"autoscale: that would be {total} workers, and {self._state.name} must have"
                f" {limits.min_workers} to {limits.max_workers}. Ask for a number in that range,"
                " or change the limits in the cluster file"
            )

    async def run(self, controller: Controller) -> None:
        """Call it as the cluster starts, since the first workers show how long a start takes."""
        began = self._clock()
        while self._state.phase == "starting":
            await asyncio.sleep(_TICK_S)
            self._note_start(began)
        while self._state.phase == "ready":
            if controller.changes.is_under_way:
                await self._demand.withdraw()  # It could hold what the new workers were planned on.
            elif (self.limits or self._obstacle) and not controller.is_changing:
                await self._act(controller)
            self._show()
            await asyncio.sleep(_TICK_S)
        await self._demand.withdraw()

    async def _act(self, controller: Controller) -> None:
        decision, current, now = self.decision, controller.replicas(), self._clock()
        if self.limits and decision and decision.current == current != decision.target:
            self._busy_at = now
            if sum(decision.target.values()) < sum(current.values()):
                await self._shrink(controller, decision.target)
            elif now >= self._retry_at:
                await self._grow(controller, current, decision.target)
        elif self._obstacle:
            if now - self._busy_at > _LINGER_S:
                self._obstacle, self._detail = None, ""
                await self._demand.withdraw()
        elif now - self._busy_at > _UNUSED_HOST_S:
            in_use = {*controller.placement.layouts, *controller.routers.node_ids}
            await self._nodes.release_all_but(in_use)

    async def _shrink(self, controller: Controller, target: dict[Role, int]) -> None:
        log.info("autoscale shrinks the cluster to %s", _described(target))
        try:
            await controller.reconcile(target)
        except (ClusterError, ConfigError) as error:
            log.warning("autoscale could not shrink the cluster: %s", error)
        else:
            self._downs += 1

    async def _grow(
        self, controller: Controller, current: dict[Role, int], target: dict[Role, int]
    ) -> None:
        # This comes first, or a host that joins meanwhile would be taken for a full one.
        tried = [node.ray_id for node in await self._nodes.refresh()]
        fitting, lack = await _most_that_fit(controller, current, target)
        if lack and lack != self._detail:
            log.warning("autoscale has no room for %s: %s", _described(target), lack)
        self._obstacle, self._detail = "no_room" if lack else None, lack
        await self._ask_ray({role: target[role] - fitting[role] for role in ROLES}, tried)
        self._retry_at = self._clock() + _ROOM_RETRY_S
        if fitting == current or controller.is_changing or controller.replicas() != current:
            return  # Nothing fits, or a command or a change of role has come first.
        log.info("autoscale grows the cluster to %s", _described(fitting))
        self._show()
        began = self._clock()
        try:
            await controller.reconcile(fitting)
        except (ClusterError, ConfigError) as error:
            log.error(
                "autoscale tries again in %g s, since a start failed: %s", self._retry_s, error
            )
            self._obstacle, self._detail = "failed_start", str(error)
            self._retry_at = self._clock() + self._retry_s
            self._retry_s = min(2 * self._retry_s, _LAST_RETRY_S)
        else:
            self._ups, self._retry_s = self._ups + 1, _FIRST_RETRY_S
            self._note_start(began)
        self._busy_at = self._clock()

    async def _ask_ray(self, missing: Mapping[Role, int], full_nodes: list[str]) -> None:
        if not self._config.ray.spans_hosts:
            return
        on_gpu = needs_real_gpus(self._state.backend)
        roles = [role for role in ROLES for _ in range(missing[role])]
        replicas = [replica_bundles(self._config, role, on_gpu) for role in roles]
        await self._demand.ask(replicas, full_nodes)

    def _note_start(self, began: float) -> None:
        self._start_s = self._clock() - began
        self.limits = scaling_limits(self._config, self._layout, self._start_s)

    def _show(self) -> None:
        if not (limits := self.limits):
            self._state.autoscale = None
            return
        wanted, hold = (self.decision.wanted, self.decision.hold) if self.decision else ({}, None)
        status = AutoscaleStatus(
            limits.min_workers,
            limits.max_workers,
            wanted,
            self._obstacle or hold,
            self._detail,
            limits.start_s,
        )
        if status != self._state.autoscale:
            self._state.autoscale = status
            self._publish(None)


async def _most_that_fit(
    controller: Controller, current: dict[Role, int], target: dict[Role, int]
) -> tuple[dict[Role, int], str]:
    """Returns the replicas that the hosts have room for, and why the next one has none."""
    counts, lack, roles = dict(current), "", list(ROLES)
    while roles := [role for role in roles if counts[role] < target[role]]:
        role = min(roles, key=lambda role: counts[role] / target[role])
        try:
            await controller.require_room(counts | {role: counts[role] + 1})
        except ConfigError as error:
            lack = lack or str(error)
            roles.remove(role)
        else:
            counts[role] += 1
    return counts, lack


def _described(replicas: Mapping[Role, int]) -> str:
    return f"{replicas['prefill']} prefill and {replicas['decode']} decode workers"
