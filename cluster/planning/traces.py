"""Works out how the router reaches the collector that `otlp_traces_endpoint` names."""

import importlib.util
import os
from urllib.parse import urlsplit

from engine.errors import ConfigError
from router.config import Collector

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_HTTP_PORT = 4318


def find_collector(endpoint: str | None) -> Collector | None:
    """As in vLLM, the default is gRPC. An endpoint that can only be for HTTP needs no variable."""
    if not endpoint:
        return None
    parts = urlsplit(endpoint)
    has_path = parts.path not in ("", "/")
    is_http = parts.scheme != "grpc" and (has_path or parts.netloc.endswith(f":{_HTTP_PORT}"))
    if variable := next(filter(os.environ.get, _PROTOCOL_VARIABLES), None):
        if (protocol := os.environ[variable].strip()) not in ("grpc", "http/protobuf"):
            raise ConfigError(f"{variable}: expected grpc or http/protobuf, not {protocol[:40]!r}")
        is_http = protocol != "grpc"
    _require_packages("http" if is_http else "grpc")
    origin = f"{'https' if parts.scheme == 'https' else 'http'}://{parts.netloc}"
    if not is_http:
        return Collector(origin, "grpc")
    path = parts._replace(scheme="", netloc="").geturl() if has_path else "/v1/traces"
    return Collector(origin + path, "http/protobuf")


def _require_packages(exporter: str) -> None:
    try:
        found = importlib.util.find_spec(f"opentelemetry.exporter.otlp.proto.{exporter}")
    except ModuleNotFoundError:
        found = None
    if not found:  # The exporter depends on the SDK.
        raise ConfigError(
            "otlp_traces_endpoint: OpenTelemetry is missing. Run: pip install 'kvbaton[otel]'"
        )
