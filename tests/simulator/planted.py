"""Bugs that servers like this one have shipped. Each function plants one with a monkeypatch."""

from decode.core import DecodeCore
from engine.scheduling.core import EngineCore
from engine.scheduling.scheduler import Scheduler


def copies_do_not_hold_blocks(monkeypatch):
    """A cancelled request's late frame lands in blocks that another request has by then."""
    monkeypatch.setattr(Scheduler, "hold", lambda self, key: self.running[key])
    monkeypatch.setattr(Scheduler, "unpin", lambda self, sequence: None)


def a_cancel_waits_for_the_handoff(monkeypatch):
    """Decode leaves the release to the transfer's end, which a cancelled transfer never reports."""

    def cancel(self, key, now):
        if key not in self._receiver:
            self.scheduler.end(key)
        self._close_transfer(key)

    monkeypatch.setattr(DecodeCore, "_cancel", cancel)


def a_damaged_order_is_only_counted(monkeypatch):
    """The router waits for a worker that never got the request."""

    def reject(self, peer, now):
        self.counters.rejected_messages += 1

    monkeypatch.setattr(EngineCore, "reject", reject)
