"""Decides how many replicas each role has, as a state machine.

1. It works out what the forecast demand needs: see capacity.py.
2. A role that has lacked replicas for a few seconds gets all that it lacks, within the limits.
3. Replicas that have not been needed for a long while get no more requests. They are the last of
   their role, so that the others keep their numbers. They open again as soon as they are needed.
4. Once those are empty, or after a minute, it has the supervisor remove them.
5. It decides nothing while a worker starts, restarts, drains or changes its role. A worker that
   stays away for long no longer holds it up, and is made up for.
"""

import math
from collections.abc import Mapping, Set

from engine.protocol.messages import Role
from router.config import ScalingDecision, ScalingHold, ScalingLimits, ScalingProgress
from router.routing.capacity import CapacityModel
from router.routing.registry import WorkerRegistry
from router.routing.role_balancer import RoleBalancer

_ROLES: tuple[Role, ...] = ("prefill", "decode")
_KEEPING_MARGIN = 1.05  # A replica stays if this many times the demand would need it.
_WAIT_STARTS = 2  # A long wait lasts this many starts of a worker.
_MOST_BACKOFF = 8
# These times are in units of `ScalingLimits.patience_s`.
_SMOOTHING = 2
_GROWTH = 0.5  # A role grows once it has lacked replicas for this long.
_SWITCH = 2  # The role balancer has this long to mend a lack, since a switch is quicker.
_LEAST_WAIT, _MOST_WAIT = 6, 90
_DRAIN = 6  # A replica's requests have this long to end before they are moved.

# Each replica is the engine ids of its attention groups.
_Replicas = Mapping[Role, list[tuple[str, ...]]]


class _RoleHistory:
    """When a role last needed each number of replicas."""

    def __init__(self) -> None:
        self.lacking_since = math.inf
        self._count, self._backoff = 0, 1
        self._needed_at: dict[int, float] = {}
        self._shrunk_at = -math.inf

    def note_count(self, count: int, now: float, delay_s: float, was_closing: bool) -> None:
        if count > self._count:
            self._needed_at[count] = now  # Whoever added a replica, it stays for the delay.
            is_reversal = now - self._shrunk_at < self._backoff * delay_s
            if self._shrunk_at > -math.inf:
                self._backoff = min(2 * self._backoff, _MOST_BACKOFF) if is_reversal else 1
            self._shrunk_at = -math.inf
        elif count < self._count and was_closing:
            if self._shrunk_at > -math.inf:  # The last shrink has not been taken back.
                self._backoff = 1
            self._shrunk_at = now
        self._count = count

    def kept(self, needed: int, now: float, delay_s: float) -> int:
        """Returns the most replicas that were needed within the delay."""
        since = now - self._backoff * delay_s
        self._needed_at = {n: at for n, at in self._needed_at.items() if at > since}
        self._needed_at[needed] = now
        return max(self._needed_at)


