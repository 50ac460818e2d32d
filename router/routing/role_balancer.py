"""Decides when workers change their role, as a state machine.

1. It follows each role's demand, counted in workers.
2. If another split has been clearly better for a while, the workers that are to switch get no more
   requests. They are the last of their role, so that the others keep their numbers.
3. Once those are empty, or after a few seconds, it names them to the supervisor.
4. It starts afresh whenever the list of workers changes, or the supervisor's limits do.
"""

import math
import statistics

from engine.protocol.messages import Headroom
from router.config import RoleLimits, WorkerEntry
from router.routing.registry import WorkerRegistry
from router.routing.worker_state import WorkerState

# A role's load is its demand divided by its workers.
_HIGH_LOAD = 0.8  # A role gains workers only above this load.
_DONOR_LOAD = 0.9  # The role that gives them must stay below this one.
_LEAST_GAIN = 1.1  # The higher of the two loads must fall by this factor.
_MOST_GAP_LOAD = 1.5
# A busy prefill worker needs blocks on the decode workers for this many prompts.
_PROMPTS_IN_FLIGHT = 1.5
_REMEMBERED_PROMPTS = 16
_CALM_LOAD = 0.5  # The planned split returns if its loads would be below this.
# These times are in units of `RoleLimits.patience_s`.
_SMOOTHING = 0.3  # The demands are averages over about this time.
_OVERLOADED = 0.4  # This is the patience while a role's load is above 1.
_SOON = 6  # If a switch is taken back within this time, the next needs twice the patience.
_MOST_BACKOFF = 64
_CALM = 12  # The planned split returns after this time.
_DRAIN = 0.5  # A worker's requests have this long to end before they are moved.
_GIVING_UP = 4  # The supervisor has not begun the switch by then.


