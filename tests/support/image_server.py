"""An HTTP server on loopback whose every reply a test writes."""

import contextlib
import http.server
import threading


class ImageServer(http.server.ThreadingHTTPServer):
    def __init__(self, tls):
        super().__init__(("127.0.0.1", 0), _Handler)
        self._scheme = "https" if tls else "http"
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.requests = []  # Each is a path with its headers.
        self.replies = {}
        self.stopping = threading.Event()

    def url(self, path, host="127.0.0.1"):
        return f"{self._scheme}://{host}:{self.server_port}{path}"

    def add(self, path, body=b"", status=200, **headers):
        """Returns the URL. A body that is not bytes is called for its pieces, and has no length."""
        self.replies[path] = status, headers, body
        return self.url(path)


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        status, headers, body = self.server.replies.get(self.path, (404, {}, b""))
        length = {"Content_Length": len(body)} if isinstance(body, bytes) else {}
        self.send_response(status)
        for name, value in (length | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        with contextlib.suppress(OSError):  # The client has had enough.
            for piece in [body] if isinstance(body, bytes) else body():
                self.wfile.write(piece)

    def log_message(self, *given):
        pass


@contextlib.contextmanager
def image_server(tls=None):
    with ImageServer(tls) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
            thread.join()