class Autoscaler:
    def __init__(self, registry: WorkerRegistry, roles: RoleBalancer, ttft_s: float | None) -> None:
        self.limits: ScalingLimits | None = None  # Without limits, it decides nothing.
        self.progress = ScalingProgress()
        self.decision: ScalingDecision | None = None
        self.leaving: tuple[str, ...] = ()  # These workers get no new requests.
        self._registry, self._roles = registry, roles
        self.model = CapacityModel(registry, roles.demand, ttft_s)
        self._histories = {role: _RoleHistory() for role in _ROLES}
        self._absent_since: dict[tuple[str, ...], float] = {}
        self._lost: set[tuple[str, ...]] = set()  # These replicas have been absent for too long.
        self._closed_at: dict[tuple[str, ...], float] = {}
        self._reviewed_at: float | None = None

    def review(self, now: float, unchecked: Set[str]) -> None:
        """The role balancer must have had its review, in which it measures the demand.

        The `unchecked` workers answer, but take no requests yet.
        """
        # A batch that arrives at once needs its workers for as long as its prompts wait.
        self._roles.demand.counts_backlog = bool(self.limits)
        if not ((limits := self.limits) and self._registry.replicas(self._registry.final_role)):
            self.decision, self.leaving, self._closed_at = None, (), {}
            return
        replicas = {role: self._registry.replicas(role) for role in _ROLES}
        elapsed_s = 0.0 if self._reviewed_at is None else now - self._reviewed_at
        self._reviewed_at = now
        self.model.follow(elapsed_s, _SMOOTHING * limits.patience_s, limits.start_s)
        serving = self._registry.workers.keys() - unchecked
        is_settled = self._follow_absences(limits, replicas, serving, now)
        is_steady = is_settled and not self._roles.leaving
        current = {role: len(replicas[role]) for role in _ROLES}
        wanted = self._needed(replicas, 1.0)
        kept = self._follow_needs(limits, replicas, now)
        for role, history in self._histories.items():
            is_lacking = is_steady and wanted[role] > current[role]
            history.lacking_since = min(history.lacking_since, now) if is_lacking else math.inf
        if not is_steady or self._awaits_switch(limits, current, wanted, now):
            self._close(replicas, current, now)
            self.decision = ScalingDecision(current, current, wanted)
            return
        self._close(replicas, _shrunk(current, kept, limits.min_workers), now)
        target, hold = self._without_drained(limits, replicas, now), None
        if target == current:
            target, hold = self._grown(limits, replicas, wanted, now)
        self.decision = ScalingDecision(current, target, wanted, hold)

    def _follow_absences(
        self, limits: ScalingLimits, replicas: _Replicas, serving: Set[str], now: float
    ) -> bool:
        """Returns False while a replica that does not serve may soon do so."""
        self._absent_since = {
            replica: self._absent_since.get(replica, now)
            for role in _ROLES
            for replica in replicas[role]
            if not all(name in serving for name in replica)
        }
        longest_s = _long_wait_s(limits)
        self._lost = {each for each, at in self._absent_since.items() if now - at > longest_s}
        return len(self._lost) == len(self._absent_since)

    def _needed(self, replicas: _Replicas, margin: float) -> dict[Role, int]:
        workers = self.model.workers(not replicas["prefill"], margin)
        return {role: self._replicas_for(workers[role], replicas[role]) for role in _ROLES}

    def _replicas_for(self, workers: int, replicas: list[tuple[str, ...]]) -> int:
        """Returns how many replicas it takes, from the first on, for so many to answer."""
        count = math.ceil(workers / len(replicas[0])) if replicas else 0
        for index, replica in enumerate(replicas):
            if index < count and replica in self._lost:
                count += 1
        return count

    def _follow_needs(
        self, limits: ScalingLimits, replicas: _Replicas, now: float
    ) -> dict[Role, int]:
        """Returns how many replicas each role must keep."""
        delay_s = limits.scale_down_delay_s or _long_wait_s(limits)
        needed, kept = self._needed(replicas, _KEEPING_MARGIN), {}
        for role, history in self._histories.items():
            history.note_count(len(replicas[role]), now, delay_s, bool(self._closed_at))
            kept[role] = history.kept(needed[role], now, delay_s)
        return kept

    def _awaits_switch(
        self,
        limits: ScalingLimits,
        current: Mapping[Role, int],
        wanted: Mapping[Role, int],
        now: float,
    ) -> bool:
        """Returns whether one role has just begun to lack what the other one can spare."""
        since = min(history.lacking_since for history in self._histories.values())
        is_enough = sum(wanted.values()) <= sum(current.values())
        is_new = since <= now < since + _SWITCH * limits.patience_s
        return bool(self._roles.limits) and is_enough and is_new

    def _close(self, replicas: _Replicas, staying: Mapping[Role, int], now: float) -> None:
        closed = (replica for role in _ROLES for replica in replicas[role][staying[role] :])
        self._closed_at = {replica: self._closed_at.get(replica, now) for replica in closed}
        self.leaving = tuple(name for replica in self._closed_at for name in replica)

    def _without_drained(
        self, limits: ScalingLimits, replicas: _Replicas, now: float
    ) -> dict[Role, int]:
        def is_drained(replica: tuple[str, ...]) -> bool:
            if replica not in self._closed_at:
                return False
            workers = filter(None, map(self._registry.workers.get, replica))
            is_overdue = now - self._closed_at[replica] >= _DRAIN * limits.patience_s
            return is_overdue or not any(worker.requests for worker in workers)

        counts = {role: len(replicas[role]) for role in _ROLES}
        for role in _ROLES:
            while counts[role] and is_drained(replicas[role][counts[role] - 1]):
                counts[role] -= 1
        return counts

    def _grown(
        self, limits: ScalingLimits, replicas: _Replicas, wanted: Mapping[Role, int], now: float
    ) -> tuple[dict[Role, int], ScalingHold | None]:
        """Adds one replica at a time, to the role that has the least of what it wants."""
        counts = {role: len(replicas[role]) for role in _ROLES}
        since = now - _GROWTH * limits.patience_s
        lacking = [role for role in _ROLES if self._histories[role].lacking_since <= since]
        for_room = self._replicas_for(self.model.decode_workers_for_room(), replicas["decode"])
        while lacking := [role for role in lacking if counts[role] < wanted[role]]:
            if (total := sum(counts.values())) >= limits.max_workers:
                return counts, "max_workers"
            if total - len(self._lost) < (limits.most_for_speed or math.inf):
                counts[min(lacking, key=lambda role: counts[role] / wanted[role])] += 1
            elif "decode" in lacking and counts["decode"] < for_room:
                counts["decode"] += 1
            else:
                return counts, "shared_hardware"
        return counts, None


def _long_wait_s(limits: ScalingLimits) -> float:
    """Returns how long it waits before it removes a replica, or makes up for an absent one.

    The slower a start is, the more it costs to do either too soon.
    """
    least_s, most_s = _LEAST_WAIT * limits.patience_s, _MOST_WAIT * limits.patience_s
    return min(max(_WAIT_STARTS * limits.start_s, least_s), most_s)


def _shrunk(current: Mapping[Role, int], kept: Mapping[Role, int], least: int) -> dict[Role, int]:
    """Takes one replica at a time, from the role that needs the least of what it has."""
    counts = dict(current)
    while sum(counts.values()) > least and (spare := [r for r in _ROLES if counts[r] > kept[r]]):
        counts[min(spare, key=lambda role: kept[role] / counts[role])] -= 1
    return counts
