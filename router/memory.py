"""Bounds the memory that the router holds for all requests together.

A request may grow only while as much stays free as it then holds. Large requests are therefore
refused first, and always leave room for smaller ones. Before any is refused, requests that have
been waiting for their own clients are evicted, so that stalled connections cannot keep the memory.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from router.errors import ApiError, over_limit

_STALLED_AFTER_S = 2.0


@dataclass(eq=False, slots=True)
class Reservation:
    """One request's share of the budget."""

    on_evicted: Callable[[ApiError], None]
    size_bytes: int = 0


class MemoryBudget:
    def __init__(self, total_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.total_bytes = self.free_bytes = total_bytes
        self._clock = clock
        self._waiting_since: dict[Reservation, float] = {}  # The longest wait comes first.

    def set_total(self, total_bytes: int) -> None:
        """Requests keep what they hold, even if that is now too much."""
        self.free_bytes += total_bytes - self.total_bytes
        self.total_bytes = total_bytes

    def require_fits(self, size_bytes: int, subject: str, advice: str) -> None:
        """Refuses what would be too large even on an idle router."""
        if size_bytes > (most := self.total_bytes // 2):
            limit = f"{most >> 20} MiB, which is half of `router.request_memory`"
            raise over_limit(400, f"{subject} needs more than {limit}. {advice}", "request_size")

    def resize(self, reservation: Reservation, size_bytes: int) -> None:
        """Raises an ApiError if there is no room, and leaves the reservation as it was."""
        growth = size_bytes - reservation.size_bytes
        if growth > 0 and self.free_bytes < growth + size_bytes:
            self.require_fits(size_bytes, "This request", "Ask for less at once.")
            self._evict_stalled(growth + size_bytes, reservation)
            if self.free_bytes < growth + size_bytes:
                raise self._exhausted()
        self.free_bytes -= growth
        reservation.size_bytes = size_bytes

    def release(self, reservation: Reservation) -> None:
        self.end_wait(reservation)
        self.resize(reservation, 0)

    def begin_wait(self, reservation: Reservation) -> None:
        """The request now waits for its client to send or to read."""
        self._waiting_since[reservation] = self._clock()

    def end_wait(self, reservation: Reservation) -> None:
        self._waiting_since.pop(reservation, None)

    def _evict_stalled(self, wanted_bytes: int, spared: Reservation) -> None:
        stalled_at = self._clock() - _STALLED_AFTER_S
        for reservation, since in list(self._waiting_since.items()):
            if since > stalled_at or self.free_bytes >= wanted_bytes:
                return
            if reservation is not spared:
                self.release(reservation)
                reservation.on_evicted(self._exhausted())

    def _exhausted(self) -> ApiError:
        total = f"`router.request_memory` ({self.total_bytes >> 20} MiB)"
        message = f"The requests in progress fill {total}. Try again shortly."
        return over_limit(429, message, "request_memory")
