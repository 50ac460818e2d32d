"""Each tenant's usage, and its metrics."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.dispatch.dispatcher import Dispatcher
from router.errors import ApiError, TenantLimitError

OUTCOMES = ("stop", "length", "abort", "error")
_REASONS = ("tenant_requests_limit", "tenant_tokens_limit", "overloaded", "other")
# Every tenant has a series for each bound, so these are fewer than the cluster's.
_FIRST_TOKEN_BOUNDS_S = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

_Row = tuple[str, str, dict[str, str], float]  # It has a name, a text, more labels and a value.


@dataclass(slots=True)
class TenantUsage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    resumes: int = 0
    outcomes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(OUTCOMES, 0))
    refusals: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_REASONS, 0))

    def count_refusal(self, error: ApiError) -> None:
        reason = "overloaded" if error.status == 429 else "other"
        self.refusals[str(error.code) if isinstance(error, TenantLimitError) else reason] += 1


class TenantMetrics(Collector):
    def __init__(self, model: str, dispatcher: Dispatcher) -> None:
        self._model, self._dispatcher = model, dispatcher
        self.usage: defaultdict[str, TenantUsage] = defaultdict(TenantUsage)
        self._first_token = prometheus_client.Histogram(
            "kvbaton_tenant_time_to_first_token_seconds",
            "From arrival to first token.",
            ["model_name", "tenant"],
            registry=None,
            buckets=_FIRST_TOKEN_BOUNDS_S,
        )

    def first_token(self, tenant: str) -> prometheus_client.Histogram:
        return self._first_token.labels(self._model, tenant)

    def collect(self) -> Iterator[Metric]:
        metrics: dict[str, Metric] = {}
        # A tenant's series start at 0, or Prometheus would miss their first increase.
        for tenant in dict.fromkeys((*self._dispatcher.tenants.names, *self.usage)):
            self.first_token(tenant)
            for suffix, text, labels, value in self._rows(tenant):
                if (name := f"kvbaton_tenant_{suffix}") not in metrics:
                    family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                    metrics[name] = family(name, text)
                own = {"model_name": self._model, "tenant": tenant}
                metrics[name].add_sample(name, own | labels, float(value))
        yield from metrics.values()
        yield from self._first_token.collect()

    def _rows(self, tenant: str) -> Iterator[_Row]:
        usage, account = self.usage[tenant], self._dispatcher.accounts[tenant]
        limits, tokens = self._dispatcher.tenants.limits(tenant), usage.generation_tokens
        for suffix, text, value in (
            ("tokens_total", "Prompt and generated tokens.", usage.prompt_tokens + tokens),
            ("prompt_tokens_total", "Prompt tokens, cached ones too.", usage.prompt_tokens),
            ("cached_tokens_total", "Prompt tokens not computed.", usage.cached_tokens),
            ("generation_tokens_total", "Tokens generated.", tokens),
            ("requests_resumed_total", "Choices sent back to the queue.", usage.resumes),
            ("concurrent_requests", "Requests admitted and not ended.", account.requests),
            ("queued_requests", "Requests with nothing on a worker.", len(account.queue.unserved)),
            ("weight", "Its weight.", limits.weight),
            ("max_concurrent_requests", "Its limit.", limits.max_concurrent_requests),
            ("token_rate_limit", "Its tokens_per_minute.", limits.tokens_per_minute),
        ):
            if value is not None:
                yield suffix, text, {}, value
        for outcome, count in usage.outcomes.items():
            yield "requests_total", "Admitted requests that ended.", {"outcome": outcome}, count
        for reason, count in usage.refusals.items():
            yield "requests_refused_total", "Requests not admitted.", {"reason": reason}, count
