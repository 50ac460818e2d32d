"""The cluster's Prometheus registry, which the dispatcher keeps."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.config import ClusterView, RouterSettings
from router.dispatch.actions import Cause
from router.monitor.autoscale import autoscale_families
from router.monitor.control_plane import control_plane_families
from router.monitor.histogram import histogram_family
from router.monitor.stats import RequestStats
from router.monitor.tenants import tenant_families
from router.monitor.workers import WorkerCollector
from router.routing.registry import WorkerRegistry
from router.workers.client import WorkerClient

# Prometheus sees no increase in a series that first appears with 1, so these statuses start at 0.
_REFUSALS = (400, 429, 503)


def decode_cache_use(registry: WorkerRegistry) -> float:
    reports = registry.reports("decode")
    return sum(r.blocks_held for r in reports) / (sum(r.capacity.blocks for r in reports) or 1)


class Metrics(Collector):
    """The `vllm:` names describe the cluster as one server, so that vLLM's dashboards work."""

    def __init__(self, settings: RouterSettings, workers: WorkerClient) -> None:
        self.settings, self._workers, self._dispatcher = settings, workers, workers.dispatcher
        self.stats = RequestStats()
        self.cluster = ClusterView([])
        self.certificate_expiries: dict[str, float | None] = {}  # Each router has its own.
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        dispatcher, stats, model = self._dispatcher, self.stats, self.settings.model.names[0]
        totals, cache_use = stats.totals(), decode_cache_use(dispatcher.registry)
        outcomes, is_ready = totals.outcomes, not self._workers.unready_reason()
        switches, loads = dispatcher.registry.role_switches, dispatcher.roles.loads
        for name, text, value in (
            ("vllm:num_requests_running", "Choices that a worker has begun.", dispatcher.running),
            ("vllm:num_requests_waiting", "Choices that wait.", dispatcher.queued),
            ("vllm:kv_cache_usage_perc", "Decode's block use, from 0 to 1.", cache_use),
            ("vllm:prompt_tokens_total", "Prompt tokens, cached too.", totals.prompt_tokens),
            ("vllm:generation_tokens_total", "Tokens generated.", totals.generation_tokens),
            ("vllm:prefix_cache_queries_total", "Prompt tokens looked up.", totals.prompt_tokens),
            ("vllm:prefix_cache_hits_total", "Prompt tokens not computed.", totals.cached_tokens),
            ("vllm:num_preemptions_total", "Preempted choices.", stats.resumes["preempted"]),
            ("kvbaton_requests_aborted_total", "Requests whose client hung up.", outcomes["abort"]),
            ("kvbaton_requests_failed_total", "Admitted requests that failed.", outcomes["error"]),
            ("kvbaton_ready", "1 while /ready gives 200.", is_ready),
            ("kvbaton_role_switches_total", "Workers that changed their role.", switches),
            *self._optional(),
        ):
            yield self._metric(name, text, None, {"": value})
        finished = {reason: outcomes[reason] for reason in ("stop", "length")}
        refused = {str(status): stats.refusals[status] for status in (*_REFUSALS, *stats.refusals)}
        resumed = {cause: stats.resumes[cause] for cause in get_args(Cause)}
        for name, text, label, values in (
            ("vllm:request_success_total", "Requests finished.", "finished_reason", finished),
            ("kvbaton_requests_refused_total", "Requests not admitted.", "status", refused),
            ("kvbaton_requests_resumed_total", "Choices sent back to the queue.", "cause", resumed),
            ("kvbaton_role_load", "A role's demand, per worker that it has.", "role", loads),
        ):
            yield self._metric(name, text, label, values)
        for family in (
            *autoscale_families(dispatcher.autoscaler),
            *control_plane_families(self.cluster),
        ):
            yield self._metric(*family)
        yield self._cache_config()
        transport = self.settings.transport
        yield from WorkerCollector(transport, dispatcher.registry, dispatcher.link_health).collect()
        yield from tenant_families(model, stats, dispatcher)
        for name, text, histogram in stats.histograms:
            yield histogram_family(name, text, [({"model_name": model}, histogram)])

    def _optional(self) -> Iterator[tuple[str, str, float]]:
        """Yields the metrics of the features that not every cluster has."""
        if expiries := list(filter(None, self.certificate_expiries.values())):
            text = "The Unix time at which the first certificate in use expires."
            yield "kvbaton_tls_certificate_expiry_timestamp_seconds", text, min(expiries)
        if self.settings.collector:
            text = "Batches of spans that the collector did not take."
            yield "kvbaton_trace_export_failures_total", text, self.stats.trace_failures

    def _cache_config(self) -> Metric:
        """Gateways multiply two of its labels to learn the cache's size."""
        capacities = [report.capacity for report in self._dispatcher.registry.reports("decode")]
        metric = GaugeMetricFamily(
            "vllm:cache_config_info", "The decode workers' caches, together."
        )
        if capacities:
            labels = {
                "model_name": self.settings.model.names[0],
                "block_size": capacities[0].block_size,
                "num_gpu_blocks": sum(capacity.blocks for capacity in capacities),
                "cache_dtype": self.settings.model.kv_cache_dtype,
                "enable_prefix_caching": any(
                    worker.cached is not None
                    for worker in self._dispatcher.registry.workers.values()
                ),
            }
            metric.add_sample(metric.name, {key: str(value) for key, value in labels.items()}, 1)
        return metric

    def _metric(
        self, name: str, text: str, label: str | None, values: Mapping[str, float]
    ) -> Metric:
        metric = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, text)
        for key, value in values.items():
            labels = {"model_name": self.settings.model.names[0]} | ({label: key} if label else {})
            metric.add_sample(name, labels, float(value))
        return metric
