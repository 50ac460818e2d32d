"""Stands in for the supervisor. It starts processes, and tells the dispatcher of them, late."""

import msgspec

from engine.config import Replica
from router.config import WorkerEntry
from tests.simulator.collectives import Collectives
from tests.simulator.dispatcher import DispatcherProcess
from tests.simulator.rollout import RolloutDriver
from tests.simulator.router import Router
from tests.simulator.workers import DecodeWorker, PrefillWorker
from tests.simulator.world import require


class Supervisor:
    def __init__(self, world, network, shape):
        self._world, self.network, self._shape = world, network, shape
        self.entries, self.workers = {}, {}
        self.curses = {}
        self.poisoned_epochs = set()
        self.dispatcher, self.routers, self.clients = None, [], {}
        self.chores = 0  # What it has begun and not finished.
        self.may_switch = True
        self.decode_groups = shape.groups_in["decode"]
        self.generation = self.model_version = self.deaths = 0
        self.models, self.rollout, self._closed = [0], None, frozenset()
        self._serial = 0
        self._absent_until = 0.0
        self._ending = set()  # It has the first group of each replica that is about to be stopped.
        for role, replicas in shape.replicas.items():
            for _ in range(replicas):
                self.start(self.enter(role))
        self._start_dispatcher()
        for _ in range(shape.routers):
            self._start_router()

    def add(self, role):
        self.later(0.3, self.start, self.enter(role))

    def crash(self, name, gives_up=False, loses_unsent=True):
        self.workers.pop(name).die(loses_unsent)
        self._ending.add(name := self.groups(name)[0])
        self.later(0.1, self._notice, name, gives_up)

    def drain(self, name, returns):
        self._ending.add(name := self.groups(name)[0])
        self._set(name, state="draining")
        self.later(0.2, self._stop, name, returns)

    def remove(self, name):
        """Waits its turn if the replica is being restarted."""
        if name not in self._ending:
            self.drain(name, returns=False)

    def give_up(self, name):
        self._set(name, state="failed")

    def apply(self):
        """Begins a rollout, unless a worker comes or goes already."""
        if self.rollout or self.chores or len(self.serving()) < len(self.entries):
            return None
        self.rollout = RolloutDriver(self._world, self)
        self._tell()
        return self.rollout.kind

    def close(self, names):
        if (closed := frozenset(g for name in names for g in self.groups(name))) != self._closed:
            self._closed = closed
            self._tell()

    def serve(self, models):
        self.models = list(dict.fromkeys(models))
        for router in self.routers:
            router.post(setattr, router, "models", self.models)

    def end_rollout(self, generation, model_version):
        self.rollout, self.generation, self.model_version = None, generation, model_version
        self._tell()

    def switch_roles(self, names):
        """The process stays, but to its peers that is one worker less and a new one."""
        if (
            self.is_absent
            or self.rollout
            or not self.may_switch
            or len(self.serving()) < len(self.entries)
        ):
            return
        if set(names) < set(self.serving(role := getattr(self.entries.get(names[0]), "role", ""))):
            for name in names:
                self._world.note("SWITCH", name)
                self._world.totals["elastic", f"{role} switched"] += 1
                self.drain(name, returns=False)
                self.add("decode" if role == "prefill" else "prefill")

    def scale(self, decision):
        """It carries out a decision that is not stale, unless a worker comes or goes already."""
        replicas = {role: self.replicas_of(role) for role in decision.current}
        coming = (name for name, entry in self.entries.items() if entry.state != "failed")
        is_busy = self.rollout or self._ending or not self.workers.keys() >= set(coming)
        is_stale = decision.current != {role: len(names) for role, names in replicas.items()}
        if not (limits := self._shape.scaling_limits) or is_busy or is_stale:
            return
        self._world.note("SCALE", decision)
        before, after = sum(decision.current.values()), sum(decision.target.values())
        is_within = after <= limits.max_workers if after > before else after >= limits.min_workers
        require(is_within, f"autoscaling goes from {before} to {after} workers, beyond its limits")
        for role, names in replicas.items():
            for name in names[decision.target[role] :]:
                self._world.totals["autoscale", f"{role} removed"] += 1
                self.drain(name, returns=False)
            for _ in range(len(names), decision.target[role]):
                self._world.totals["autoscale", f"{role} added"] += 1
                self.add(role)

    def crash_dispatcher(self):
        dispatcher, self.dispatcher = self.dispatcher, None
        dispatcher.die(loses_unsent=self._world.chance.random() < 0.5)
        self.later(0.3, self._start_dispatcher)

    def crash_router(self, router):
        self.routers.remove(router)
        router.die()
        for client in list(router.clients.values()):
            client.end("its router died")
        self.later(0.3, self._start_router)

    @property
    def is_absent(self):
        return self._world.now < self._absent_until

    def die(self, gap_s):
        """Nothing is restarted, ended or passed on until the next one has adopted all."""
        self.deaths += 1
        self._absent_until = max(self._absent_until, self._world.now + gap_s)
        self._tell()

    def keep_workers(self):
        """From now on, no worker changes its role, and none is added or removed."""
        self.may_switch, self._shape.role_limits, self._shape.scaling_limits = False, None, None
        if self.dispatcher:
            dispatcher = self.dispatcher.dispatcher
            dispatcher.roles.limits = dispatcher.autoscaler.limits = None

    def serving(self, role=None):
        return [
            name
            for name, entry in self.entries.items()
            if name in self.workers and entry.state == "serving" and role in (None, entry.role)
            if self.groups(name)[0] not in self._ending
        ]

    def revive_failed(self):
        for name, entry in self.entries.items():
            if entry.state == "failed" and name == self.groups(name)[0] and self._may_revive(entry):
                self.start(name)

    def _may_revive(self, entry):
        is_rolling_back = self.rollout and self.rollout.machine.is_rolling_back
        is_doomed = is_rolling_back and entry.generation != self.generation and not entry.starts
        return not is_doomed

    def new_name(self, role):
        self._serial += 1
        return f"{role}{self._serial - 1}"

    def enter(self, role, name=None, *identity):
        """`identity` is a generation and a model version."""
        name = name or self.new_name(role)
        generation, version = identity or (self.generation, self.model_version)
        names = [name, *(f"{name}dp{group}" for group in range(1, self._shape.groups_in[role]))]
        for each in names:
            address, replica = self._shape.settings(each, role).address, name if names[1:] else ""
            self.entries[each] = WorkerEntry(
                each, role, address, "starting", 0, 0, replica, generation, version
            )
        self._tell()
        return name

    def start(self, name):
        if name not in self.entries or name in self._ending:
            return  # A rollout has removed it meanwhile.
        role, names, starts = (
            self.entries[name].role,
            self.groups(name),
            self.entries[name].starts,
        )
        leaders, collectives = (
            tuple(self.entries[each].address for each in names),
            Collectives(names),
        )
        for group, each in enumerate(names):
            replica = Replica(group, len(names), leaders, str(starts), divides_experts=True)
            self.workers[each] = (PrefillWorker if role == "prefill" else DecodeWorker)(
                *(
                    self._world,
                    self.network,
                    self._shape,
                    self._shape.settings(each, role, replica),
                ),
                *(self.curses, self._poisoned, self._gave_up, collectives),
            )
            self.workers[each].cache.model_version = self.entries[name].model_version
        self._set(name, state="serving", starts=starts + 1)

    def groups(self, name):
        """Returns the names of all the groups that start and stop with this one."""
        if not (replica := self.entries[name].replica):
            return [name]
        return [each for each, entry in self.entries.items() if entry.replica == replica]

    def replicas_of(self, role):
        entries = self.entries.items()
        return [name for name, e in entries if e.role == role and name == self.groups(name)[0]]

    def _end_groups(self, name):
        self._ending.remove(name)
        for each in self.groups(name):
            if worker := self.workers.pop(each, None):
                worker.die()

    def _start_dispatcher(self):
        entries = list(self.entries.values())
        calls = self._end_silent, self.switch_roles, self.scale
        self.dispatcher = DispatcherProcess(
            self._world, self.network, self._shape, entries, self.clients, *calls
        )
        self._tell()

    def _start_router(self):
        self.routers.append(Router(self._world, self.network, self._shape, self.models))

    def _notice(self, name, gives_up):
        self._end_groups(name)
        if gives_up:
            self._set(name, state="failed")
            return
        if self._world.chance.random() < 0.8:  # Otherwise only the new start is reported.
            self._set(name, state="starting")
        self.later(self._world.chance.choice([0.05, 0.3, 1]), self.start, name)

    def _stop(self, name, returns):
        self._end_groups(name)
        if returns:
            self.later(0.3, self.start, name)
        else:
            for each in self.groups(name):
                del self.entries[each]
            self._tell()

    def _poisoned(self, worker):
        self._world.note("POISONED", worker.name)
        beside = (self.workers.get(name) for name in self.groups(worker.name))
        self.poisoned_epochs |= {each.epoch for each in (worker, *beside) if each}
        self._world.totals["mishaps", "poisoning"] += 1
        self._gave_up(worker)

    def _gave_up(self, worker):
        if worker.name in self.serving():
            self.crash(worker.name, loses_unsent=False)
        else:
            worker.die(loses_unsent=False)

    def _end_silent(self, name, starts):
        if self.is_absent:
            return  # The dispatcher goes on reporting the silence.
        if name in self.serving() and self.entries[name].starts == starts:
            self._world.note("the supervisor ends", name)
            self.crash(name)

    def _set(self, name, **changes):
        for each in self.groups(name):
            self.entries[each] = msgspec.structs.replace(self.entries[each], **changes)
        self._world.note("the supervisor has", self.entries[name])
        self._tell()

    def _tell(self):
        def send():
            if self.dispatcher:
                entries = list(self.entries.values())
                self.dispatcher.post(
                    self.dispatcher.update, entries, self._closed, bool(self.rollout)
                )

        self.later(0.02, send)

    def later(self, mean_s, call, *arguments):
        def chore():
            if self.is_absent:
                self._world.after(self._absent_until - self._world.now + mean_s, chore)
                return
            self.chores -= 1
            call(*arguments)

        self.chores += 1
        self._world.after(self._world.about(mean_s), chore)
