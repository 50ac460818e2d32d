"""The whole cluster's Prometheus metrics: requests as the router saw them, and workers' reports."""

import bisect
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from engine.messages import Report
from router.dispatcher import Dispatcher
from router.settings import RouterSettings

_SECONDS = tuple(round(m * 10.0**e, 4) for e in range(-3, 3) for m in (1, 1.5, 2.5, 4, 6))
_TOKENS = tuple(m * 10**e for e in range(6) for m in (1, 2, 5))


class Metrics:
    """The `vllm:` names describe the cluster as one server, so that vLLM's dashboards work."""

    def __init__(self, settings: RouterSettings, dispatcher: Dispatcher) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(_WorkerCollector(settings, dispatcher))
        model, label = settings.model_names[0], ["model_name"]

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(f"vllm:{name}", text, label, registry=registry).labels(model).set_function(read)

        def counter(name: str, text: str) -> Counter:
            return Counter(name, text, label, registry=registry).labels(model)

        def histogram(name: str, text: str) -> _Histogram:
            buckets = _TOKENS if name.endswith("_tokens") else _SECONDS
            registry.register(made := _Histogram(f"vllm:{name}", text, model, buckets))
            return made

        def cache_use() -> float:
            reports = dispatcher.roster.reports("decode")
            return sum(r.blocks_held for r in reports) / (
                sum(r.capacity.blocks for r in reports) or 1
            )

        gauge("num_requests_running", "Requests on a worker.", lambda: dispatcher.running)
        gauge("num_requests_waiting", "Requests in the queue.", lambda: dispatcher.queued)
        gauge("kv_cache_usage_perc", "The decode pool's use, from 0 to 1.", cache_use)
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached ones included.")
        self._generation_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self.tokens_since_scrape = 0  # Spares each token the counter's lock.
        finished = Counter(
            "vllm:request_success",
            "Requests finished.",
            [*label, "finished_reason"],
            registry=registry,
        )
        self.outcomes = {
            "stop": finished.labels(model, "stop"),
            "length": finished.labels(model, "length"),
            "abort": counter("kvbaton_requests_aborted", "Requests whose client hung up."),
            "error": counter(
                "kvbaton_requests_failed", "Admitted requests that ended in an error."
            ),
        }
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to first token.")
        self.gap = histogram("inter_token_latency_seconds", "Between two tokens of a request.")
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to last token.")
        self.mean_gap = histogram("request_time_per_output_token_seconds", "A request's mean gap.")
        self.queue_time = histogram("request_queue_time_seconds", "From arrival to dispatch.")
        self.prefill_time = histogram(
            "request_prefill_time_seconds", "From dispatch to first token."
        )
        self.decode_time = histogram("request_decode_time_seconds", "From first token to last.")
        self.prompt_size = histogram("request_prompt_tokens", "A request's prompt tokens.")
        self.output_size = histogram("request_generation_tokens", "A request's generated tokens.")
        self.longest_choice = histogram("request_max_num_generation_tokens", "Its longest choice.")

    def timer(self) -> "RequestTimer":
        return RequestTimer(self)

    def render(self) -> bytes:
        self._generation_tokens.inc(self.tokens_since_scrape)
        self.tokens_since_scrape = 0
        return generate_latest(self._registry)


