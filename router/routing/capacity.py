"""Forecasts the demand, and works out how many workers hold the `slo` at that demand."""

import math

from engine.protocol.messages import Role
from router.routing.demand import Demand
from router.routing.registry import WorkerRegistry

# Workers are planned to have at most these loads. Decode's rows swing more than its load does,
# because answers stay longer in a fuller batch.
_PREFILL_LOAD, _DECODE_LOAD = 0.9, 0.8
_LATE_SHARE = 0.03  # This share of the prompts may be expected to miss `slo.ttft`.
# A prompt may always wait this many times its own prefill. A tighter limit is missed because the
# prompt itself is slow, which further workers do not change.
_LEAST_WAIT = 2
_MOST_RISE = 1.1  # A forecast exceeds the average by more only if the demand already does.
_LEAST_PROMPT_SHARE = 1 / 3  # The gap limit always leaves a lone answer's step this much room.


class _Trend:
    """A quick and a slow average. Under a steady rise, each lags by its own smoothing time."""

    def __init__(self) -> None:
        self.average = self.forecast = self._slow = 0.0

    def add(self, value: float, elapsed_s: float, smoothing_s: float, ahead_s: float) -> None:
        lag_s = max(3 * smoothing_s, 2 * ahead_s)
        self.average += (1 - math.exp(-elapsed_s / smoothing_s)) * (value - self.average)
        self._slow += (1 - math.exp(-elapsed_s / (smoothing_s + lag_s))) * (value - self._slow)
        rise = max(self.average - self._slow, 0) / lag_s * (smoothing_s + ahead_s)
        self.forecast = max(min(self.average + rise, max(_MOST_RISE * self.average, value)), 0)


class CapacityModel:
    """Its workers are attention groups, as those of `Demand` are."""

    def __init__(self, registry: WorkerRegistry, demand: Demand, ttft_s: float | None) -> None:
        self._registry, self._demand, self.ttft_s = registry, demand, ttft_s
        self._prompts, self._prefill = _Trend(), _Trend()
        self._decode, self._decode_room = _Trend(), _Trend()

    def follow(self, elapsed_s: float, smoothing_s: float, ahead_s: float) -> None:
        """Forecasts the demand of `ahead_s` from now, when a worker that starts now would serve."""
        demand = self._demand
        for trend, value in (
            (self._prompts, demand.prompts_per_s),
            (self._prefill, demand.prefill),
            (self._decode, demand.decode),
            (self._decode_room, demand.decode_room),
        ):
            trend.add(value, elapsed_s, smoothing_s, ahead_s)

    def workers(self, is_colocated: bool, margin: float = 1.0) -> dict[Role, int]:
        """Returns the workers that `margin` times the forecast demand needs."""
        prefill, decode = margin * self._prefill.forecast, margin * self._decode.forecast
        prompts_per_s = self._prompts.average
        prompt_s = self._prefill.average / prompts_per_s if prompts_per_s > 0 else 0
        if is_colocated:
            share = self._prompt_share()
            both = workers_for_queue(prefill / share + decode, prompt_s / share, self.ttft_s)
            return {"prefill": 0, "decode": max(both, _at_load(prefill + decode, _DECODE_LOAD))}
        return {
            "prefill": workers_for_queue(prefill, prompt_s, self.ttft_s),
            "decode": _at_load(decode, _DECODE_LOAD),
        }

    def decode_workers_for_room(self) -> int:
        """Returns how many the answers need for their rows and blocks alone."""
        return _at_load(self._decode_room.forecast, _DECODE_LOAD)

    def _prompt_share(self) -> float:
        """Returns the share of a step within the gap limit that is not the step's fixed time."""
        limit_s = max(
            (each.headroom.gap_limit_s for each in self._registry.workers.values()), default=0
        )
        fixed_s = self._registry.latency.decode.model.fixed_s
        return max(1 - fixed_s / limit_s, _LEAST_PROMPT_SHARE) if limit_s else 1.0


def workers_for_queue(busy: float, prompt_s: float, ttft_s: float | None) -> int:
    """Returns the fewest workers at which few prompts wait too long, as in an M/M/c queue.

    The prompts take `prompt_s` each, and keep `busy` workers busy.
    """
    workers = _at_load(busy, _PREFILL_LOAD)
    if not ttft_s or prompt_s <= 0:
        return workers
    patience = max(ttft_s / prompt_s - 1, _LEAST_WAIT)
    while _waiting_share(workers, busy) * math.exp((busy - workers) * patience) > _LATE_SHARE:
        workers += 1
    return workers


def _waiting_share(workers: int, busy: float) -> float:
    """Returns the share of arrivals that find no worker free, by Erlang's C formula."""
    blocked = 1.0
    for count in range(1, workers + 1):
        blocked = busy * blocked / (count + busy * blocked)
    return blocked / (1 - busy / workers * (1 - blocked))


def _at_load(busy: float, load: float) -> int:
    return max(math.ceil(busy / load), 1)
