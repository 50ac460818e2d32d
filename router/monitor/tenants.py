"""Each tenant's metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from router.dispatch.dispatcher import Dispatcher
from router.monitor.histogram import histogram_family
from router.monitor.stats import RequestStats

OUTCOMES = ("stop", "length", "abort", "error")
_REASONS = ("tenant_requests_limit", "tenant_tokens_limit", "overloaded", "other")

_Row = tuple[str, str, dict[str, str], float]  # It has a name, a text, more labels and a value.


def tenant_families(model: str, stats: RequestStats, dispatcher: Dispatcher) -> Iterator[Metric]:
    metrics: dict[str, Metric] = {}
    first_tokens = []
    # A tenant's series start at 0, or Prometheus would miss their first increase.
    for tenant in dict.fromkeys((*dispatcher.tenants.names, *stats.tenants)):
        own = {"model_name": model, "tenant": tenant}
        first_tokens.append((own, stats.tenants[tenant].first_token))
        for suffix, text, labels, value in _rows(stats, dispatcher, tenant):
            if (name := f"kvbaton_tenant_{suffix}") not in metrics:
                family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                metrics[name] = family(name, text)
            metrics[name].add_sample(name, own | labels, float(value))
    yield from metrics.values()
    name = "kvbaton_tenant_time_to_first_token_seconds"
    yield histogram_family(name, "From arrival to first token.", first_tokens)


def _rows(stats: RequestStats, dispatcher: Dispatcher, tenant: str) -> Iterator[_Row]:
    usage, account = stats.tenants[tenant], dispatcher.accounts[tenant]
    limits, tokens = dispatcher.tenants.limits(tenant), usage.generation_tokens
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
    for outcome in OUTCOMES:
        count = usage.outcomes[outcome]
        yield "requests_total", "Admitted requests that ended.", {"outcome": outcome}, count
    for reason in _REASONS:
        count = usage.refusals[reason]
        yield "requests_refused_total", "Requests not admitted.", {"reason": reason}, count
