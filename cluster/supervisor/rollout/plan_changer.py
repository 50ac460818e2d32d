"""Brings a running cluster to a new plan, in place or by a rollout.

Every change has one moment, its commit, at which the new plan comes into force. A failure before
it, or a supervisor's death, undoes the change. After it, the change is finished whatever happens.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol

from msgspec.structs import replace

from cluster.planning.changes import Comparison, Kind, compare
from cluster.planning.deployment import DeploymentPlan
from cluster.planning.placement import Placement
from cluster.planning.rollout.preview import Preview, describe_replicas
from cluster.planning.rollout.step import Step
from cluster.ray_runtime.nodes import Nodes
from cluster.supervisor.hosts import choose_auto_backend
from cluster.supervisor.rollout.driver import RolloutDriver
from cluster.supervisor.rollout.machine import Rollout
from cluster.supervisor.routers.group import RouterGroup
from cluster.supervisor.state import ClusterError, State
from cluster.supervisor.takeover.records import ApplyRecord
from cluster.supervisor.workers.dispatcher_feed import DispatcherFeed
from cluster.supervisor.workers.generation import Generation
from cluster.supervisor.workers.group import Workers
from engine.errors import ConfigError
from engine.protocol.messages import Role
from router.config import Changes

log = logging.getLogger(__name__)

_LOGGED_GENERATIONS = 4  # The logs of so many of the latest generations are kept.

Report = Callable[[str], None]


class Controller(Protocol):
    routers: RouterGroup

    @property
    def planned(self) -> Mapping[Role, int]: ...
    async def require_room(self, replicas: Mapping[Role, int]) -> None: ...
    async def move_to(
        self, replicas: Mapping[Role, int], commit: Callable[[], Awaitable[None]]
    ) -> None: ...
    def take_plan(self, replicas: Mapping[Role, int] | None) -> None: ...
    def changed(self) -> None: ...
    async def pin(self) -> None: ...


class PlanChanger:
    """The controller calls it only while it makes no other change."""

    def __init__(
        self,
        controller: Controller,
        workers: Workers,
        feed: DispatcherFeed,
        nodes: Nodes,
        state: State,
    ) -> None:
        self._controller, self._routers, self._workers = controller, controller.routers, workers
        self._feed, self._nodes, self._state = feed, nodes, state
        self.changes, self._last_generation = Changes(), 0
        self._driver: RolloutDriver | None = None

    @property
    def rollout(self) -> Rollout | None:
        return self._driver.rollout if self._driver else None

    async def preview(self, plan: DeploymentPlan, surge: bool) -> Preview:
        return (await self._prepare(plan, surge))[0]

    async def apply(
        self,
        plan: DeploymentPlan,
        weight_digests: dict[str, dict[str, str]],
        report: Report,
        surge: bool,
    ) -> None:
        preview, generation = await self._prepare(plan, surge)
        if preview.obstacle:
            raise ConfigError(preview.obstacle)
        if not preview.comparison.changes:
            return
        self.changes = replace(self.changes, is_under_way=True)
        if not generation:
            return await self._change_in_place(plan, preview, report)
        workers, generation.weight_digests = self._workers, weight_digests
        workers.other, self._last_generation = generation, generation.number
        versions = workers.current.model_version, generation.model_version
        driver = self._drive(Rollout(preview.steps, tuple(workers.by_name), *versions))
        await self._roll(driver, report)
        if driver.rollout.cause:
            kind = ConfigError if driver.is_config_error else ClusterError
            raise kind(_describe_failure(driver.rollout))

    def record(self) -> ApplyRecord:
        return ApplyRecord(self.changes, self._last_generation, self.rollout)

    def adopt(self, record: ApplyRecord) -> None:
        """Call it once the workers' generations are known, and `resume` later."""
        self.changes, self._last_generation = record.changes, record.last_generation
        current = self._workers.current
        served = current.plan, [current.model]
        if rollout := record.rollout:
            served = self._drive(rollout).served(rollout.servable_models)
            rollout.resume("the supervisor died")
        self._routers.assume(*served)

    def start_again(self, record: ApplyRecord) -> None:
        """On a new Ray there is only the generation whose plan is in force."""
        self.adopt(replace(record, rollout=None))
        if record.changes.is_under_way:
            self._count_end(is_rolled_back=not (record.rollout and record.rollout.is_committed))

    async def resume(self) -> None:
        """Finishes or undoes the change that the last supervisor was making, if there is one."""
        if self._driver:
            await self._roll(self._driver, log.info)
        elif self.changes.is_under_way:
            current = self._workers.current
            try:  # The routers may have the new settings already.
                await self._routers.reconfigure(current.plan, [current.model])
            except (ClusterError, ConfigError) as error:
                log.error("the routers may have the settings of an unfinished change: %s", error)
            self._count_end(is_rolled_back=True)

    async def _prepare(
        self, plan: DeploymentPlan, surge: bool
    ) -> tuple[Preview, Generation | None]:
        """Also returns the new generation, with its workers placed, if the change needs one."""
        comparison = compare(self._workers.current.plan, plan, self._controller.planned)
        comparison.require_possible()
        before, after = self._workers.counts(), comparison.replicas
        generation, steps = None, tuple[Step, ...]()
        try:
            await self._routers.require_room(plan)
            if comparison.needs_new_workers:
                generation = await self._next_generation(plan, comparison)
                steps = await self._schedule(generation, after, surge)
            elif after == self._controller.planned:
                after = before  # Workers that have changed their role keep it.
            else:
                await self._controller.require_room(after)
        except ConfigError as error:
            return Preview(comparison, before, after, obstacle=str(error)), None
        return Preview(comparison, before, after, steps), generation

    async def _next_generation(self, plan: DeploymentPlan, comparison: Comparison) -> Generation:
        current, number = self._workers.current, self._last_generation + 1
        backend = plan.resources.backend or current.backend
        if current.plan.resources.backend and not plan.resources.backend:
            backend = await choose_auto_backend(await self._nodes.refresh())
        version = number if comparison.needs_new_model_version else current.model_version
        return Generation(plan, {}, backend, Placement({}, {}), number, version)

    async def _schedule(
        self, generation: Generation, replicas: Mapping[Role, int], surge: bool
    ) -> tuple[Step, ...]:
        unready = {worker.name for worker in self._workers if worker.status.state != "ready"}
        placer = self._workers.placer(generation)
        schedule = await placer.schedule(generation.named(replicas), surge, unready)
        generation.placement = schedule.placement
        return schedule.steps

    async def _change_in_place(
        self, plan: DeploymentPlan, preview: Preview, report: Report
    ) -> None:
        controller, current = self._controller, self._workers.current
        replicas = preview.comparison.replicas
        is_scale = replicas != controller.planned

        async def commit() -> None:
            model = replace(current, plan=plan).model
            await self._routers.reconfigure(plan, [model])
            current.plan = plan
            self.changes = Changes(False, self.changes.applied + 1, self.changes.rolled_back)
            controller.take_plan(replicas if is_scale else None)
            if preview.comparison.has(Kind.AT_ONCE):
                report("The new settings are in force.")

        controller.changed()
        try:
            if is_scale:
                report(f"Scaling to {describe_replicas(replicas)}.")
                await controller.move_to(replicas, commit)
            else:
                await commit()
        except (ClusterError, ConfigError) as error:
            self._count_end(is_rolled_back=True)
            kind = ConfigError if isinstance(error, ConfigError) else ClusterError
            raise kind(f"{str(error).rstrip('.')}. The change was rolled back") from error

    def _drive(self, rollout: Rollout) -> RolloutDriver:
        changed = self._controller.changed
        self._driver = RolloutDriver(rollout, self._workers, self._routers, self._feed, changed)
        return self._driver

    async def _roll(self, driver: RolloutDriver, report: Report) -> None:
        workers, state, old_warnings = self._workers, self._state, list(self._state.warnings)

        def commit() -> None:
            workers.current, workers.other = driver.new, workers.current
            state.warnings = state.warnings[len(old_warnings) :]
            if not driver.new.plan.resources.layout:  # Otherwise the command has printed them.
                state.warnings += driver.new.placement.warnings()
            self.changes = replace(self.changes, applied=self.changes.applied + 1)
            self._controller.take_plan(driver.new.placement.counts)

        await driver.run(commit, report)
        rollout, self._driver, workers.other = driver.rollout, None, None
        if not rollout.is_committed:
            state.warnings = old_warnings
        self._count_end(is_rolled_back=not rollout.is_committed)
        await workers.restore(workers.reached, rollout.cause)
        latest = range(self._last_generation, self._last_generation - _LOGGED_GENERATIONS, -1)
        await workers.release_unused({workers.current.number, *latest})
        await self._feed.update()
        await self._controller.pin()

    def _count_end(self, is_rolled_back: bool) -> None:
        rolled_back = self.changes.rolled_back + (1 if is_rolled_back else 0)
        self.changes = Changes(False, self.changes.applied, rolled_back)
        self._controller.changed()


def _describe_failure(rollout: Rollout) -> str:
    cause, second = rollout.cause.rstrip("."), rollout.rollback_failure.rstrip(".")
    if rollout.is_committed:
        return (
            f"{cause}. The old workers did not come back either ({second}), so the cluster keeps"
            " the new plan, and goes on restarting the workers that it lacks"
        )
    return f"{cause}. The change was rolled back" + (f", but {second}" if second else "")
