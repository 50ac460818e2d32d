"""A process's loop: it takes events in batches, can be frozen, and can die."""

from collections import deque

from tests.simulator.network import Link

_TICK_S = 0.25


class Process:
    def __init__(self, world, network):
        self.world, self.network = world, network
        self.is_alive = True
        self.frozen_until = 0.0
        self._inbox = deque()
        self._will_wake = False
        world.after(world.about(_TICK_S / 2), self._tick)

    def turn(self):
        """Follows each batch."""

    def tick(self):
        """Comes four times a second, unless the process is frozen."""

    def post(self, call, *arguments):
        if not self.is_alive:
            return
        self._inbox.append((call, arguments))
        if not self._will_wake:
            self._will_wake = True
            if self.world.chance.random() < 0.8:
                self._wake()
            else:  # It is busy, so other events may join this one.
                self.world.after(self.world.about(0.002), self._wake)

    def dial(self, name, address, on_message, on_disconnect=None):
        return Link(self.network, self, name, address, on_message, on_disconnect)

    def die(self, loses_unsent=True):
        self.is_alive = False
        self.network.leave(self, loses_unsent)

    def _wake(self):
        if self.world.now < self.frozen_until:
            self.world.at(self.frozen_until, self._wake)
            return
        while self._inbox and self.is_alive:
            while self._inbox and self.is_alive:
                call, arguments = self._inbox.popleft()
                call(*arguments)
            self.turn()
        self._will_wake = False

    def _tick(self):
        if self.is_alive:
            self.post(self.tick)
            self.world.at(max(self.world.now + _TICK_S, self.frozen_until), self._tick)


class Lane:
    """One of a process's other threads. Each job takes effect at its end, in order."""

    def __init__(self, process):
        self._process, self._world = process, process.world
        self._jobs = deque()

    def submit(self, duration_s, call, *arguments):
        self._jobs.append((duration_s, call, arguments))
        if len(self._jobs) == 1:
            self._world.after(duration_s, self._finish)

    def _finish(self):
        if not self._process.is_alive:
            return
        if self._world.now < self._process.frozen_until:
            self._world.at(self._process.frozen_until, self._finish)
            return
        _, call, arguments = self._jobs.popleft()
        if self._jobs:
            self._world.after(self._jobs[0][0], self._finish)
        call(*arguments)
