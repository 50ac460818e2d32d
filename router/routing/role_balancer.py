"""Decides when workers change their role, as a state machine.

1. It follows each role's demand, counted in workers.
2. If another split has been clearly better for a while, the workers that are to switch get no more
   requests. They are the last of their role, so that the others keep their numbers.
3. Once those are empty, or after a few seconds, it names them to the supervisor.
4. It starts afresh whenever the list of workers changes, or the supervisor's limits do.
"""

import math

from router.config import RoleLimits, WorkerEntry
from router.routing.demand import Demand
from router.routing.registry import WorkerRegistry
from router.routing.worker_state import WorkerState

# A role's load is its demand divided by its workers.
_HIGH_LOAD = 0.8  # A role gains workers only above this load.
_DONOR_LOAD = 0.9  # The role that gives them must stay below this one.
_LEAST_GAIN = 1.1  # The higher of the two loads must fall by this factor.
_CALM_LOAD = 0.5  # The planned split returns if its loads would be below this.
# These times are in units of `RoleLimits.patience_s`.
_SMOOTHING = 0.3  # The demands are averages over about this time.
_OVERLOADED = 0.4  # This is the patience while a role's load is above 1.
_SOON = 6  # If a switch is taken back within this time, the next needs twice the patience.
_MOST_BACKOFF = 64
_CALM = 12  # The planned split returns after this time.
_DRAIN = 0.5  # A worker's requests have this long to end before they are moved.
_GIVING_UP = 4  # The supervisor has not begun the switch by then.


class RoleBalancer:
    def __init__(self, registry: WorkerRegistry) -> None:
        self.limits: RoleLimits | None = None  # Without limits, no worker switches.
        self.loads = {"prefill": 0.0, "decode": 0.0}
        self.leaving: tuple[str, ...] = ()  # These workers get no new requests.
        self.demand = Demand(registry)
        self._registry = registry
        self._entries: list[WorkerEntry] = []
        self._known_limits: RoleLimits | None = None
        self._direction, self._direction_since = 0, 0.0  # 1 means more prefill workers.
        self._last_direction, self._switched_at = 0, -math.inf
        self._backoff = 1
        self._is_drained = False

    @property
    def switching(self) -> tuple[str, ...]:
        """Names the workers whose role the supervisor is to change now."""
        return self.leaving if self._is_drained and self._is_steady() else ()

    def review(self, now: float, queued: int = 0, is_held: bool = False) -> None:
        """`queued` counts the requests for which no worker has room.

        It `is_held` while the autoscaler empties workers, since both would pick the same ones.
        """
        prefills, decodes = (self._registry.answering(role) for role in ("prefill", "decode"))
        self._measure(len(prefills), len(decodes), queued, now)
        if is_held or not (self.limits and prefills and decodes and self._is_steady()):
            self._entries, self._known_limits = list(self._registry.entries.values()), self.limits
            self._start_afresh(now)
        elif self.leaving:
            is_empty = not any(self._registry.workers[name].requests for name in self.leaving)
            waited = (now - self._switched_at) / self.limits.patience_s
            self._is_drained |= is_empty or waited >= _DRAIN
            if waited > _GIVING_UP:
                self._start_afresh(now)
        else:
            self._consider(self.limits, prefills, decodes, now)

    def _is_steady(self) -> bool:
        entries = list(self._registry.entries.values())
        is_unchanged = (entries, self.limits) == (self._entries, self._known_limits)
        return is_unchanged and len(entries) == len(self._registry.workers)

    def _start_afresh(self, now: float) -> None:
        self.leaving, self._is_drained = (), False
        self._direction, self._direction_since = 0, now

    @property
    def _decode_demand(self) -> float:
        shares_cores = self.limits and self.limits.shares_cores
        return self.demand.decode_room if shares_cores else self.demand.decode

    def _measure(self, prefills: int, decodes: int, queued: int, now: float) -> None:
        limits = self.limits or RoleLimits(prefills)
        self.demand.measure(now, _SMOOTHING * limits.patience_s, queued)
        self.loads = {
            "prefill": max(self.demand.prefill, 0) / prefills if prefills else 0.0,
            "decode": self._decode_demand / max(decodes, 1),
        }

    def _consider(
        self,
        limits: RoleLimits,
        prefills: list[WorkerState],
        decodes: list[WorkerState],
        now: float,
    ) -> None:
        wanted, patience = self._wanted(limits, len(prefills), len(prefills) + len(decodes))
        change = wanted - len(prefills)
        if (direction := (change > 0) - (change < 0)) != self._direction:
            self._direction, self._direction_since = direction, now
        if not change or now - self._direction_since < patience * limits.patience_s:
            return
        if now - self._switched_at > _SOON * self._backoff * limits.patience_s:
            self._backoff = 1
        elif direction != self._last_direction:
            self._backoff = min(2 * self._backoff, _MOST_BACKOFF)
        self._last_direction, self._switched_at = direction, now
        donors = decodes if change > 0 else prefills
        self.leaving = tuple(worker.engine_id for worker in donors[-abs(change) :])

    def _wanted(self, limits: RoleLimits, current: int, total: int) -> tuple[int, float]:
        """Returns the best number of prefill workers, and how long it must have been better."""

        def loads(prefills: int) -> tuple[float, float]:
            return self.demand.prefill / prefills, self._decode_demand / (total - prefills)

        def is_allowed(prefills: int) -> bool:
            donor_load = loads(prefills)[1 if prefills > current else 0]
            return prefills == current or donor_load <= _DONOR_LOAD

        least = max(total - (limits.most_decode or total), 1)
        most = min(limits.most_prefill or total, total - 1)
        counts = range(min(least, current), max(most, current) + 1)
        best = min(filter(is_allowed, counts), key=lambda prefills: max(loads(prefills)))
        if max(loads(current)) > max(_HIGH_LOAD, _LEAST_GAIN * max(loads(best))):
            patience = _OVERLOADED if max(loads(current)) > 1 else 1
            is_reversal = (best - current) * self._last_direction < 0
            return best, self._backoff if is_reversal and self._backoff > 1 else patience
        if limits.planned_prefill in counts and max(loads(limits.planned_prefill)) < _CALM_LOAD:
            return limits.planned_prefill, max(_CALM, self._backoff)
        return current, 0.0
