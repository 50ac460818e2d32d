"""What stands in for the supervisor: it starts processes, and tells the router of them, late."""

import msgspec

from router.config import WorkerEntry
from tests.simulator.router import Router
from tests.simulator.workers import DecodeWorker, PrefillWorker


class Supervisor:
    def __init__(self, world, network, shape):
        self._world, self.network, self._shape = world, network, shape
        self.entries, self.workers = {}, {}
        self.curses = {}
        self.poisoned_epochs = set()
        self.router = None
        self.chores = 0  # What it has begun and not finished.
        self.may_switch = True
        self._serial = 0
        for role, replicas in shape.replicas.items():
            for _ in range(replicas):
                self._start(self._enter(role))
        self._start_router()

    def add(self, role):
        self._later(0.3, self._start, self._enter(role))

    def crash(self, name, gives_up=False, loses_unsent=True):
        self.workers.pop(name).die(loses_unsent)
        self._later(0.1, self._notice, name, gives_up)

    def drain(self, name, returns):
        self._set(name, state="draining")
        self._later(0.2, self._stop, name, returns)

    def switch_roles(self, names):
        """The process stays, but to its peers that is one worker less and a new one."""
        if not self.may_switch or len(self.serving()) < len(self.entries):
            return
        if set(names) < set(self.serving(role := getattr(self.entries.get(names[0]), "role", ""))):
            for name in names:
                self._world.note("SWITCH", name)
                self._world.totals["elastic", f"{role} switched"] += 1
                self.drain(name, returns=False)
                self.add("decode" if role == "prefill" else "prefill")

    def crash_router(self):
        router, self.router = self.router, None
        router.die()
        for client in list(router.clients.values()):
            client.end("the router died")
        self._later(0.3, self._start_router)

    def stop_switching(self):
        self.may_switch, self._shape.role_limits = False, None
        if self.router:
            self.router.dispatcher.roles.limits = None

    def serving(self, role=None):
        return [
            name
            for name, entry in self.entries.items()
            if name in self.workers and entry.state == "serving" and role in (None, entry.role)
        ]

    def revive_failed(self):
        for name, entry in self.entries.items():
            if entry.state == "failed":
                self._start(name)

    def _enter(self, role):
        name, self._serial = f"{role}{self._serial}", self._serial + 1
        address = self._shape.settings(name, role).address
        self.entries[name] = WorkerEntry(name, role, address, "starting")
        self._tell()
        return name

    def _start(self, name):
        role = self.entries[name].role
        self.workers[name] = (PrefillWorker if role == "prefill" else DecodeWorker)(
            *(self._world, self.network, self._shape, self._shape.settings(name, role)),
            *(self.curses, self._poisoned),
        )
        self._set(name, state="serving", starts=self.entries[name].starts + 1)

    def _start_router(self):
        entries = list(self.entries.values())
        self.router = Router(
            self._world, self.network, self._shape, entries, self._end_silent, self.switch_roles
        )

    def _notice(self, name, gives_up):
        if gives_up:
            self._set(name, state="failed")
            return
        if self._world.chance.random() < 0.8:  # Otherwise the router hears only of the new start.
            self._set(name, state="starting")
        self._later(self._world.chance.choice([0.05, 0.3, 1]), self._start, name)

    def _stop(self, name, returns):
        self.workers.pop(name).die()
        if returns:
            self._later(0.3, self._start, name)
        else:
            del self.entries[name]
            self._tell()

    def _poisoned(self, worker):
        self._world.note("POISONED", worker.name)
        self.poisoned_epochs.add(worker.epoch)
        self._world.totals["mishaps", "poisoning"] += 1
        if worker.name in self.serving():
            self.crash(worker.name, loses_unsent=False)
        else:
            worker.die(loses_unsent=False)

    def _end_silent(self, name, starts):
        if name in self.serving() and self.entries[name].starts == starts:
            self._world.note("the supervisor ends", name)
            self.crash(name)

    def _set(self, name, **changes):
        self.entries[name] = msgspec.structs.replace(self.entries[name], **changes)
        self._world.note("the supervisor has", self.entries[name])
        self._tell()

    def _tell(self):
        def send():
            if self.router:
                self.router.post(self.router.update, list(self.entries.values()))

        self._later(0.02, send)

    def _later(self, mean_s, call, *arguments):
        def chore():
            self.chores -= 1
            call(*arguments)

        self.chores += 1
        self._world.after(self._world.about(mean_s), chore)
