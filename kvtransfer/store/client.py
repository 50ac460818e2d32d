"""A worker's use of the KV store, as a state machine: events and the time in, actions out.

One operation is under way at a time. Lookups go first, then the fetch, then publishing. Whoever
waits for a lookup or a fetch is told its end, whatever the store does.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import get_args

import msgspec

from engine.config import WorkerSettings
from engine.protocol.kv_store import StoreCounters
from engine.protocol.messages import AttemptId
from engine.scheduling.kv.manager import KVCacheManager
from kvtransfer.store.cached_values import CachedValues
from kvtransfer.store.cost_model import FetchCostModel
from kvtransfer.store.layout import Place, StoreLayout
from kvtransfer.store.ops import (
    OUTAGES,
    CopyIn,
    CopyOut,
    ErrorKind,
    Find,
    Get,
    Outcome,
    Probe,
    Put,
    Remove,
    StoreCall,
    StoreOp,
)

log = logging.getLogger(__name__)

_PROBE_S = 1.0  # An idle worker probes, so that it is seldom a request that finds the store down.
_FIRST_RETRY_S, _LAST_RETRY_S = 0.25, 2.0


class Found(msgspec.Struct, frozen=True):
    """A lookup has ended. The store lacks the values at these rising indices, or all for None."""

    key: AttemptId
    missing: tuple[int, ...] | None = None


class Landed(msgspec.Struct, frozen=True):
    """This many more of the fetch's blocks are in the cache."""

    blocks: int


class FetchEnded(msgspec.Struct, frozen=True):
    """Nothing more is written to the fetch's blocks."""


Action = StoreOp | Found | Landed | FetchEnded
_Then = Callable[[Outcome, float], None]


@dataclass
class _Fetch:
    hashes: Sequence[bytes]  # These and the blocks are still to come.
    blocks: tuple[Place, ...]
    saved_blocks: int  # If it is not 0, the fetch saves that many only as a whole.
    is_copying: bool = False


@dataclass
class _Offer:
    hashes: Sequence[bytes]  # These are still to go.
    is_checked: bool = False  # The store lacks them all.


@dataclass
class _Job:
    op: StoreOp
    then: _Then
    started_at: float
    deadline: float | None