class RoleBalancer:
    def __init__(self, registry: WorkerRegistry) -> None:
        self.limits: RoleLimits | None = None  # Without limits, no worker switches.
        self.loads = {"prefill": 0.0, "decode": 0.0}
        self.leaving: tuple[str, ...] = ()  # These workers get no new requests.
        self._registry = registry
        self._entries: list[WorkerEntry] = []
        self._known_limits: RoleLimits | None = None
        self._prompt_tokens = 0  # So many have arrived since the last review.
        self._typical_tokens = 0.0
        self._prefill_demand = self._decode_demand = 0.0
        self._reviewed_at: float | None = None
        self._direction, self._direction_since = 0, 0.0  # 1 means more prefill workers.
        self._last_direction, self._switched_at = 0, -math.inf
        self._backoff = 1
        self._is_drained = False

    @property
    def switching(self) -> tuple[str, ...]:
        """Names the workers whose role the supervisor is to change now."""
        return self.leaving if self._is_drained and self._is_steady() else ()

    def count_prompt(self, tokens: int) -> None:
        self._prompt_tokens += tokens
        self._typical_tokens += (tokens - self._typical_tokens) / _REMEMBERED_PROMPTS

    def count_cached(self, tokens: int) -> None:
        """Takes a prompt's cached tokens off the demand, once they are known."""
        self._prompt_tokens -= tokens

    def review(self, now: float, queued: int = 0) -> None:
        """`queued` counts the requests for which no worker has room."""
        prefills, decodes = (self._workers(decodes) for decodes in (False, True))
        self._measure(prefills, decodes, queued, now)
        if not (self.limits and prefills and decodes and self._is_steady()):
            self._entries, self._known_limits = list(self._registry.entries.values()), self.limits
            self._start_afresh(now)
        elif self.leaving:
            is_empty = not any(self._registry.workers[name].requests for name in self.leaving)
            waited = (now - self._switched_at) / self.limits.patience_s
            self._is_drained |= is_empty or waited >= _DRAIN
            if waited > _GIVING_UP:
                self._start_afresh(now)
        else:
            self._consider(self.limits, prefills, decodes, now)

    def _workers(self, decodes: bool) -> list[WorkerState]:
        """Returns a role's workers that answer, in the supervisor's order."""
        workers = filter(None, map(self._registry.workers.get, self._registry.entries))
        return [worker for worker in workers if worker.decodes == decodes]

    def _is_steady(self) -> bool:
        entries = list(self._registry.entries.values())
        is_unchanged = (entries, self.limits) == (self._entries, self._known_limits)
        return is_unchanged and len(entries) == len(self._registry.workers)

    def _start_afresh(self, now: float) -> None:
        self.leaving, self._is_drained = (), False
        self._direction, self._direction_since = 0, now

    def _measure(
        self, prefills: list[WorkerState], decodes: list[WorkerState], queued: int, now: float
    ) -> None:
        elapsed_s = 0.0 if self._reviewed_at is None else now - self._reviewed_at
        self._reviewed_at = now
        if elapsed_s <= 0:
            return
        limits = self.limits or RoleLimits(len(prefills))
        weight = 1 - math.exp(-elapsed_s / (_SMOOTHING * limits.patience_s))
        tokens, self._prompt_tokens, work_s = self._prompt_tokens, 0, 0.0
        if prefills and (fit := self._registry.latency.prefill).steps:
            chunk_tokens = prefills[0].chunk_tokens
            work_s = tokens * fit.model.at(chunk_tokens) / chunk_tokens
        self._prefill_demand += weight * (work_s / elapsed_s - self._prefill_demand)
        # The queue is decode's only while the prefill workers could take it.
        queued = queued if self._prefill_demand < len(prefills) else 0
        decoding = self._decoding(prefills, decodes, queued) if decodes else 0
        self._decode_demand += weight * (decoding - self._decode_demand)
        self.loads = {
            "prefill": max(self._prefill_demand, 0) / max(len(prefills), 1),
            "decode": self._decode_demand / max(len(decodes), 1),
        }

    def _decoding(
        self, prefills: list[WorkerState], decodes: list[WorkerState], queued: int
    ) -> float:
        """Returns how many decode workers the answers fill, by rows, by blocks or by their gaps.

        Of the prompts that are not finished, only those count that keep prefill busy. The others
        just show that prefill is behind.
        """
        capacity = decodes[0].capacity
        rows = sum(w.requests - len(w.backlog.prompts) for w in decodes)
        rows -= sum(w.requests for w in prefills)
        tokens = sum(w.blocks * w.capacity.block_size for w in decodes)
        tokens -= sum(w.blocks * w.capacity.block_size for w in prefills)
        filled = max(rows / capacity.max_num_seqs, tokens / capacity.tokens, 0) / len(decodes)
        if not (self.limits and self.limits.shares_cores):
            filled = _with_step_times(filled, [worker.headroom for worker in decodes])
        each = max(self._typical_tokens / capacity.tokens, 1 / capacity.max_num_seqs)
        reserved = _PROMPTS_IN_FLIGHT * max(self._prefill_demand, 0) * each
        return filled * len(decodes) + reserved + queued / capacity.max_num_seqs

    def _consider(
        self,
        limits: RoleLimits,
        prefills: list[WorkerState],
        decodes: list[WorkerState],
        now: float,
    ) -> None:
        wanted, patience = self._wanted(limits, len(prefills), len(prefills) + len(decodes))
        change = wanted - len(prefills)
        if (direction := (change > 0) - (change < 0)) != self._direction:
            self._direction, self._direction_since = direction, now
        if not change or now - self._direction_since < patience * limits.patience_s:
            return
        if now - self._switched_at > _SOON * self._backoff * limits.patience_s:
            self._backoff = 1
        elif direction != self._last_direction:
            self._backoff = min(2 * self._backoff, _MOST_BACKOFF)
        self._last_direction, self._switched_at = direction, now
        donors = decodes if change > 0 else prefills
        self.leaving = tuple(worker.engine_id for worker in donors[-abs(change) :])

    def _wanted(self, limits: RoleLimits, current: int, total: int) -> tuple[int, float]:
        """Returns the best number of prefill workers, and how long it must have been better."""

        def loads(prefills: int) -> tuple[float, float]:
            return self._prefill_demand / prefills, self._decode_demand / (total - prefills)

        def is_allowed(prefills: int) -> bool:
            donor_load = loads(prefills)[1 if prefills > current else 0]
            return prefills == current or donor_load <= _DONOR_LOAD

        least = max(total - (limits.most_decode or total), 1)
        most = min(limits.most_prefill or total, total - 1)
        counts = range(min(least, current), max(most, current) + 1)
        best = min(filter(is_allowed, counts), key=lambda prefills: max(loads(prefills)))
        if max(loads(current)) > max(_HIGH_LOAD, _LEAST_GAIN * max(loads(best))):
            patience = _OVERLOADED if max(loads(current)) > 1 else 1
            is_reversal = (best - current) * self._last_direction < 0
            return best, self._backoff if is_reversal and self._backoff > 1 else patience
        if limits.planned_prefill in counts and max(loads(limits.planned_prefill)) < _CALM_LOAD:
            return limits.planned_prefill, max(_CALM, self._backoff)
        return current, 0.0


def _with_step_times(filled: float, workers: list[Headroom]) -> float:
    """Turns the share of the decode workers' rows or blocks that is taken into their load."""
    filled = max(filled, statistics.fmean(min(each.gap_load, _MOST_GAP_LOAD) for each in workers))
    if filled >= 1:
        return filled
    # Fuller workers take longer steps, so their answers stay longer. This is the share that they
    # make now of the tokens that they could make when full.
    return 1 - (1 - filled) / statistics.fmean(each.lone_steps for each in workers)
