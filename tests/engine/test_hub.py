"""A hub model stays at one commit, and a cache that holds only some of its files is completed."""

import http.server
import json
import shutil
import threading
import zlib
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from cluster.config.loader import load_config
from cluster.planning.model.checkpoint import find_checkpoint
from engine.models.hub import fetch_weights, find_model
from tests.support.models import TEMPLATE

NAME, FIRST, SECOND = "some/model", "1" * 40, "2" * 40


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        route, revision, *rest = path.partition(NAME)[2].strip("/").split("/")
        commit = hub.main if revision == "main" else revision
        files = {file.name: file.read_bytes() for file in hub.commits[commit].iterdir()}
        if route == "resolve":
            body = files[rest[0]]
        elif route == "tree":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{zlib.crc32(body):040x}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """A hub on loopback, with two commits that differ in their chat template."""
    later = shutil.copytree(tiny, tmp_path / "later")
    (later / "chat_template.jinja").write_text("later")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.commits, server.main, server.requests = {FIRST: tiny, SECOND: later}, FIRST, []
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def planned():
    return find_checkpoint(load_config(NAME, ()))


@pytest.mark.parametrize(
    "missing", ["chat_template.jinja", "generation_config.json", "tokenizer.json", "config.json"]
)
def test_a_cache_that_another_program_filled_in_part_is_completed(hub, tiny, missing):
    for file in {path.name for path in tiny.iterdir()} - {missing}:
        folder = Path(huggingface_hub.hf_hub_download(NAME, file)).parent
    assert planned().tokenizer.chat_template == TEMPLATE
    assert (folder / missing).is_file()


def test_a_model_stays_at_its_commit_when_its_branch_moves(hub, tmp_path, monkeypatch):
    first = planned()
    assert not Path(first.folder, "model.safetensors").exists()
    hub.main = SECOND
    Path(first.folder, "chat_template.jinja").unlink()
    assert planned() == first
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "other host"))
    fetch_weights(NAME, find_model(NAME, first.commit))
    assert not [path for path in hub.requests if SECOND in path]


def test_a_complete_cache_needs_no_hub(hub):
    fetch_weights(NAME, find_model(NAME, None))
    hub.requests.clear()
    assert planned().commit == FIRST
    assert hub.requests == []
