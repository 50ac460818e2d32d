"""The simulated clock, and the cores or GPUs on which simulated steps run."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass

_LEAST_SHARE = 0.03  # A prefill worker that yields to decode still gets this share of its core.
# A borrowed core adds this share of what an own core does. A worker borrows at most as many as it
# owns, since its steps were timed only on those.
_BORROWED_CORE = 0.8


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()

    def at(self, time_s: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._serials), event))

    def advance(self) -> bool:
        """Runs the next event, and returns False if there was none."""
        if not self._events:
            return False
        self.now, _, event = heapq.heappop(self._events)
        event()
        return True


@dataclass(eq=False, slots=True)
class Job:
    left_s: float  # The job needs this much more time at full speed.
    units: float
    has_priority: bool
    on_end: Callable[[], None]
    may_borrow: bool = False  # Idle cores make it faster.
    speed: float = 1.0


class Device:
    """Cores or a GPU. Jobs that want more than it has slow each other, priority jobs last."""

    def __init__(self, clock: Clock, units: float) -> None:
        self._clock, self._units = clock, units
        self._jobs: list[Job] = []
        self._updated_at = 0.0
        self._version = 0

    def start(self, job: Job) -> None:
        self._catch_up()
        self._jobs.append(job)
        self._reschedule()

    def cut(self, job: Job, step_s: float) -> int:
        """Ends a run of equal steps with the one under way. Returns how many steps that saves."""
        self._catch_up()
        saved = max(int(job.left_s / step_s - 1e-9), 0)
        job.left_s -= saved * step_s
        self._reschedule()
        return saved

    def _catch_up(self) -> None:
        elapsed_s, self._updated_at = self._clock.now - self._updated_at, self._clock.now
        for job in self._jobs:
            job.left_s -= elapsed_s * job.speed

    def _reschedule(self) -> None:
        version = self._version = self._version + 1
        if not self._jobs:
            return
        first = self._jobs[0]
        if len(self._jobs) > 1 or first.speed < 1 or first.may_borrow:
            favoured = sum(job.units for job in self._jobs if job.has_priority)
            others = sum(job.units for job in self._jobs if not job.has_priority)
            spare = max(self._units - favoured, _LEAST_SHARE)
            borrowers = sum(job.units for job in self._jobs if job.may_borrow)
            idle = max(self._units - favoured - others, 0)
            for job in self._jobs:
                job.speed = min(1, self._units / favoured if job.has_priority else spare / others)
                if job.may_borrow:
                    job.speed += _BORROWED_CORE * min(idle / borrowers, 1)
            first = min(self._jobs, key=lambda job: job.left_s / job.speed)

        def finish() -> None:
            if version == self._version:
                self._catch_up()
                self._jobs.remove(first)
                self._reschedule()
                first.on_end()

        self._clock.at(self._clock.now + max(first.left_s, 0) / first.speed, finish)
