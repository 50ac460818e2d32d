"""Mock servers on loopback, and the command run in this process."""

import asyncio
import json
import sys
import threading
from dataclasses import dataclass

import pytest
from aiohttp import web

from cluster.bench import session
from cluster.cli import app as cli


class Mock:
    """Answers at once. Measured requests are those that ask for `MEASURED` tokens or more."""

    MEASURED = 10

    def __init__(self, log, script=None, refuses=(), max_model_len=None, key=None):
        self.log = log  # Shared by a test's mocks: (mock, body) for each measured request.
        self.script = script  # Gets (mock, request, nth measured), and may answer in our place.
        self.refuses = refuses
        self.max_model_len = max_model_len
        self.key = key
        self.keys_seen = set()
        self.busy_polls = 0

    @property
    def bodies(self):
        return [body for mock, body in self.log if mock is self]

    async def start(self):
        app = web.Application()
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._chat)
        self.runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self.runner.setup()
        self.site = web.TCPSite(self.runner, "127.0.0.1", 0)
        await self.site.start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"

    @staticmethod
    async def stream(request, events):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write("".join(f"data: {json.dumps(e)}\n\n" for e in events).encode())
        return response

    @staticmethod
    def tokens(count, finished=True):
        events = [{"choices": [{"text": "a"}]}] * count
        usage = {"completion_tokens": count, "prompt_tokens_details": {"cached_tokens": 1}}
        ending = [{"choices": [{"text": "", "finish_reason": "length"}]}, {"usage": usage}]
        return events + ending if finished else events

    async def _models(self, request):
        self.keys_seen.add(given := request.headers.get("Authorization"))
        if self.key and given != f"Bearer {self.key}":
            return web.json_response({"error": {"message": f"{given} is wrong"}}, status=401)
        return web.json_response({"data": [{"id": "mock", "max_model_len": self.max_model_len}]})

    async def _metrics(self, request):
        running, self.busy_polls = self.busy_polls, max(self.busy_polls - 1, 0)
        return web.Response(text=f'vllm:num_requests_running{{model_name="m"}} {running}.0\n')

    async def _chat(self, request):
        self.keys_seen.add(request.headers.get("Authorization"))
        self.log.append((self, await request.json()))
        return await self.script(self, request, len(self.bodies))

    async def _complete(self, request):
        body = await request.json()
        features = {*body, "ids" if isinstance(body["prompt"], list) else "text"}
        if refused := features.intersection(self.refuses):
            return web.json_response({"detail": f"no {min(refused)}"}, status=400)
        if body["max_tokens"] >= self.MEASURED:
            self.log.append((self, body))
            answer = self.script and await self.script(self, request, len(self.bodies))
            if answer is not None:
                return answer
        return await self.stream(request, self.tokens(body["max_tokens"]))


@pytest.fixture
def serve():
    loop, log, mocks = asyncio.new_event_loop(), [], []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def start(script=None, **options):
        mocks.append(mock := Mock(log, script, **options))
        asyncio.run_coroutine_threadsafe(mock.start(), loop).result()
        return mock

    yield start
    for mock in mocks:
        asyncio.run_coroutine_threadsafe(mock.runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    saved: dict | None


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("KVBATON_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(session, "_HANDOVER_S", 0)
    monkeypatch.setattr(cli, "keep_torch_from_transformers", lambda: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.

    def run(options, *arguments):
        path = tmp_path / "saved.json"
        path.unlink(missing_ok=True)
        words = [*options.split(), *map(str, arguments)]
        saving = [] if {"--show", "--json"} & set(words) else ["--json", str(path)]
        monkeypatch.setattr(sys, "argv", ["cluster", "bench", *words, *saving])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        saved = json.loads(path.read_text()) if path.exists() else None
        return Outcome(ended.value.code, *capsys.readouterr(), saved)

    return run
