"""Connections as ZMQ over TCP gives them: in order, but late, damaged, or lost with a break.

The dialling end keeps what it could not send for the next connection, which may reach a later
process at that address. The listening end drops what it has for a peer that is not connected.
"""

from collections import deque

from engine.protocol.messages import Cancel, Decode, Prefill
from kvtransfer.handoff.protocol import ToReceiver, ToSender

DAMAGED = "damaged bytes"  # Stands for a message that its receiver's decoder refuses.
_REDIAL_S = 0.1
_HEARTBEAT_TIMEOUT_S = 9
_CLOSE = "close"
_ORDERS, _HANDOFF_MESSAGES = Prefill | Decode | Cancel, ToSender | ToReceiver


class Network:
    def __init__(self, world, latency_s):
        self.world, self.latency_s = world, latency_s
        self.listeners = {}  # By address.
        self.links = []

    def listen(self, address, process):
        self.listeners[address] = process
        for link in self.links:
            if link.address == address:
                link.redial()

    def leave(self, process, loses_unsent):
        """A process has ended."""
        self.listeners = {at: other for at, other in self.listeners.items() if other is not process}
        for link in list(self.links):
            if link.owner is process:
                link.close()
            elif link.listener is process:
                link.hang_up(loses_unsent)


class Link:
    """A dialling socket, which outlives its connections."""

    def __init__(self, network, owner, name, address, on_message, on_disconnect=None):
        self._network, self._world = network, network.world
        self.owner, self.name, self.address = owner, name.encode(), address
        self._on_message, self._on_disconnect = on_message, on_disconnect
        self.listener = None
        self.cut_until = 0.0
        self._unsent = []
        self._out = self._back = None
        self._is_closed = False
        network.links.append(self)
        self._connect()

    def __str__(self):
        return f"{self.name.decode()} to {self.address.host}"

    @property
    def is_sound(self):
        """It is not cut, and has caught up with whoever listens at its address."""
        if self.listener is not self._network.listeners.get(self.address):
            return False
        is_late = self.listener and (self._out.is_late or self._back.is_late)
        return self._world.now >= self.cut_until and not is_late

    def send(self, message):
        if self.listener:
            self._out.put(message, None)
        else:
            self._unsent.append(message)

    def reply(self, message, payload=None):
        self._back.put(message, payload)

    def reset(self):
        """What is on its way is lost, except for what the dialler had yet to write."""
        if self.listener:
            waiting = self._out.abandon()
            self._unsent += waiting[self._world.chance.randint(0, len(waiting)) :]
            self._back.abandon()
            self._disconnect()

    def cut(self, duration_s):
        """Nothing passes. TCP makes up for a short cut, and the heartbeat ends a long one."""
        self.cut_until = max(self.cut_until, self._world.now + duration_s)
        if duration_s > _HEARTBEAT_TIMEOUT_S:
            self._world.after(_HEARTBEAT_TIMEOUT_S, self.reset)

    def hang_up(self, loses_unsent):
        if loses_unsent:
            self.reset()
        else:
            self._back.put(_CLOSE, None)

    def close(self):
        """What is on its way to the listener may still arrive."""
        self._is_closed = True
        self._network.links.remove(self)
        if self.listener:
            self._back.abandon()
            if self._world.chance.random() < 0.5:
                self._out.abandon()
            del self.listener.peers[self.name]
            self.listener = None

    def redial(self):
        self._world.after(self._world.about(_REDIAL_S), self._connect)

    def _connect(self):
        listener = self._network.listeners.get(self.address)
        if self._is_closed or self.listener or not listener:
            return
        if self._world.now < self.cut_until:
            self._world.at(self.cut_until, self.redial)
            return
        self.listener, listener.peers[self.name] = listener, self

        def arrive(message, _):
            listener.post(listener.take, self.name, message)

        self._out = _Pipe(self._network, self, arrive)
        self._back = _Pipe(self._network, self, self._arrive_back)
        unsent, self._unsent = self._unsent, []
        for message in unsent:
            self.send(message)

    def _arrive_back(self, message, payload):
        if message is _CLOSE:
            self.reset()
        else:
            self.owner.post(self._on_message, message, payload)

    def _disconnect(self):
        del self.listener.peers[self.name]
        self.listener = None
        if self._on_disconnect:
            self.owner.post(self._on_disconnect)
        self.redial()


class _Pipe:
    """One direction of one connection."""

    def __init__(self, network, link, arrive):
        self._world, self._latency_s = network.world, network.latency_s
        self._link, self._arrive = link, arrive
        self._queue = deque()

    @property
    def is_late(self):
        usual = self._world.now + 2 * self._latency_s
        return any(due > usual for due, _, _ in self._queue)

    def put(self, message, payload):
        world = self._world
        due = world.now + world.about(0.3 if world.befalls("delay") else self._latency_s)
        self._queue.append((due, message, payload))
        if len(self._queue) == 1:
            world.at(due, self._deliver)

    def abandon(self):
        messages = [message for _, message, _ in self._queue]
        self._queue.clear()
        return messages

    def _deliver(self):
        world, queue = self._world, self._queue
        if not queue:
            return
        if world.now < self._link.cut_until:
            world.at(self._link.cut_until, self._deliver)
            return
        _, message, payload = queue.popleft()
        if queue:
            world.at(queue[0][0], self._deliver)
        if message is not _CLOSE and self._damages(message):
            message = DAMAGED
        self._arrive(message, payload)
        if world.befalls("reset"):
            self._link.reset()

    def _damages(self, message):
        """Some spells aim at one kind: a damaged report would make up for a lost order."""
        befalls = self._world.befalls
        if isinstance(message, _ORDERS) and befalls("damaged order"):
            return True
        if isinstance(message, _HANDOFF_MESSAGES) and befalls("damaged handoff"):
            return True
        return befalls("damage")
