"""The supervisor's side of `cluster apply`: one change at a time, with its progress and outcome.

A change runs apart from the command that asked for it, which only follows `State.change`. So it
outlives that command, and the command can follow it from one supervisor to the next.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

import msgspec

from cluster.planning.changes import Comparison, compare
from cluster.planning.deployment import DeploymentPlan
from cluster.supervisor import control
from cluster.supervisor.controller import ReplicaController
from cluster.supervisor.rollout.proposal import Proposal
from cluster.supervisor.state import ChangeStatus, ClusterError, State
from engine.errors import ConfigError

log = logging.getLogger("cluster.supervisor")

ApplyCommand = control.DescribeHost | control.PreviewChange | control.Apply
WeightDigests = dict[str, dict[str, str]]


class Applier:
    def __init__(
        self,
        controller: ReplicaController,
        state: State,
        host: control.Host,
        publish: Callable[[str | None], None],
        hash_weights: Callable[[DeploymentPlan], Awaitable[WeightDigests]],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._controller, self._state, self._publish = controller, state, publish
        self._host, self._hash_weights, self._tasks = host, hash_weights, tasks
        self._task: asyncio.Task[None] | None = None
        self._incoming: DeploymentPlan | None = None

    @property
    def plans(self) -> list[DeploymentPlan]:
        """Returns the plan that is in force, and the one that is being applied."""
        return [plan for plan in (self._controller.plan, self._incoming) if plan]

    def require_idle(self) -> None:
        if (change := self._state.change) and change.state == "under_way":
            raise ClusterError(
                f"`cluster apply` is still changing {self._state.name} ({change.summary})."
                f" Follow it with `cluster status {self._state.name}`, and try again afterwards"
            )

    async def carry_out(self, command: ApplyCommand) -> control.Reply:
        self.require_idle()
        match command:
            case control.DescribeHost():
                return control.Reply(host=self._host)
            case control.PreviewChange():
                proposal = await self._preview(command)
                return control.Reply(proposal=msgspec.Raw(msgspec.json.encode(proposal)))
            case control.Apply():
                self._start(command)
                return control.Reply()

    def abandon(self) -> None:
        """A cluster that is stopping must start no more workers."""
        if self._task:
            self._task.cancel()

    def resume(self) -> None:
        """Undoes or finishes whatever the last supervisor was changing."""

        async def complete() -> None:
            await self._controller.undo_unfinished_change()
            self.settle()

        self._task = self._tasks.create_task(complete())

    def settle(self) -> None:
        """Gives its outcome to a change that an earlier supervisor had under way."""
        if (change := self._state.change) and change.state == "under_way":
            cause = f"{self._state.supervision.detail}. The change was rolled back"
            self._end(change, "" if self._is_in_force(change) else cause)

    async def _preview(self, command: control.PreviewChange) -> Proposal:
        plan, comparison = self._compare(command.plan)
        if comparison.refusals or not comparison.changes:
            return Proposal(self._next_number, comparison)
        rollout = await self._controller.preview(plan, command.surge)
        if rollout.obstacle:
            return Proposal(self._next_number, comparison, obstacle=rollout.obstacle)
        return Proposal(self._next_number, comparison, tuple(rollout.lines()))

    def _start(self, command: control.Apply) -> None:
        if command.number != self._next_number:
            raise ClusterError(
                f"another `cluster apply` has reached {self._state.name} first, so this one has"
                " changed nothing. Run it again to see what is left to change"
            )
        plan, comparison = self._compare(command.plan)
        comparison.require_possible()
        for each in comparison.changes:
            log.info("change %d: %s: %s", command.number, each.key, each.description)
        keys = list(dict.fromkeys(each.key for each in comparison.changes))
        change = ChangeStatus(command.number, keys, self._controller.changes.applied)
        self._state.change, self._incoming = change, plan
        self._publish(None)
        self._task = self._tasks.create_task(self._run(plan, comparison, command.surge, change))

    def _compare(self, encoded: msgspec.Raw) -> tuple[DeploymentPlan, Comparison]:
        plan, running = msgspec.json.decode(encoded, type=DeploymentPlan), self._controller
        return plan, compare(running.plan, plan, running.planned)

    @property
    def _next_number(self) -> int:
        return self._state.change.number + 1 if self._state.change else 1

    async def _run(
        self, plan: DeploymentPlan, comparison: Comparison, surge: bool, change: ChangeStatus
    ) -> None:
        try:
            digests = self._controller.record().current.weight_digests
            if comparison.needs_new_workers:
                if any(not source.commit for source in plan.checkpoint.sources):
                    self._report("Reading the weights.")
                digests = await self._hash_weights(plan)
            await self._controller.apply(plan, digests, self._report, surge)
        except (ClusterError, ConfigError) as error:
            self._end(change, ". ".join(map(str, error.args)))
        else:
            for warning in self._state.warnings if comparison.needs_new_workers else ():
                self._report(f"warning: {warning}")
            self._end(change, "")
        finally:
            self._incoming = None

    def _report(self, line: str) -> None:
        log.info("%s", line)
        if (change := self._state.change) and change.state == "under_way":
            change.progress.append(line)
        self._publish(None)

    def _end(self, change: ChangeStatus, error: str) -> None:
        if error:
            change.state = "failed" if self._is_in_force(change) else "rolled_back"
            log.error("change %d has failed: %s", change.number, error)
        else:
            change.state = "applied"
            log.info("change %d is applied", change.number)
        change.error = error
        self._publish(None)

    def _is_in_force(self, change: ChangeStatus) -> bool:
        return self._controller.changes.applied > change.applied_before
