"""The decisions of a rollout, as a state machine with no socket and no clock.

Its driver calls `decide` again and again, and carries out each action before the next call.

1. Each step closes some old workers, removes them, and starts new ones. The next step waits until
   every new worker has carried a real handoff.
2. After the last step comes `Commit`. Only then do clients see the new keys, names and limits.
3. The remaining old workers are closed and removed.

After a failure before the commit, the steps are taken backwards. The last workers of a model
version stay until the routers have no request of that version left.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from cluster.planning.rollout.step import Step

# A closed worker has this long to finish its requests. Then they move by their resume records.
CLOSING_S = 5.0
# A worker that has loaded has this long to carry a handoff. It covers a restart or two.
PROOF_S = 180.0
# A link also fails when a worker dies, so it counts as broken only once it has had this long.
BROKEN_LINK_S = 20.0

Models = Literal["old", "both", "new"]


class Replace(msgspec.Struct, frozen=True):
    """Removes the workers in `stop` that exist, and then starts those in `start` that do not.

    In a rollback, a worker that does not start is restarted as usual. Otherwise, call `fail`.
    """

    stop: tuple[str, ...]
    start: tuple[str, ...] = ()


class Serve(msgspec.Struct, frozen=True):
    """Gives the routers the old plan's settings, with these models. Call `fail` if they refuse."""

    models: Models


class Commit(msgspec.Struct, frozen=True):
    """Gives the routers the new plan and its model. Then call `commit`, or `fail`."""


class Finish(msgspec.Struct, frozen=True):
    """Only one generation is left. It is the new one if `is_committed`."""


Action = Replace | Serve | Commit | Finish


@dataclass(frozen=True)
class Observation:
    """Workers are whole replicas here."""

    present: Collection[str]
    proved: Collection[str]  # These are ready, and each of their links has carried a handoff.
    busy: Collection[str] = ()
    model_versions: Collection[int] = ()  # The routers still have or take requests of these.
    failures: Mapping[str, str] = field(default_factory=dict)  # These will not become ready.
    link_failures: Mapping[str, str] = field(default_factory=dict)  # The keys are workers too.


