"""Carries out the decisions of machine.py on a cluster's workers and routers."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from cluster.planning.deployment import DeploymentPlan
from cluster.supervisor.rollout.machine import (
    Commit,
    Finish,
    Models,
    Observation,
    Replace,
    Rollout,
    Serve,
)
from cluster.supervisor.routers.group import RouterGroup
from cluster.supervisor.state import ClusterError
from cluster.supervisor.workers.dispatcher_feed import AWAITED_STARTS, QUICK_POLL_S, DispatcherFeed
from cluster.supervisor.workers.group import Workers
from engine.errors import ConfigError
from router.config import ServedModel

log = logging.getLogger(__name__)

_LISTED_NAMES = 6


class RolloutDriver:
    def __init__(
        self,
        rollout: Rollout,
        workers: Workers,
        routers: RouterGroup,
        feed: DispatcherFeed,
        changed: Callable[[], None],
    ) -> None:
        assert workers.other is not None
        self.rollout, self._workers, self._routers = rollout, workers, routers
        self._feed, self._changed = feed, changed
        self._old, self.new = workers.current, workers.other
        if rollout.is_committed:
            self._old, self.new = self.new, self._old
        self.is_config_error = False  # Whether the rollout failed because of what the user wrote.
        self._most_starts: dict[str, int] = {}

    def served(self, models: Models) -> tuple[DeploymentPlan, list[ServedModel]]:
        """Returns what the routers are to have."""
        chosen = {"old": [self._old], "both": [self._old, self.new], "new": [self.new]}[models]
        return self._workers.current.plan, [generation.model for generation in chosen]

    async def run(self, commit: Callable[[], None], report: Callable[[str], None]) -> None:
        """Returns once one generation is left. `commit` puts the new one's plan in force."""
        rollout, clock, shown = self.rollout, asyncio.get_running_loop().time, self._situation
        while True:
            action = rollout.decide(self._observe(), clock())
            if shown != self._situation:
                self._report_situation(shown, report)
                shown = self._situation
                self._changed()
            if isinstance(action, Finish):
                return
            try:
                if action:
                    self._changed()  # The next supervisor must know what may be half done.
                    await self._carry_out(action, commit, report)
                elif not rollout.cause and not rollout.is_committed:
                    self._routers.require_answers()
            except (ClusterError, ConfigError) as error:
                log.error("the rollout cannot go on: %s", error)
                self.is_config_error |= isinstance(error, ConfigError) and not rollout.cause
                rollout.fail(str(error))
            await asyncio.sleep(QUICK_POLL_S)

    @property
    def _situation(self) -> tuple[str, tuple[str, ...]]:
        return self.rollout.cause, self.rollout.closed

    def _report_situation(
        self, before: tuple[str, tuple[str, ...]], report: Callable[[str], None]
    ) -> None:
        rollout = self.rollout
        if rollout.cause != before[0]:
            report("The change has failed, so it is being rolled back.")
        busy = [name for name in rollout.closed if self._feed.is_busy(self._workers.by_name[name])]
        if busy and rollout.closed != before[1]:
            report(f"Waiting for the requests on {_listed(busy)}.")

    def _observe(self) -> Observation:
        workers, feed = list(self._workers), self._feed
        proved = {worker.name for worker in workers if feed.has_proved(worker)}
        failures = {}
        for worker in workers:
            if worker.name in proved or worker.name not in self._most_starts:
                self._most_starts[worker.name] = worker.starts + AWAITED_STARTS
            if worker.status.state == "failed" or worker.starts > self._most_starts[worker.name]:
                failures[worker.name] = worker.status.detail
        return Observation(
            present=self._workers.by_name.keys(),
            proved=proved,
            busy={worker.name for worker in workers if feed.is_busy(worker)},
            model_versions=self._routers.model_versions,
            failures=failures,
            link_failures={worker.name: feed.link_failure(worker) for worker in workers},
        )

    async def _carry_out(
        self,
        action: Replace | Serve | Commit,
        commit: Callable[[], None],
        report: Callable[[str], None],
    ) -> None:
        match action:
            case Replace(stop, start):
                await self._replace(stop, start, report)
            case Serve(models):
                await self._routers.reconfigure(*self.served(models))
                if models != "old":
                    report("The new model takes requests.")
            case Commit():
                await self._routers.reconfigure(self.new.plan, [self.new.model])
                self.rollout.commit()
                commit()
                report("The new workers serve, and the new settings are in force.")

    async def _replace(
        self, stop: Sequence[str], start: Sequence[str], report: Callable[[str], None]
    ) -> None:
        workers, is_rollback = self._workers, self.rollout.is_rolling_back
        # The dispatcher keeps requests waiting only while it knows of workers that will come.
        added = workers.enter(self._old if is_rollback else self.new, start)
        self._changed()
        if leaving := [workers.by_name[name] for name in stop if name in workers.by_name]:
            report(f"Stopping {_listed([worker.name for worker in leaving])}.")
            await workers.end(leaving, {})
        for worker in leaving:
            self._most_starts.pop(worker.name, None)
        if not added:
            return
        report(f"Starting {_listed([worker.name for worker in added])}.")
        if is_rollback:
            workers.revive(added, "a change was rolled back")
            return
        await workers.load(added, log.info)
        for worker in added:
            workers.supervise(worker)


def _listed(names: Sequence[str]) -> str:
    names = sorted(names, key=lambda name: (name.startswith("decode"), len(name), name))
    if len(names) > _LISTED_NAMES:
        return f"{', '.join(names[: _LISTED_NAMES - 1])} and {len(names) - _LISTED_NAMES + 1} more"
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
