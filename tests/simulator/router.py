"""Stands in for a router's connection, around its real table of submissions."""

import functools

from router.session.messages import Events, Expired, Hello, Status
from router.session.submissions import Submissions
from tests.simulator.dispatcher import ADDRESS
from tests.simulator.network import DAMAGED
from tests.simulator.process import Process


class Router(Process):
    def __init__(self, world, network, shape, models):
        super().__init__(world, network)
        self.name, self._wait_s = world.name("router"), shape.wait_s
        self.submissions = Submissions(self._send)
        self.clients, self.models = {}, models  # These model versions take new requests.
        self.sessions = 0
        self.has_opened = False
        self.lost_at = 0.0  # Its last open session ended then.
        self.dispatcher_epoch = self._link = None
        self._begin_session()

    @property
    def versions_in_use(self):
        return {*self.models, *(client.model_version for client in self.clients.values())}

    def tick(self):
        self.submissions.expire(self.world.now, self._wait_s)

    def holdings(self):
        submissions = self.submissions
        return {"requests": submissions.live or submissions._choices or submissions._unadmitted}

    def _send(self, message):
        self._link.send(message)

    def _begin_session(self):
        self.sessions += 1
        calls = (functools.partial(call, self.sessions) for call in (self._take, self._lose))
        self._link = self.dial(f"{self.name}/{self.sessions}", ADDRESS, *calls)
        self._send(Hello(self.name, self.sessions))

    def _take(self, session, message, _):
        if session != self.sessions:
            return
        self.world.note(self.name, "<-", message)
        if message is DAMAGED or isinstance(message, Expired):
            self._lose(session)
        elif isinstance(message, Events):
            self.submissions.take(message)
        elif isinstance(message, Status) and message.is_open and not self.submissions.is_open:
            self.has_opened, self.dispatcher_epoch = True, message.epoch
            self.submissions.open(message.epoch)

    def _lose(self, session):
        if session == self.sessions:
            if self.submissions.is_open:
                self.lost_at = self.world.now
            self.dispatcher_epoch = None
            self._link.close()
            self._begin_session()
            self.submissions.lose(self.world.now)
