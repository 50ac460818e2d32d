"""What the front end tells the traces. It needs no OpenTelemetry, which is an extra."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from engine.protocol.messages import SamplingParams
from router.monitor.timeline import RequestTimeline

TRACE_HEADERS = ("traceparent", "tracestate")


class Caller(NamedTuple):
    """How the sender of a request knows it."""

    request_id: str = ""
    trace_headers: Mapping[str, str] = {}


class Traces:
    """It records nothing. `OtlpTraces` takes its place if there is an endpoint."""

    model = ""  # A refused request's span names this model.

    def recording_refusals(
        self, caller: Caller, request_id: str, tenant: str
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def record(
        self, caller: Caller, timeline: RequestTimeline, params: SamplingParams, n: int
    ) -> None:
        """Takes a request that has ended."""

    def take_failures(self) -> int:
        """Returns the number of batches that the collector has not taken since the last call."""
        return 0

    def close(self) -> None:
        """Sends what is left, if that takes no more than a moment."""
