"""Bugs that servers like this one have shipped. Each function plants one with a monkeypatch."""

from engine.protocol.messages import Cancel
from engine.scheduling.core import EngineCore
from engine.scheduling.scheduler import Scheduler


def copies_do_not_hold_blocks(monkeypatch):
    """A cancelled request's late frame lands in blocks that another request has by then."""
    monkeypatch.setattr(Scheduler, "pin", lambda self, key: self.running[key])
    monkeypatch.setattr(Scheduler, "unpin", lambda self, sequence: None)


def a_cancel_waits_for_the_handoff(monkeypatch):
    """Decode leaves the release to the transfer's end, which a cancelled transfer never reports."""
    take = EngineCore._take_message

    def take_message(self, received, now):
        message, [handoff] = received.message, self.connectors
        if isinstance(message, Cancel) and message.key in getattr(handoff, "_receiver", ()):
            handoff.on_ended(message.key)
        else:
            take(self, received, now)

    monkeypatch.setattr(EngineCore, "_take_message", take_message)


def a_damaged_request_is_ignored(monkeypatch):
    """The router waits for a worker that never got the request."""
    take = EngineCore._take_message

    def take_message(self, received, now):
        if received.message is not None:
            take(self, received, now)

    monkeypatch.setattr(EngineCore, "_take_message", take_message)
