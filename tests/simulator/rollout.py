"""Stands in for the supervisor during `cluster apply`, around the real rollout's decisions."""

import msgspec

from cluster.planning.rollout.step import Step
from cluster.supervisor.rollout.machine import Commit, Observation, Replace, Rollout, Serve
from tests.simulator.world import require

_LOOK_S = 0.05


class RolloutDriver:
    def __init__(self, world, supervisor):
        self._world, self._supervisor, chance = world, supervisor, world.chance
        self._old = supervisor.generation, supervisor.model_version
        generation = world.totals["faults", "apply"] + 1
        self._new = generation, chance.choice([supervisor.model_version, generation])
        old = {role: supervisor.replicas_of(role) for role in ("prefill", "decode")}
        new = {role: [supervisor.new_name(role) for _ in names] for role, names in old.items()}
        self._roles = {name: role for role in old for name in (*old[role], *new[role])}
        self.kind, steps = self._draw_steps(old, new)
        started = [name for step in steps for name in step.start]
        self._broken = chance.choice(started) if chance.random() < 0.3 else None
        names = (*old["prefill"], *old["decode"])
        self.machine = Rollout(tuple(steps), names, self._old[1], self._new[1])
        self._supervisors = supervisor.deaths
        supervisor.later(_LOOK_S, self._look)

    def _draw_steps(self, old, new):
        def part(names, which):
            return tuple(name for role in names for name in names[role][which])

        first, rest = slice(1), slice(1, None)
        kinds = {
            "all at once": [Step((), part(new, slice(None)))],
            "step by step": [
                Step((), part(new, first)),
                *map(Step, zip(part(old, rest)), zip(part(new, rest))),
            ],
        }
        if all(len(names) != 1 for names in old.values()):
            kinds["without a surge"] = [Step(part(old, x), part(new, x)) for x in (first, rest)]
        return self._world.chance.choice(list(kinds.items()))

    def _look(self):
        supervisor = self._supervisor
        if self._supervisors != supervisor.deaths:  # The next supervisor has only the record.
            self._supervisors = supervisor.deaths
            self.machine = msgspec.json.decode(msgspec.json.encode(self.machine), type=Rollout)
            self.machine.resume("the supervisor died")
        action = self.machine.decide(self._observe(), self._world.now)
        supervisor.close(self.machine.closed)
        if action is not None:
            self._world.note("ROLLOUT", action)
        match action:
            case None:
                pass
            case Replace(stop, start):
                identity = self._old if self.machine.is_rolling_back else self._new
                start = [name for name in start if name not in supervisor.entries]
                for name in start:
                    supervisor.enter(self._roles[name], name, *identity)
                return self._replace(stop, start)
            case Serve(models):
                old, new = self._old[1], self._new[1]
                supervisor.serve({"old": [old], "both": [old, new], "new": [new]}[models])
            case Commit():
                supervisor.serve([self._new[1]])
                self.machine.commit()
            case _:
                return self._finish()
        supervisor.later(_LOOK_S, self._look)

    def _replace(self, stop, start):
        supervisor = self._supervisor
        if left := [name for name in stop if name in supervisor.entries]:
            for name in left:
                supervisor.remove(name)
            return supervisor.later(_LOOK_S, self._replace, left, start)
        for name in start:
            if name == self._broken:
                self.machine.fail(f"{name} did not start")
                supervisor.give_up(name)
            else:
                supervisor.start(name)
        supervisor.later(_LOOK_S, self._look)

    def _observe(self):
        supervisor, dispatcher = self._supervisor, self._supervisor.dispatcher
        present = [*supervisor.replicas_of("prefill"), *supervisor.replicas_of("decode")]
        proved, busy = [], present
        if dispatcher:
            registry, links = dispatcher.registry, dispatcher.link_health
            failing = {word for failure in links.failures() for word in failure.split()}
            proved = [
                name
                for name in present
                if registry.entries.get(name) == supervisor.entries[name]
                if all(links.is_checked(g) and g not in failing for g in supervisor.groups(name))
            ]
            holding = {name for name, worker in registry.workers.items() if worker.requests}
            busy = [name for name in present if holding.intersection(supervisor.groups(name))]
        versions = {version for router in supervisor.routers for version in router.versions_in_use}
        failed = [name for name in present if supervisor.entries[name].state == "failed"]
        return Observation(present, proved, busy, versions, dict.fromkeys(failed, "it has failed"))

    def _finish(self):
        supervisor, is_committed = self._supervisor, self.machine.is_committed
        kept = self._new if is_committed else self._old
        left = {(entry.generation, entry.model_version) for entry in supervisor.entries.values()}
        require(left == {kept}, f"a rollout has left the generations and versions {left}")
        require(supervisor.models == [kept[1]], f"a rollout has left {supervisor.models} served")
        require(len(self._roles) == 2 * len(self._observe().present), "a rollout has lost workers")
        require(not (is_committed and self._broken), "a broken change was not rolled back")
        self._world.totals["rollouts", self.kind if is_committed else "rolled back"] += 1
        if is_committed and self._old[1] != self._new[1]:
            self._world.totals["rollouts", "to another model"] += 1
        supervisor.end_rollout(*kept)
