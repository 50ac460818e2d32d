"""The rollout's state machine, on a cluster that is only a few sets."""

import itertools
import random

import msgspec
import pytest

from cluster.planning.rollout.step import Step
from cluster.supervisor.rollout.machine import (
    BROKEN_LINK_S,
    CLOSING_S,
    PROOF_S,
    Commit,
    Finish,
    Observation,
    Replace,
    Rollout,
    Serve,
)

OLD, NEW = ("p0", "d0", "p1", "d1"), ("P0", "D0", "P1", "D1")
SCHEDULES = {
    "all at once": [((), NEW)],
    "surge": [((), NEW[:2]), (OLD[2:], NEW[2:])],
    "small surge": [((), NEW[:2]), (("d1",), ("P1",)), (("p1",), ("D1",))],
    "no surge": [(OLD[2:], NEW[:2]), (OLD[:2], NEW[2:])],
    "pause": [(OLD, NEW)],
}
CASES = [
    (name, version) for name in SCHEDULES for version in (0, 1) if (name, version) != ("pause", 1)
]
VERSIONS = {"old": {0}, "both": {0, 1}, "new": {1}}


class Died(Exception):
    pass


class World:
    """It checks, after every move, what must always hold."""

    def __init__(self, schedule, version):
        steps = tuple(Step(*step) for step in SCHEDULES[schedule])
        self.rollout, self.version = Rollout(steps, OLD, 0, version), version
        self.now, self.ready_at = 0.0, dict.fromkeys(OLD, 0.0)
        self.open, self.answers_end_at, self.settings = {0}, {0: 0.0}, "old"
        self.answer_s, self.busy, self.actions, self.stopped_at = 30.0, set(OLD + NEW), [], {}
        self.unloadable, self.failures, self.link_failures, self.refuses = set(), {}, {}, ()
        self.has_new_served, self.moves, self.dies_at_move = False, 0, None
        # The steps fit, so no other combination of workers is known to.
        self.fitting, running = [set(OLD)], set(OLD)
        for step in steps:
            self.fitting.append(running := running - set(step.stop) | set(step.start))

    def observe(self):
        for version in self.open:
            self.answers_end_at[version] = self.now + self.answer_s
        broken = self.failures.keys() | self.link_failures.keys()
        proved = {name for name, at in self.ready_at.items() if at <= self.now} - broken
        self.has_new_served |= proved >= set(NEW[:2])
        return Observation(
            set(self.ready_at), proved, self.busy, self.versions, self.failures, self.link_failures
        )

    @property
    def versions(self):
        return self.open | {each for each, at in self.answers_end_at.items() if at > self.now}

    def run(self):
        while not isinstance(action := self.rollout.decide(self.observe(), self.now), Finish):
            assert self.now < 2000, "the rollout does not end"
            self.now += 0.5
            if action:
                self.actions.append(action)
                record = msgspec.json.encode(self.rollout)
                try:
                    self.carry_out(action)
                except Died:
                    self.rollout = msgspec.json.decode(record, type=Rollout)
                    self.rollout.resume("the supervisor died")
        return self

    def move(self):
        self.moves += 1
        assert any(self.ready_at.keys() <= fitting for fitting in self.fitting)
        if self.version:
            for version in self.versions:
                roles = {name[0].lower() for name in (OLD, NEW)[version] if name in self.ready_at}
                assert roles == {"p", "d"}, f"version {version} has requests, but lacks a role"
        if self.settings == "new" or self.open != {0}:
            assert self.has_new_served
        if self.moves == self.dies_at_move:
            raise Died

    def carry_out(self, action):
        self.move()
        if isinstance(action, self.refuses):
            return self.rollout.fail("the routers refuse")
        match action:
            case Replace(stop, start):
                for name in stop:
                    if self.ready_at.pop(name, None) is not None:
                        self.stopped_at[name] = self.now
                        self.move()
                for name in start:
                    self.ready_at.setdefault(name, self.now + 3)
                    self.move()
                if broken := self.unloadable.intersection(start):
                    self.ready_at |= dict.fromkeys(start, float("inf"))
                    self.rollout.fail(f"{min(broken)} has no weights")
            case Serve(models):
                self.open, self.settings = VERSIONS[models] if self.version else {0}, "old"
                self.move()
            case Commit():
                self.open, self.settings = {self.version}, "new"
                self.move()
                self.rollout.commit()

    def is_whole(self):
        """Returns which plan the cluster runs, and fails if it is a mixture."""
        state = set(self.ready_at), self.open, self.settings, self.rollout.closed
        if self.rollout.is_committed:
            assert state == (set(NEW), {self.version}, "new", ())
            return "new"
        assert state == (set(OLD), {0}, "old", ())
        return "old"


@pytest.mark.parametrize(("schedule", "version"), CASES)
def test_a_rollout_ends_with_the_new_workers_alone(schedule, version):
    world = World(schedule, version).run()
    assert (world.is_whole(), world.rollout.cause) == ("new", "")


def test_clients_see_nothing_new_until_every_new_worker_serves():
    assert World("surge", 0).run().actions == [
        Replace((), NEW[:2]),
        Replace(OLD[2:], NEW[2:]),
        Commit(),
        Replace(OLD[:2]),
    ]


def test_a_new_model_takes_requests_before_the_old_one_loses_workers():
    assert World("surge", 1).run().actions[:3] == [
        Replace((), NEW[:2]),
        Serve("both"),
        Replace(OLD[2:], NEW[2:]),
    ]


