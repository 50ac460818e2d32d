"""The steps of a rollout: which old workers stop, and which new ones then start, and where.

All steps are planned before the first is taken, so a lack of room is known before anything
changes. Taken backwards, they pass through the same states, so a rollback always has room too.
"""

import bisect
import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from cluster.planning.deployment import DeploymentPlan
from cluster.planning.node.facts import NodeFacts
from cluster.planning.node.slots import ROLES
from cluster.planning.offers import NodeOffer
from cluster.planning.placement import Placement, place
from cluster.planning.replicas import PartPlan, ReplicaPlan
from cluster.planning.rollout.neighbors import Neighbors
from cluster.planning.rollout.step import Step
from engine.errors import ConfigError
from engine.protocol.messages import Role

_NOWHERE = Placement({}, {})
_RESTART = "run `cluster down` and `cluster up`"
_STOPPED_AT_ONCE = Fraction(1, 4)  # Without a surge, a step takes about this much out of service.


@dataclass(frozen=True)
class Schedule:
    steps: tuple[Step, ...]  # The old workers that no step stops go after the last one.
    placement: Placement  # It has all of the new workers.


@dataclass(frozen=True)
class Target:
    """The new workers, and the nodes that they may have. See `place` for the last three."""

    plan: DeploymentPlan
    wanted: Mapping[str, Role]
    offers: Sequence[NodeOffer]
    facts: Mapping[str, NodeFacts | str]
    on_gpu: bool = False


class _NoRoom(ConfigError):
    pass


def plan_steps(
    old: Neighbors,
    target: Target,
    surge: bool = True,
    is_new_model: bool = False,
    unready: Collection[str] = (),
) -> Schedule:
    """Raises ConfigError if there is no room, and FactsNeeded as `place` does.

    With `surge`, no old worker stops before new ones serve. Without it, a role never has more
    workers than it has before or after. Old workers that are `unready` stop before the others.
    """
    planner = _Planner(old, target, surge, unready)
    try:
        return planner.plan()
    except _NoRoom as error:
        lack = str(error)
    if surge:
        try:
            _Planner(old, target, False, unready).plan()
            other_way = "stop some old workers first with --no-surge"
        except _NoRoom:
            pausing = "stop all old workers first with --no-surge, so that requests wait meanwhile"
            other_way = _RESTART if is_new_model else pausing
        raise ConfigError(
            f"there is no room to start new workers beside the running ones. {lack}."
            f" Make room, or {other_way}"
        )
    if is_new_model:
        raise ConfigError(
            "--no-surge: no old worker could go on serving while the first new ones start, and a"
            f" request cannot wait for another model. {lack}. Roll with a surge, or {_RESTART}"
        )
    step = Step(tuple(old.placement.replicas), tuple(target.wanted))
    return Schedule((step,), planner.alone.only(target.wanted))


def _in_proportion(replicas: Mapping[str, Role]) -> tuple[list[str], int]:
    """Orders replicas so that any first few have the roles in about the same ratio as all.

    Also returns the number of roles. So many replicas at the start have one of each.
    """
    counts, seen = Counter(replicas.values()), Counter[Role]()
    ranked = {}
    for name, role in replicas.items():
        ranked[name] = Fraction(seen[role], counts[role])
        seen[role] += 1
    return sorted(replicas, key=ranked.__getitem__), len(counts)


