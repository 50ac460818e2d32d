"""An OTLP receiver on loopback, for either protocol."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.url, self.batches = "", []

    def Export(self, request, context=None):
        self.batches.append(request)
        return messages.ExportTraceServiceResponse()

    def spans(self, trace_id):
        """Returns one trace's spans in the order of their starts. A parent precedes its child."""
        scopes = [s for b in self.batches for r in b.resource_spans for s in r.scope_spans]
        spans = [span for s in scopes for span in s.spans if span.trace_id.hex() == trace_id]
        return sorted(spans, key=lambda span: (span.start_time_unix_nano, -span.end_time_unix_nano))


def attributes(span):
    def plain(value):
        given = getattr(value, kind := value.WhichOneof("value"))
        return [plain(each) for each in given.values] if kind == "array_value" else given

    return {each.key: plain(each.value) for each in span.attributes}


@contextlib.contextmanager
def grpc_receiver():
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(receiver, server)
    receiver.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield receiver
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def http_receiver():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                receiver.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response_only(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.url = f"http://127.0.0.1:{server.server_port}/v1/traces"
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield receiver
        finally:
            server.shutdown()
