"""Sends each request's spans to an OpenTelemetry collector.

The spans are made from a request's timeline once it has ended, so a token costs nothing. The SDK's
own thread sends them in batches, and drops them when its queue is full.
"""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from engine.protocol.messages import SamplingParams
from router.config import Collector
from router.errors import ApiError
from router.monitor.timeline import RequestTimeline, StageStart
from router.monitor.traces import Caller, Traces

_CLOSING_S = 2


class OtlpTraces(Traces):
    def __init__(self, collector: Collector, model: str, cluster_name: str) -> None:
        ours = Resource.create({SERVICE_NAME: "kvbaton", "kvbaton.cluster": cluster_name})
        # The operator's variables, such as OTEL_SERVICE_NAME, win.
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._exporter = _CountingExporter(_exporter(collector))
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer, self.model = self._provider.get_tracer("kvbaton.router"), model
        self._to_unix_ns = self._failures_taken = 0

    @contextlib.contextmanager
    def recording_refusals(self, caller: Caller, request_id: str, tenant: str) -> Iterator[None]:
        arrived_at = time.monotonic()
        try:
            yield
        except ApiError as error:
            span = self._start_request(caller, request_id, tenant, arrived_at)
            # The error's message is left out, since it could quote the request.
            span.set_attribute("http.response.status_code", error.status)
            _fail(span, error.code or str(error.status))
            span.end()
            raise

    def record(
        self, caller: Caller, timeline: RequestTimeline, params: SamplingParams, n: int
    ) -> None:
        arrival, *later = timeline.stages
        request = self._start_request(caller, timeline.request_id, timeline.tenant, arrival.at)
        if not request.is_recording():
            return
        request.set_attributes(_attributes(timeline, params, n))
        if timeline.outcome == "error":
            _fail(request, "error")
        self._start("preprocess", request, arrival.at).end(self._unix_ns(timeline.admitted_at))
        starts = [arrival._replace(at=timeline.admitted_at), *later]
        self._record_stages(request, starts, timeline.ended_at)
        request.end(self._unix_ns(timeline.ended_at))

    def take_failures(self) -> int:
        before, self._failures_taken = self._failures_taken, self._exporter.failures
        return self._failures_taken - before

    def close(self) -> None:
        # The SDK would wait for a dead collector much longer than the cluster takes to stop.
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_CLOSING_S)

    def _start_request(self, caller: Caller, request_id: str, tenant: str, at: float) -> trace.Span:
        # The clocks are compared once for each request, so that its spans meet exactly.
        self._to_unix_ns = time.time_ns() - time.monotonic_ns()
        attributes = {
            "gen_ai.request.id": request_id,
            "gen_ai.response.model": self.model,
            "kvbaton.tenant": tenant,
        }
        if caller.request_id:
            attributes["kvbaton.caller_id"] = caller.request_id
        parent = TraceContextTextMapPropagator().extract(caller.trace_headers, Context())
        return self._tracer.start_span(
            "llm_request", parent, trace.SpanKind.SERVER, attributes, start_time=self._unix_ns(at)
        )

    def _record_stages(
        self, request: trace.Span, starts: list[StageStart], ended_at: float
    ) -> None:
        """An attempt holds the stages from a placement to the next wait in the queue."""
        parent, attempts = request, 0
        for start, following in zip(starts, [*starts[1:], None], strict=True):
            if start.workers:
                parent, attempts = self._start("attempt", request, start.at), attempts + 1
                parent.set_attribute("kvbaton.attempt", attempts)
                parent.set_attribute("kvbaton.workers", start.workers)
            end_ns = self._unix_ns(following.at if following else ended_at)
            self._start(start.stage, parent, start.at).end(end_ns)
            if parent is not request and (not following or following.cause or following.workers):
                if following and following.cause:
                    parent.set_attribute("kvbaton.interrupted_by", following.cause)
                parent.end(end_ns)
                parent = request

    def _start(self, name: str, parent: trace.Span, at: float) -> trace.Span:
        context = trace.set_span_in_context(parent, Context())
        return self._tracer.start_span(name, context, start_time=self._unix_ns(at))

    def _unix_ns(self, monotonic_s: float) -> int:
        return self._to_unix_ns + round(monotonic_s * 1e9)


def _attributes(timeline: RequestTimeline, params: SamplingParams, n: int) -> dict[str, Any]:
    """The `gen_ai` names are vLLM's, and times are in seconds."""
    e2e_s = timeline.ended_at - timeline.stages[0].at
    attributes = {
        "gen_ai.response.model": timeline.model,
        "gen_ai.request.max_tokens": params.max_tokens,
        "gen_ai.request.temperature": params.temperature,
        "gen_ai.request.top_p": params.top_p,
        "gen_ai.request.n": n,
        "gen_ai.usage.prompt_tokens": timeline.prompt_tokens,
        "gen_ai.usage.completion_tokens": sum(timeline.output_tokens),
        "gen_ai.latency.e2e": e2e_s,
        "gen_ai.latency.time_in_queue": timeline.queue_s,
        "kvbaton.cached_tokens": timeline.cached_tokens,
        "kvbaton.outcome": timeline.outcome,
        "kvbaton.resumes": timeline.resumes,
    }
    if not timeline.first_token_at:
        return attributes
    first_token_s = timeline.first_token_at - timeline.stages[0].at
    return attributes | {
        "gen_ai.latency.time_to_first_token": first_token_s,
        "gen_ai.latency.time_in_model_prefill": max(first_token_s - timeline.first_queue_s, 0.0),
        "gen_ai.latency.time_in_model_decode": e2e_s - first_token_s,
        "gen_ai.latency.time_in_model_inference": max(e2e_s - timeline.queue_s, 0.0),
    }


def _fail(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)


def _exporter(collector: Collector) -> SpanExporter:
    """Only the exporter in use is imported, since gRPC is slow to load."""
    if collector.protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(collector.url, insecure=collector.url.startswith("http:"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(collector.url)


class _CountingExporter(SpanExporter):
    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter, self.failures = exporter, 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = SpanExportResult.FAILURE
        try:
            result = self._exporter.export(spans)
        finally:
            if result is not SpanExportResult.SUCCESS:
                self.failures += 1
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()