class Rollout(msgspec.Struct):
    """It is all plain data, so the next supervisor gets it in the record, and calls `resume`."""

    steps: tuple[Step, ...]
    old: tuple[str, ...]  # These are all of the old workers.
    old_version: int
    new_version: int
    taken: int = 0  # So many steps have begun, and have not been undone.
    models: Models | None = "old"  # The routers serve these. It is None if that is not known.
    is_committed: bool = False
    cause: str = ""  # It says why the rollout failed.
    rollback_failure: str = ""  # It says what could not be undone.
    closed: tuple[str, ...] = ()  # These workers are to get no new requests.
    _closed_at: float = 0.0
    _unproved_since: float | None = None
    _restored: tuple[str, ...] = ()  # The rollback waits for these old workers.
    _may_wait: bool = True  # After the commit, no new worker has failed for good.
    _has_stuck_model: bool = False  # The routers have refused to close the new model.

    @property
    def is_rolling_back(self) -> bool:
        return bool(self.cause) and not self.is_committed

    @property
    def servable_models(self) -> Models:
        """Returns what a new supervisor gives the routers, before it goes on."""
        return self.models or ("old" if self._can_serve_old else "new")

    @property
    def _can_serve_old(self) -> bool:
        return self.old_version == self.new_version or self._keeps_old(self.taken)

    def fail(self, cause: str) -> None:
        """Says that the last action has failed."""
        if self.cause:
            self.rollback_failure = self.rollback_failure or cause
            self._has_stuck_model = self.models == "old"
        else:
            self.cause, self.closed, self._unproved_since = cause, (), None

    def commit(self) -> None:
        self.is_committed, self.models, self.closed = True, "new", ()

    def resume(self, cause: str) -> None:
        """Rolls back unless it is committed. The last action may have been left half done."""
        self.closed, self._unproved_since = (), None
        if not self.is_committed:
            self.cause, self.models = self.cause or cause, None
            if self._restored:
                self.taken, self._restored = self.taken + 1, ()

    def decide(self, seen: Observation, now: float) -> Action | None:
        """Returns None while there is nothing to do but wait."""
        self.closed = _present(self.closed, seen)  # A name may come back in a rollback.
        if self.is_committed:
            if self._needs_old_workers(seen, now):
                return None
            return self._remove_rest(self.old, self.old_version, seen, now)
        if not self.cause and (action := self._go_on(seen, now)):
            return action
        return self._go_back(seen, now) if self.cause else None

    def _go_on(self, seen: Observation, now: float) -> Action | None:
        started = _started(self.steps[: self.taken])
        if failure := self._failure(started, seen, now):
            self.fail(failure)
        if not all(name in seen.proved for name in started):
            return None
        if self.taken == len(self.steps):
            return self._ask_to_commit()
        step = self.steps[self.taken]
        is_last = not self._keeps_old(self.taken + 1)
        models: Models = "new" if is_last else "both"
        if self.taken and self.old_version != self.new_version and self.models != models:
            return self._serve(models)
        if not self._may_stop(step.stop, self.old_version if is_last else None, seen, now):
            return None
        self.taken += 1
        return Replace(step.stop, step.start)

    def _go_back(self, seen: Observation, now: float) -> Action | None:
        failure = self._failure(self._restored, seen, now)
        if not (failure or all(name in seen.proved for name in self._restored)):
            return None
        self._restored, self.rollback_failure = (), self.rollback_failure or failure
        if failure and self.taken and not self._keeps_old(self.taken + 1):
            return self._ask_to_commit()  # Going on would end the only workers that serve.
        if self.models != "old" and self._can_serve_old:
            return self._serve("old")
        if not self.taken:
            return self._remove_rest(_started(self.steps), self.new_version, seen, now)
        index = self.taken - 1
        leaving = _started(self.steps[index:])
        if not self._may_stop(leaving, None if index else self.new_version, seen, now):
            return None
        self.taken, self._restored = index, self.steps[index].stop
        return Replace(_present(leaving, seen), self._restored)

    def _needs_old_workers(self, seen: Observation, now: float) -> bool:
        """A new worker may die after the commit. The old ones then serve until it is back."""
        if (
            self.old_version != self.new_version
            or not self._may_wait
            or not _present(self.old, seen)
        ):
            return False
        new = _present(_started(self.steps), seen)
        self._may_wait = not self._failure(new, seen, now)
        return self._may_wait and not all(name in seen.proved for name in new)

    def _serve(self, models: Models) -> Serve:
        self.models = models
        return Serve(models)

    def _ask_to_commit(self) -> Commit:
        self.models = None
        return Commit()

    def _keeps_old(self, steps: int) -> bool:
        """Returns whether any old worker is left after so many steps."""
        return sum(len(step.stop) for step in self.steps[:steps]) < len(self.old)

    def _failure(self, names: Sequence[str], seen: Observation, now: float) -> str:
        """Says why one of these workers will not prove that it serves, if that is known by now."""
        if not (unproved := [name for name in names if name not in seen.proved]):
            self._unproved_since = None
            return ""
        if self._unproved_since is None:
            self._unproved_since = now
        waited_s = now - self._unproved_since
        causes = [seen.failures.get(name) for name in unproved]
        if waited_s > BROKEN_LINK_S:
            causes += [seen.link_failures.get(name) for name in unproved]
        if waited_s > PROOF_S:
            causes.append(f"{unproved[0]} has not served a request within {PROOF_S:g} s")
        if cause := next(filter(None, causes), ""):
            self._unproved_since = None
        return cause

    def _may_stop(
        self, names: Sequence[str], last_of_version: int | None, seen: Observation, now: float
    ) -> bool:
        """Closes these workers, and returns whether they may go."""
        if not (present := _present(names, seen)):
            return True
        if self.closed != present:
            self.closed, self._closed_at = present, now
        has_versions = self.old_version != self.new_version and not self._has_stuck_model
        if has_versions and last_of_version is not None:
            return last_of_version not in seen.model_versions
        return now - self._closed_at >= CLOSING_S or not any(n in seen.busy for n in present)

    def _remove_rest(
        self, names: Sequence[str], version: int, seen: Observation, now: float
    ) -> Action | None:
        if not (present := _present(names, seen)):
            return Finish()
        return Replace(present) if self._may_stop(present, version, seen, now) else None


def _started(steps: Sequence[Step]) -> list[str]:
    return [name for step in steps for name in step.start]


def _present(names: Sequence[str], seen: Observation) -> tuple[str, ...]:
    return tuple(name for name in names if name in seen.present)