def test_old_workers_wait_for_their_requests_only_briefly_unless_the_model_changes():
    def stopped_at(version, busy):
        world = World("all at once", version)
        world.busy, world.answer_s = busy, 1000
        return world.run().stopped_at["d0"]

    assert stopped_at(0, {"d0"}) - stopped_at(0, set()) == CLOSING_S
    assert stopped_at(1, set()) > 1000


def test_workers_are_closed_before_they_stop():
    rollout = Rollout((Step((), NEW),), OLD, 0, 0, taken=1, is_committed=True)
    assert rollout.decide(Observation(OLD + NEW, OLD + NEW, busy={"d1"}), 0) is None
    assert rollout.closed == OLD
    assert rollout.decide(Observation(OLD + NEW, OLD + NEW), 1) == Replace(OLD)


def test_after_the_commit_old_workers_stay_for_a_new_one_that_restarts_but_not_for_ever():
    rollout = Rollout((Step((), NEW),), OLD, 0, 0, taken=1, is_committed=True)
    restarting = Observation(OLD + NEW, OLD + NEW[1:])
    assert [rollout.decide(restarting, now) for now in (0, PROOF_S)] == [None, None]
    assert rollout.decide(restarting, PROOF_S + 1) == Replace(OLD)


@pytest.mark.parametrize("broken", NEW)
@pytest.mark.parametrize(("schedule", "version"), CASES)
def test_a_worker_that_does_not_load_undoes_every_step(schedule, version, broken):
    world = World(schedule, version)
    world.unloadable = {broken}
    assert (world.run().is_whole(), world.rollout.cause) == ("old", f"{broken} has no weights")
    assert Commit() not in world.actions


def test_a_failed_first_step_never_reaches_the_routers_or_an_old_worker():
    world = World("surge", 1)
    world.unloadable = {"D0"}
    assert world.run().actions == [Replace((), NEW[:2]), Replace(NEW[:2])]


@pytest.mark.parametrize(
    ("trouble", "cause", "after_s"),
    [
        ({"failures": {"D0": "D0 keeps dying"}}, "D0 keeps dying", 0),
        ({"link_failures": {"P0": "no handoff"}}, "no handoff", BROKEN_LINK_S),
        ({"link_failures": {"P0": ""}}, "P0 has not served a request within 180 s", PROOF_S),
    ],
)
def test_a_worker_that_loads_but_does_not_serve_fails_the_rollout(trouble, cause, after_s):
    world = World("all at once", 1)
    vars(world).update(trouble)
    assert (world.run().is_whole(), world.rollout.cause) == ("old", cause)
    assert after_s < world.stopped_at["P0"] < after_s + 3


def test_a_link_that_recovers_in_time_fails_nothing():
    rollout = Rollout((Step((), NEW),), OLD, 0, 0, taken=1)
    broken = Observation(OLD + NEW, OLD, link_failures={"P0": "its peer died"})
    assert [rollout.decide(broken, now) for now in (0, BROKEN_LINK_S)] == [None, None]
    assert rollout.decide(Observation(OLD + NEW, OLD + NEW), BROKEN_LINK_S + 1) == Commit()


@pytest.mark.parametrize(("schedule", "version"), CASES)
def test_settings_that_the_routers_refuse_undo_every_step(schedule, version):
    world = World(schedule, version)
    world.refuses = Commit
    assert (world.run().is_whole(), world.rollout.cause) == ("old", "the routers refuse")


def test_a_rollback_ends_even_if_the_routers_keep_the_new_model():
    rollout = Rollout((Step((), NEW),), OLD, 0, 1, taken=1, models="both", cause="D1 died")
    seen = Observation(OLD + NEW, OLD, model_versions={0, 1})
    assert rollout.decide(seen, 0) == Serve("old")
    rollout.fail("the tokenizer is gone")
    assert rollout.decide(seen, 1) == Replace(NEW)
    assert rollout.rollback_failure == "the tokenizer is gone"


@pytest.mark.parametrize("version", [0, 1])
def test_the_only_workers_that_serve_stay_if_the_old_ones_do_not_come_back(version):
    world = World("no surge", version)
    world.unloadable, world.failures = {"D1"}, {"d0": "its weights are gone"}
    rollout = world.run().rollout
    assert (rollout.is_committed, rollout.rollback_failure) == (True, "its weights are gone")
    assert (set(world.ready_at), world.open) == (set(NEW[:2]), {version})


@pytest.mark.parametrize("broken", [None, "D1"])
@pytest.mark.parametrize(("schedule", "version"), CASES)
def test_the_cluster_is_whole_after_whichever_move_the_supervisor_dies(schedule, version, broken):
    outcomes = []
    for move in itertools.count(1):
        world = World(schedule, version)
        world.dies_at_move, world.unloadable = move, {broken}
        if world.run().moves < move:
            break
        outcomes.append(world.is_whole())
    has_rest = any(name in world.fitting[-1] for name in OLD)
    assert outcomes == sorted(outcomes, reverse=True)
    assert set(outcomes) == ({"old", "new"} if has_rest and not broken else {"old"})


@pytest.mark.parametrize("seed", range(20))
def test_workers_that_restart_at_any_time_only_delay_a_rollout(seed):
    chance = random.Random(seed)
    world = World(*chance.choice(CASES))
    observe = world.observe

    def observe_after_deaths():
        if chance.random() < 0.1:
            world.ready_at[chance.choice(sorted(world.ready_at))] = world.now + 4
        return observe()

    world.observe = observe_after_deaths
    assert world.run().is_whole() == "new"