class StoreClient:
    def __init__(
        self, settings: WorkerSettings, kv: KVCacheManager, counters: StoreCounters
    ) -> None:
        assert settings.kv_pool is not None
        self.layout = StoreLayout(settings)
        cache = CachedValues(kv, self.layout)
        self.costs = FetchCostModel(settings.engine.capacity.block_size)
        self._access, self._cache, self._counters = settings.kv_pool, cache, counters
        self._most_pending = cache.size  # More cannot be in the cache.
        counters.failures = dict.fromkeys(get_args(ErrorKind), 0)
        self._lookups: dict[AttemptId, Sequence[bytes]] = {}
        self._fetch: _Fetch | None = None
        self._corrupt: list[bytes] = []
        self._offers: deque[_Offer] = deque()
        self._copying_out: tuple[Sequence[bytes], list[Place]] | None = None
        self._job: _Job | None = None
        self._probe_at, self._retry_s = 0.0, _FIRST_RETRY_S
        self._actions: list[Action] = []

    def look_up(self, key: AttemptId, hashes: Sequence[bytes], blocks: int, now: float) -> bool:
        """A hit would save so many `blocks` at most. Returns whether to wait for a Found."""
        if not self._counters.is_up:
            self._counters.skipped_as_down += 1
        elif self._is_worth(blocks, now):
            self._lookups[key] = hashes
        return key in self._lookups

    def cancel_lookup(self, key: AttemptId) -> None:
        self._lookups.pop(key, None)

    def fetch(self, hashes: Sequence[bytes], blocks: tuple[Place, ...], saved_blocks: int) -> None:
        """Starts the one fetch. Nothing else may use `blocks` until FetchEnded."""
        self._fetch = _Fetch(hashes, blocks, saved_blocks)

    def end_fetch(self) -> None:
        """A read that is under way touches no block, so only a copy is waited for."""
        if self._fetch and self._fetch.is_copying:
            self._fetch.hashes = ()
        elif self._fetch:
            self._fetch = None
            self._actions.append(FetchEnded())

    def offer(self, hashes: Sequence[bytes]) -> None:
        """Publishes cached blocks. None is pinned, so one that is evicted first is dropped."""
        self._offers.append(_Offer(hashes))
        while self._pending() > self._most_pending:
            self._drop(self._offers[0])

    def finish(self, outcome: Outcome, now: float) -> None:
        """Takes the outcome of the operation that is under way."""
        assert self._job is not None
        job, self._job = self._job, None
        if outcome.error_kind in OUTAGES:
            self._go_down(outcome, now)
            return
        if outcome.error_kind:
            self._counters.failures[outcome.error_kind] += 1
        if self._counters.is_up:
            self._probe_at = now + _PROBE_S
        if isinstance(job.op, Probe) and self._counters.is_up:
            self.costs.called(now - job.started_at)
        job.then(outcome, now)

    def poll(self, now: float) -> list[Action]:
        """Must follow whatever may evict a block, before that block can be cached again."""
        self._check_copy_out()
        if (job := self._job) and job.deadline is not None and now >= job.deadline:
            # No other operation follows until its outcome has come: the buffer may be in use.
            job.deadline, job.then = None, lambda *_: None
            self._go_down(Outcome((), "timeout", "it did not answer in time"), now)
        if self._fetch and not self._counters.is_up:
            self.end_fetch()
        if not self._job:
            self._start_next(now)
        self._counters.pending_blocks = self._pending()
        actions, self._actions = self._actions, []
        return actions

    def _start_next(self, now: float) -> None:
        if self._lookups:
            return self._find(next(iter(self._lookups)), now)
        fetch = self._fetch
        if fetch and not self._is_worth(fetch.saved_blocks or len(fetch.hashes), now, fetch):
            self.end_fetch()
        if self._fetch:
            return self._get(self._fetch, now)
        if self._corrupt:
            corrupt, self._corrupt = self._corrupt, []
            return self._start(Remove(corrupt), lambda *_: None, now)
        while self._offers and self._counters.is_up and not self._job:
            self._publish(self._offers[0], now)
        if not self._job and now >= self._probe_at:
            self._start(Probe(), self._come_up, now)

    def _start(self, op: StoreOp, then: _Then, now: float) -> None:
        # A copy is this worker's own work, and nobody waits for a store that is down.
        is_timed = isinstance(op, StoreCall) and self._counters.is_up
        self._job = _Job(op, then, now, now + self._access.timeout_s if is_timed else None)
        self._actions.append(op)

    def _is_worth(self, blocks: int, now: float, fetch: _Fetch | None = None) -> bool:
        values = len(fetch.hashes) if fetch else blocks
        is_worth = self._access.always_fetch or self.costs.fetching_wins(blocks, values, now)
        self._counters.skipped_as_slower += not is_worth
        return is_worth

    def _find(self, key: AttemptId, now: float) -> None:
        def found(outcome: Outcome, now: float) -> None:
            if self._lookups.pop(key, None):
                self._actions.append(Found(key, outcome.missing))

        self._start(Find(self._lookups[key]), found, now)

    def _get(self, fetch: _Fetch, started_at: float) -> None:
        piece = fetch.hashes[: self.layout.piece_blocks]

        def got(outcome: Outcome, now: float) -> None:
            count = outcome.leading(len(piece))
            if outcome.error_kind == "corrupt":
                # The rest is computed and published again anyway. Finding its damage piece by
                # piece would take a request for each.
                log.warning("the pool holds a corrupt block, so the rest of its prompt is removed")
                self._corrupt += fetch.hashes[count:]
            if fetch is not self._fetch:
                return
            if not count:
                return self.end_fetch()
            fetch.hashes = fetch.hashes[count:] if count == len(piece) else ()
            fetch.is_copying = True
            self._start(CopyIn(fetch.blocks[:count]), lambda _, now: copied(count, now), now)

        def copied(count: int, now: float) -> None:
            fetch.blocks, fetch.is_copying = fetch.blocks[count:], False
            self.costs.fetched(count, now - started_at, now)
            self._counters.fetched_bytes += count * self.layout.block_bytes
            self._actions.append(Landed(count))
            if not fetch.hashes:
                self.end_fetch()

        self._start(Get(piece), got, started_at)

    def _publish(self, offer: _Offer, now: float) -> None:
        def checked(outcome: Outcome, now: float) -> None:
            if offer.hashes:  # Otherwise it has been dropped meanwhile.
                offer.hashes = [offer.hashes[place] for place in outcome.missing]
                offer.is_checked = True

        def copied(_: Outcome, now: float) -> None:
            self._check_copy_out()
            intact, self._copying_out = self._copying_out, None
            if intact and offer.hashes:
                self._start(Put(intact[0]), put, now)
            else:
                self._drop(offer)

        def put(outcome: Outcome, now: float) -> None:
            stored = len(blocks) - len(outcome.missing)
            self._counters.published_bytes += stored * self.layout.block_bytes
            offer.hashes = offer.hashes[stored:]
            if outcome.missing:  # What follows a gap could never be fetched.
                self._drop(offer)

        if offer.hashes and not offer.is_checked:
            self._start(Find(offer.hashes), checked, now)
        elif blocks := self._cache.find(offer.hashes[: self.layout.piece_blocks]):
            self._copying_out = offer.hashes[: len(blocks)], blocks
            self._start(CopyOut(tuple(blocks)), copied, now)
        else:
            self._drop(offer)

    def _check_copy_out(self) -> None:
        """A block that was evicted during its copy may have had another prompt's KV by then."""
        if self._copying_out and self._cache.find(self._copying_out[0]) != self._copying_out[1]:
            self._copying_out = None

    def _drop(self, offer: _Offer) -> None:
        self._counters.dropped_blocks += len(offer.hashes)
        offer.hashes = ()
        self._offers = deque(other for other in self._offers if other is not offer)

    def _pending(self) -> int:
        return sum(len(offer.hashes) for offer in self._offers)

    def _come_up(self, _: Outcome, now: float) -> None:
        if not self._counters.is_up:
            log.info("the pool is up")
        self._counters.is_up, self._retry_s = True, _FIRST_RETRY_S
        self._probe_at = now + _PROBE_S

    def _go_down(self, outcome: Outcome, now: float) -> None:
        if self._counters.is_up and outcome.error_kind:
            log.warning("the pool is down, and is skipped until it answers: %s", outcome.detail)
            self._counters.failures[outcome.error_kind] += 1
        self._counters.is_up = False
        self._probe_at, self._retry_s = now + self._retry_s, min(2 * self._retry_s, _LAST_RETRY_S)
        self._actions += [Found(key) for key in self._lookups]
        self._lookups, self._corrupt = {}, []
        # The others wait for the store. This one may have lost its start, or be the cause.
        if self._offers and self._offers[0].is_checked:
            self._drop(self._offers[0])
