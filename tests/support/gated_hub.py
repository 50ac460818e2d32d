"""A stand-in for the Hugging Face Hub, which serves one folder to those who have the token."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME, TOKEN, COMMIT = "gated/model", "hf_the_heads_token", "a" * 40


@contextlib.contextmanager
def gated_hub(folder, host):
    """Yields the variables with which a client can download the model."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
    info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
            if "/resolve/" not in self.path:
                return self.answer(
                    200, json.dumps(tree if "/tree/" in self.path else info).encode()
                )
            if (body := files.get(self.path.rpartition("/")[2])) is None:
                return self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
            self.answer(200, body, {"ETag": hashlib.sha1(body).hexdigest()})

        do_HEAD = do_GET

        def answer(self, status, body, headers=None):
            self.send_response(status)
            common = {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}
            for name, value in (common | (headers or {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            url = f"http://{host}:{server.server_port}"
            yield {"HF_ENDPOINT": url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_TELEMETRY": "1"}
        finally:
            server.shutdown()
