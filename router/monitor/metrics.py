"""The cluster's Prometheus registry, and the metrics that count and time requests."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from router.config import RouterSettings
from router.dispatch.actions import Cause
from router.dispatch.dispatcher import Dispatcher
from router.errors import ApiError
from router.monitor.histogram import Histogram
from router.monitor.timeline import RequestTimeline
from router.monitor.workers import WorkerCollector
from router.routing.registry import WorkerRegistry

_SECONDS = tuple(round(m * 10.0**e, 4) for e in range(-3, 3) for m in (1, 1.5, 2.5, 4, 6))
_TOKENS = tuple(m * 10**e for e in range(6) for m in (1, 2, 5))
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
        self.outcomes = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.resumes: dict[Cause, int] = dict.fromkeys(get_args(Cause), 0)
        self.refusals = dict.fromkeys(_REFUSALS, 0)  # The keys are HTTP statuses.
        self.recent: deque[RequestTimeline] = deque(maxlen=_RECENT_REQUESTS)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        workers = WorkerCollector(settings.transport, dispatcher.registry, dispatcher.link_health)
        self._registry.register(workers)

        def histogram(name: str, text: str, prefix: str = "vllm:") -> Histogram:
            bounds = _TOKENS if name.endswith("_tokens") else _SECONDS
            made = Histogram(prefix + name, text, settings.model_names[0], bounds)
            self._registry.register(made)
            return made

        self.first_token = histogram("time_to_first_token_seconds", "From arrival to first token.")
        self.gap = histogram("inter_token_latency_seconds", "Between two tokens of a choice.")
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to last token.")
        self.mean_gap = histogram("request_time_per_output_token_seconds", "A request's mean gap.")
        self.queue_time = histogram("request_queue_time_seconds", "From arrival to dispatch.")
        self.prefill_time = histogram(
            "request_prefill_time_seconds", "From dispatch to first token."
        )
        self.transfer_time = histogram(
            "request_transfer_time_seconds", "From first token to the KV's landing.", "kvbaton_"
        )
        self.decode_time = histogram("request_decode_time_seconds", "From first token to last.")
        self.prompt_size = histogram("request_prompt_tokens", "A request's prompt tokens.")
        self.output_size = histogram("request_generation_tokens", "A request's generated tokens.")
        self.longest_choice = histogram("request_max_num_generation_tokens", "Its longest choice.")

    @contextlib.contextmanager
    def counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            self.refusals[error.status] = self.refusals.get(error.status, 0) + 1
            raise

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        dispatcher, outcomes = self._dispatcher, self.outcomes
        cache_use = decode_cache_use(dispatcher.registry)
        for name, text, value in (
            ("vllm:num_requests_running", "Choices on a worker.", dispatcher.running),
            ("vllm:num_requests_waiting", "Choices in the queue.", dispatcher.queued),
            ("vllm:kv_cache_usage_perc", "Decode's block use, from 0 to 1.", cache_use),
            ("vllm:prompt_tokens_total", "Prompt tokens, cached ones too.", self.prompt_tokens),
            ("vllm:generation_tokens_total", "Tokens generated.", self.generation_tokens),
            ("vllm:prefix_cache_queries_total", "Prompt tokens looked up.", self.prompt_tokens),
            ("vllm:prefix_cache_hits_total", "Prompt tokens not computed.", self.cached_tokens),
            ("vllm:num_preemptions_total", "Preempted choices.", self.resumes["preempted"]),
            ("kvbaton_requests_aborted_total", "Requests whose client hung up.", outcomes["abort"]),
            ("kvbaton_requests_failed_total", "Admitted requests that failed.", outcomes["error"]),
            ("kvbaton_ready", "1 while /ready gives 200.", self._is_ready()),
            ("kvbaton_router_restarts_total", "The router's restarts.", self._settings.restarts),
        ):
            yield self._metric(name, text, None, {"": value})
        finished = {reason: outcomes[reason] for reason in ("stop", "length")}
        refused = {str(status): count for status, count in self.refusals.items()}
        resumed = {str(cause): count for cause, count in self.resumes.items()}
        for name, text, label, values in (
            ("vllm:request_success_total", "Requests finished.", "finished_reason", finished),
            ("kvbaton_requests_refused_total", "Requests not admitted.", "status", refused),
            ("kvbaton_requests_resumed_total", "Choices sent back to the queue.", "cause", resumed),
        ):
            yield self._metric(name, text, label, values)

    def _metric(
        self, name: str, text: str, label: str | None, values: Mapping[str, float]
    ) -> Metric:
        metric = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, text)
        for key, value in values.items():
            labels = {"model_name": self._settings.model_names[0]} | ({label: key} if label else {})
            metric.add_sample(name, labels, float(value))
        return metric