class RequestTimer:
    __slots__ = ("_arrived", "_first", "_last", "_metrics", "_prompt_tokens", "_started", "_tokens")

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._arrived = self._started = self._first = self._last = time.monotonic()
        self._prompt_tokens = self._tokens = 0

    def started(self) -> None:
        self._started = time.monotonic()
        self._metrics.queue_time.observe(self._started - self._arrived)

    def token(self, prompt_tokens: int) -> None:
        metrics, now = self._metrics, time.monotonic()
        if self._tokens:
            metrics.gap.observe(now - self._last)
        else:
            self._first, self._prompt_tokens = now, prompt_tokens
            metrics.first_token.observe(now - self._arrived)
            metrics.prefill_time.observe(now - self._started)
            metrics.prompt_tokens.inc(prompt_tokens)
        metrics.tokens_since_scrape += 1
        self._tokens += 1
        self._last = now

    def end(self, outcome: str) -> str:
        """Returns a summary for the log."""
        metrics, decode_s = self._metrics, self._last - self._first
        metrics.outcomes[outcome].inc()
        if outcome in ("stop", "length"):
            metrics.latency.observe(self._last - self._arrived)
            metrics.decode_time.observe(decode_s)
            metrics.prompt_size.observe(self._prompt_tokens)
            metrics.output_size.observe(self._tokens)
            metrics.longest_choice.observe(self._tokens)
            if self._tokens > 1:
                metrics.mean_gap.observe(decode_s / (self._tokens - 1))
        summary = f"{outcome}, {self._tokens} tokens in {time.monotonic() - self._arrived:.3f} s"
        if not self._tokens:
            return summary
        return (
            f"{summary} (queue {self._started - self._arrived:.3f} s, first token"
            f" {self._first - self._started:.3f} s, the rest {decode_s:.3f} s)"
        )


class _Histogram(Collector):
    """For one thread. The library's own takes two locks and a linear search for each value."""

    def __init__(self, name: str, text: str, model: str, bounds: Sequence[float]) -> None:
        # It stays empty, and supplies the samples' names and labels.
        self._blank = Histogram(name, text, ["model_name"], registry=None, buckets=bounds)
        self._blank.labels(model)
        self._bounds = [float(bound) for bound in bounds]
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[Metric]:
        [family] = self._blank.collect()
        values: dict[str, Iterator[float]] = {
            f"{family.name}_bucket": itertools.accumulate(self._counts),
            f"{family.name}_count": iter([sum(self._counts)]),
            f"{family.name}_sum": iter([self._sum]),
        }
        family.samples = [
            sample._replace(value=next(values[sample.name])) if sample.name in values else sample
            for sample in family.samples
        ]
        yield family


class _WorkerCollector(Collector):
    def __init__(self, settings: RouterSettings, dispatcher: Dispatcher) -> None:
        self._settings = settings
        self._dispatcher = dispatcher

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for worker in self._dispatcher.roster.entries.values():
            report = self._dispatcher.roster.alive.get(worker.engine_id)
            samples = self._samples(report, worker.role) if report else []
            samples.append(("worker_up", "1 while the worker answers.", {}, int(bool(report))))
            for short_name, text, extra, value in samples:
                name = f"kvbaton_{short_name}"
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                labels = {"engine_id": worker.engine_id, "role": worker.role, **extra}
                families.setdefault(name, kind(name, text)).add_sample(name, labels, value)
        yield from families.values()

    def _samples(self, report: Report, role: str) -> list[tuple[str, str, dict[str, str], int]]:
        counts, via = report.counters, {"transport": self._settings.transport}
        samples = [
            ("kv_blocks", "The pool's size.", {}, report.capacity.blocks),
            ("kv_blocks_held", "Blocks held by live requests.", {}, report.blocks_held),
            ("kv_transfers_open", "Handoffs under way.", {}, report.transfers_open),
            ("kv_transfer_failures_total", "Failed handoffs.", via, counts.transfer_failures),
            ("prefill_tokens_total", "Prompt tokens computed.", {}, counts.prefill_tokens),
            (
                "prefix_hit_tokens_total",
                "Cache hits.",
                {"source": "local"},
                counts.prefix_hit_tokens,
            ),
            ("rejected_messages_total", "Malformed messages.", {}, counts.rejected_messages),
        ]
        if role == "decode":
            steps = "Steps of decode rows alone."
            samples += [
                ("kv_transfer_bytes_total", "KV bytes landed.", via, counts.transfer_bytes),
                ("decode_steps_total", steps, {"mode": "graph"}, counts.graph_steps),
                ("decode_steps_total", steps, {"mode": "eager"}, counts.eager_steps),
                (
                    "decode_graphs",
                    "Captured graphs. With 0, every step is eager.",
                    {},
                    report.graphs,
                ),
                (
                    "decode_padding_rows_total",
                    "Rows that filled a bucket.",
                    {},
                    counts.padding_rows,
                ),
                (
                    "preemptions_total",
                    "Requests returned for lack of room.",
                    {},
                    counts.preemptions,
                ),
            ]
        return samples
