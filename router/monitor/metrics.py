"""The cluster's Prometheus registry, and the metrics that count and time requests."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.config import RouterSettings
from router.dispatch.actions import Cause
from router.dispatch.dispatcher import Dispatcher
from router.errors import ApiError, TenantLimitError
from router.monitor.autoscale import autoscale_families
from router.monitor.histogram import Histogram
from router.monitor.tenants import OUTCOMES, TenantMetrics
from router.monitor.timeline import RequestTimeline
from router.monitor.workers import WorkerCollector
from router.routing.registry import WorkerRegistry

_SECONDS = tuple(round(m * 10.0**e, 4) for e in range(-3, 3) for m in (1, 1.5, 2.5, 4, 6))
_TOKENS = tuple(m * 10**e for e in range(7) for m in (1, 2, 5))
# Alerts that were written for vLLM name its bounds, so a histogram has those as well.
_VLLM_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)  # fmt: skip
_VLLM_GAP = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)  # fmt: skip
_VLLM_REQUEST = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)  # fmt: skip
_RECENT_REQUESTS = 50
# Prometheus sees no increase in a series that first appears with 1, so these statuses start at 0.
_REFUSALS = (400, 429, 503)


def decode_cache_use(registry: WorkerRegistry) -> float:
    reports = registry.reports("decode")
    return sum(r.blocks_held for r in reports) / (sum(r.capacity.blocks for r in reports) or 1)


class Metrics(Collector):
    """The `vllm:` names describe the cluster as one server, so that vLLM's dashboards work."""

    def __init__(
        self, settings: RouterSettings, dispatcher: Dispatcher, is_ready: Callable[[], bool]
    ) -> None:
        self._settings, self._dispatcher, self._is_ready = settings, dispatcher, is_ready
        self.prompt_tokens = self.cached_tokens = self.generation_tokens = 0
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.resumes: dict[Cause, int] = dict.fromkeys(get_args(Cause), 0)
        self.refusals = dict.fromkeys(_REFUSALS, 0)  # The keys are HTTP statuses.
        self.recent: defaultdict[str, deque[RequestTimeline]] = defaultdict(  # By tenant.
            lambda: deque(maxlen=_RECENT_REQUESTS)
        )
        self.tenants = TenantMetrics(settings.model.names[0], dispatcher)
        self._optional: list[tuple[str, str, Callable[[], float]]] = []
        self._registry = CollectorRegistry()
        self._registry.register(self)
        workers = WorkerCollector(settings.transport, dispatcher.registry, dispatcher.link_health)
        self._registry.register(workers)
        self._registry.register(self.tenants)

        def histogram(
            name: str, text: str, vllm: Sequence[float] = _VLLM_REQUEST, prefix: str = "vllm:"
        ) -> Histogram:
            bounds = _TOKENS if name.endswith("_tokens") else sorted({*_SECONDS, *vllm})
            made = Histogram(prefix + name, text, settings.model.names[0], bounds)
            self._registry.register(made)
            return made

        self.first_token = histogram(
            "time_to_first_token_seconds", "From arrival to first token.", _VLLM_FIRST_TOKEN
        )
        self.gap = histogram(
            "inter_token_latency_seconds", "Between two tokens of a choice.", _VLLM_GAP
        )
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to last token.")
        self.mean_gap = histogram(
            "request_time_per_output_token_seconds", "A request's mean gap.", _VLLM_GAP
        )
        self.queue_time = histogram("request_queue_time_seconds", "All waits for a worker.")
        self.inference_time = histogram("request_inference_time_seconds", "All but those waits.")
        self.prefill_time = histogram(
            "request_prefill_time_seconds", "From the first step to first token."
        )
        self.transfer_time = histogram(
            "request_transfer_time_seconds", "From first token to the KV's landing.", (), "kvbaton_"
        )
        self.decode_time = histogram("request_decode_time_seconds", "From first token to last.")
        self.prompt_size = histogram("request_prompt_tokens", "A request's prompt tokens.")
        self.output_size = histogram("request_generation_tokens", "A request's generated tokens.")
        self.longest_choice = histogram("request_max_num_generation_tokens", "Its longest choice.")

    @contextlib.contextmanager
    def counting_refusals(self, tenant: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self.tenants.usage[tenant].count_refusal(error)
            # A tenant's own limit says nothing about the cluster, so it is no sign of overload.
            if not isinstance(error, TenantLimitError):
                self.refusals[error.status] = self.refusals.get(error.status, 0) + 1
            raise

    def add(self, name: str, text: str, read: Callable[[], float]) -> None:
        """Adds the metric of a feature that not every cluster has."""
        self._optional.append((name, text, read))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        dispatcher, outcomes = self._dispatcher, self.outcomes
        cache_use = decode_cache_use(dispatcher.registry)
        switches, loads = dispatcher.registry.role_switches, dispatcher.roles.loads
        for name, text, value in (
            ("vllm:num_requests_running", "Choices that a worker has begun.", dispatcher.running),
            ("vllm:num_requests_waiting", "Choices that wait.", dispatcher.queued),
            ("vllm:kv_cache_usage_perc", "Decode's block use, from 0 to 1.", cache_use),
            ("vllm:prompt_tokens_total", "Prompt tokens, cached ones too.", self.prompt_tokens),
            ("vllm:generation_tokens_total", "Tokens generated.", self.generation_tokens),
            ("vllm:prefix_cache_queries_total", "Prompt tokens looked up.", self.prompt_tokens),
            ("vllm:prefix_cache_hits_total", "Prompt tokens not computed.", self.cached_tokens),
            ("vllm:num_preemptions_total", "Preempted choices.", self.resumes["preempted"]),
            ("kvbaton_requests_aborted_total", "Requests whose client hung up.", outcomes["abort"]),
            ("kvbaton_requests_failed_total", "Admitted requests that failed.", outcomes["error"]),
            ("kvbaton_ready", "1 while /ready gives 200.", self._is_ready()),
            ("kvbaton_router_restarts_total", "The router's restarts.", 0),
            ("kvbaton_role_switches_total", "Workers that changed their role.", switches),
            *((name, text, read()) for name, text, read in self._optional),
        ):
            yield self._metric(name, text, None, {"": value})
        finished = {reason: outcomes[reason] for reason in ("stop", "length")}
        refused = {str(status): count for status, count in self.refusals.items()}
        resumed = {str(cause): count for cause, count in self.resumes.items()}
        for name, text, label, values in (
            ("vllm:request_success_total", "Requests finished.", "finished_reason", finished),
            ("kvbaton_requests_refused_total", "Requests not admitted.", "status", refused),
            ("kvbaton_requests_resumed_total", "Choices sent back to the queue.", "cause", resumed),
            ("kvbaton_role_load", "A role's demand, per worker that it has.", "role", loads),
        ):
            yield self._metric(name, text, label, values)
        for family in autoscale_families(dispatcher.autoscaler):
            yield self._metric(*family)
        yield self._cache_config()

    def _cache_config(self) -> Metric:
        """Gateways multiply two of its labels to learn the cache's size."""
        capacities = [report.capacity for report in self._dispatcher.registry.reports("decode")]
        metric = GaugeMetricFamily(
            "vllm:cache_config_info", "The decode workers' caches, together."
        )
        if capacities:
            labels = {
                "model_name": self._settings.model.names[0],
                "block_size": capacities[0].block_size,
                "num_gpu_blocks": sum(capacity.blocks for capacity in capacities),
                "cache_dtype": self._settings.model.kv_cache_dtype,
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
            labels = {"model_name": self._settings.model.names[0]} | ({label: key} if label else {})
            metric.add_sample(name, labels, float(value))
        return metric