class _Planner:
    """Its state is two numbers: how many of the old workers are kept, and how many new ones run."""

    def __init__(
        self, old: Neighbors, target: Target, surge: bool, unready: Collection[str]
    ) -> None:
        self._neighbors, self._target, self._surge = old, target, surge
        self._config = target.plan.resources.config
        self._replicas = Counter(target.wanted.values())
        roles = old.placement.roles
        ready_first = sorted(roles, key=lambda n: (ROLES.index(roles[n]), n in unready, len(n), n))
        self._old, self._least_old = _in_proportion({name: roles[name] for name in ready_first})
        self._new, self._least_new = _in_proportion(target.wanted)
        self._placed = _NOWHERE

    @functools.cached_property
    def alone(self) -> Placement:
        """It is the new workers' placement with no old worker left."""
        return self._place(_NOWHERE, self._new, kept=0)

    def plan(self) -> Schedule:
        _ = self.alone  # A plan that cannot fit even alone gets the error that `cluster up` gives.
        steps, kept = list[Step](), len(self._old)
        while (started := len(self._placed.replicas)) < len(self._new):
            least = started + 1 if started else self._least_new
            now_kept = self._most_kept(kept, started, least)
            counts = range(least, len(self._new) + 1)
            count = counts[-1]
            if self._refusal(now_kept, count):
                refusal = functools.partial(self._refusal, now_kept)
                count = counts[bisect.bisect(counts, False, key=lambda n: bool(refusal(n))) - 1]
            self._placed = self._with_new(now_kept, count)
            steps.append(Step(tuple(self._old[now_kept:kept]), tuple(self._new[started:count])))
            kept = now_kept
        return Schedule(tuple(steps), self._placed.only(self._target.wanted))

    def _most_kept(self, kept: int, started: int, count: int) -> int:
        """Returns how many old workers go on serving while new ones start, up to `count` of them.

        As many old ones may stop as the new ones have replaced, and more only if those must.
        """
        replaced = Fraction(started, len(self._new)) + (0 if self._surge else _STOPPED_AT_ONCE)
        most = min(kept, max(self._least_old, len(self._old) - int(replaced * len(self._old))))
        # The last old worker of each role stop together, and only after new ones have served.
        choices = [*range(most, self._least_old - 1, -1), *([0] if started else [])]
        if self._surge and not started:
            choices = [kept]
        for choice in choices:
            if not (refusal := self._refusal(choice, count)):
                return choice
        raise _NoRoom(refusal)

    def _refusal(self, kept: int, count: int) -> str:
        if not self._surge and (role := self._role_in_surge(kept, count)):
            return f"{role}.replicas: there is only one"
        try:
            self._with_new(kept, count)
        except ConfigError as error:
            return str(error)
        return ""

    def _role_in_surge(self, kept: int, count: int) -> Role | None:
        roles = self._neighbors.placement.roles
        most = Counter(roles.values()) | self._replicas
        running = Counter(roles[name] for name in self._old[:kept])
        running.update(self._target.wanted[name] for name in self._new[:count])
        return next((role for role in ROLES if running[role] > most[role]), None)

    def _with_new(self, kept: int, count: int) -> Placement:
        """Returns the placement of the first `count` new workers, beside `kept` old ones."""
        if len(self._target.offers) > 1:
            return self._place(self._placed, self._new[:count], kept)
        # On a lone node, even the first workers get the threads and GPU shares of the whole plan.
        [node_id] = self.alone.layouts
        names = self._new[len(self._placed.replicas) : count]
        parts = [*self._placed.parts_on(node_id), *self.alone.only(names).parts_on(node_id)]
        admitted = self._admit(kept, node_id, self.alone.layouts[node_id].facts, parts)
        added = {part.engine_id: ReplicaPlan({node_id: part}) for part in admitted}
        return Placement(self.alone.layouts, {**added, **self._placed.replicas})

    def _place(self, current: Placement, names: Sequence[str], kept: int) -> Placement:
        target, beside = self._target, functools.partial(self._admit, kept)
        wanted = {name: target.wanted[name] for name in names}
        nodes = target.offers, target.facts, target.on_gpu
        return place(target.plan, current, wanted, *nodes, beside, self._replicas)

    def _admit(
        self, kept: int, node_id: str, facts: NodeFacts, parts: list[PartPlan]
    ) -> list[PartPlan]:
        old = self._neighbors
        [offer] = (each for each in self._target.offers if each.node_id == node_id)
        running = replace(old, placement=old.placement.only(self._old[:kept]))
        return running.admit(self._config, offer, facts, parts)
