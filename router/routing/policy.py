"""Which of the workers that have room get the next request."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

from router.config import RoutingSettings
from router.dispatch.request import Request
from router.routing.candidates import Routes
from router.routing.latency_model import LatencyModel
from router.routing.prefix_index import Naming, Prefix
from router.routing.worker_state import WorkerState

# Predictions that differ by less than this share of the prompt's own time count as equal.
# Otherwise a shared first block, or noise in the timings, would send every new prompt to one
# worker, and leave the others' caches empty.
_TOLERANCE = 0.1
_TRANSFER_WEIGHT = 2  # A token to send counts as this many tokens of a decode worker's load.
_NEARLY_ALL = 0.75
_USUAL_ANSWER_TOKENS = 128


class RoundRobin:
    """The worker that has waited longest for a request."""

    def __init__(self, settings: RoutingSettings, pace: LatencyModel, naming: Naming) -> None:
        self._settings, self._pace, self._naming = settings, pace, naming
        self._picks = 0
        self._last_pick: dict[str, int] = {}

    def choose(self, request: Request, routes: Routes, now: float) -> list[WorkerState]:
        """One worker, or a prefill and a decode worker. The request is then placed there."""
        last = self._pick(routes.lasts, self._burden)
        return [self._pick(routes.sources(last), self._burden), last] if routes.firsts else [last]

    def _burden(self, load: WorkerState) -> float:
        return 0

    def _pick(
        self, loads: Sequence[WorkerState], burden: Callable[[WorkerState], float]
    ) -> WorkerState:
        choice = min(loads, key=lambda load: (burden(load), self._last_pick.get(load.engine_id, 0)))
        self._picks += 1
        self._last_pick[choice.engine_id] = self._picks
        return choice


class LeastLoaded(RoundRobin):
    """The worker whose requests hold the fewest blocks."""

    def _burden(self, load: WorkerState) -> float:
        return load.blocks


class CacheAware(RoundRobin):
    """The prompt goes where its first token is expected soonest."""

    def choose(self, request: Request, routes: Routes, now: float) -> list[WorkerState]:
        prefix = Prefix(request, self._naming)
        if not routes.firsts:
            return [self._soonest(request, prefix, routes.lasts, now)]
        last = self._lightest(prefix, routes.lasts)
        if self._finishes_prefill(request, prefix, last, now):
            return [last]
        return [self._soonest(request, prefix, routes.sources(last), now), last]

    def _lightest(self, prefix: Prefix, loads: list[WorkerState]) -> WorkerState:
        burdens, least = {}, math.inf
        for load in loads:
            held_tokens = load.blocks * load.capacity.block_size
            if prefix.may_hold(load, (held_tokens - least) / _TRANSFER_WEIGHT):
                burdens[load] = held_tokens - _TRANSFER_WEIGHT * prefix.expected_tokens(load)
                least = min(least, burdens[load])
        return self._pick([*burdens], burdens.__getitem__)

    def _soonest(
        self, request: Request, prefix: Prefix, loads: list[WorkerState], now: float
    ) -> WorkerState:
        pace, tokens = self._pace, request.tokens
        # Where the worker also decodes, each of its rows will slow every token of the answer.
        row_s = pace.decode.token_s * min(request.record.params.max_tokens, _USUAL_ANSWER_TOKENS)
        bids, best_s, leeway_s = [], math.inf, 0.0
        for load in loads:
            if not prefix.may_hold(
                load, tokens - pace.most_tokens(load, best_s * (1 + _TOLERANCE))
            ):
                continue
            uncached = tokens - prefix.expected_tokens(load)
            own_s = pace.prefill_s(load, uncached)
            others_s = row_s * load.requests if load.decodes else 0
            if load.backlog.prompts:
                # Without blocks of its own, it passes no other prompt.
                rank_s = own_s if load.has_blocks(tokens) else math.inf
                others_s += load.backlog.wait_s(now, rank_s, pace.prefill(load.chunk_tokens))
            bids.append((own_s + others_s, own_s, uncached, load))
            if own_s + others_s < best_s:
                best_s, leeway_s = own_s + others_s, _TOLERANCE * own_s
        close = {bid[3]: bid for bid in bids if bid[0] <= best_s + leeway_s}
        choice = self._pick([*close], lambda c: c.blocks if c.decodes else c.given_tokens)
        _, own_s, uncached, _ = close[choice]
        choice.backlog.add(request.key.request_id, own_s, prefix.keys(choice), now)
        choice.given_tokens += uncached
        return choice

    def _finishes_prefill(
        self, request: Request, prefix: Prefix, load: WorkerState, now: float
    ) -> bool:
        """Whether a decode worker computes the rest of a prompt, and delays its answers for it."""
        pace, family = self._pace, request.family
        # A scout has to leave the prompt with a prefill worker, for the choices that follow it.
        if request.only or (family and family.scout is request):
            return False
        if not (pace.prefill.is_measured and pace.decode.is_measured):
            return False
        least = _NEARLY_ALL * request.tokens
        if not prefix.may_hold(load, least) or (held := prefix.certain_tokens(load)) < least:
            return False
        rows, uncached = max(load.requests, 1), request.tokens - held
        step_s = pace.decode(rows)
        cost_s = max(
            pace.prefill_s(load, rows + uncached) - step_s, pace.prefill.token_s * uncached
        )
        # Those that it has yet to compute may share the step.
        if load.backlog.total_s + cost_s >= self._settings.local_prefill_steps * step_s:
            return False
        load.backlog.add(request.key.request_id, cost_s, [], now)
        return True


POLICIES: Mapping[str, type[RoundRobin]] = MappingProxyType(
    {"cache_aware": CacheAware, "least_loaded": LeastLoaded, "round_robin": RoundRobin}
)
