"""HTTP to one server: meeting it, streaming completions from it, and waiting until it is idle."""

import asyncio
import contextlib
import re
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec

from cluster.bench.prompts import make_prompt
from cluster.bench.results import ServerInfo, Settings
from cluster.bench.servers.stream import Failure, Stream, error_message
from cluster.bench.servers.targets import Target
from cluster.bench.workloads import Request
from cluster.cli.display import printable
from cluster.cli.trust import pinned
from cluster.supervisor.state import ClusterError

_GET_TIMEOUT_S = 10
_IDLE_TIMEOUT_S = 30
# Not every server knows these fields. A server is measured without those that it refuses.
_EXTRA_FIELDS = {"ignore_eos": True, "stream_options": {"include_usage": True}}
_BUSY_GAUGE = re.compile(
    rb"(?m)^(?:vllm:num_requests_(?:running|waiting)|sglang:num_(?:running|queue)_reqs"
    rb"|llamacpp:requests_(?:processing|deferred))(?:\{.*\})? +0*\.?0*[1-9]"
)


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


def open_session() -> aiohttp.ClientSession:
    # With a connection of its own, no request queues in the client or meets a stale socket.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
    )


class Client:
    def __init__(self, session: aiohttp.ClientSession, target: Target, settings: Settings) -> None:
        self.info = ServerInfo(target.label, target.url)
        self._session = session
        self._target, self._ssl = target, pinned(target.certfile)
        self._settings = settings

    async def find_model(self, name: str | None) -> None:
        try:
            listed = msgspec.json.decode(await self.get("/v1/models"), type=_Models).data
        except msgspec.DecodeError:
            listed = []
        except Failure as failure:
            if failure.cause not in ("HTTP 404", "HTTP 405"):
                raise self._unusable(failure) from None
            listed = []
        if not name and not listed:
            raise ClusterError(f"{self.info.url}/v1/models lists no model. Name one with --model")
        self.info.model = name or listed[0].id
        lengths = {model.id: model.max_model_len for model in listed}
        self.info.max_model_len = lengths.get(self.info.model)

    async def warm_up(self, like: Request) -> None:
        """Learns which fields the server takes, then has it serve one request and then several."""
        request = Request(0, min(like.prompt_tokens, 256), min(like.output_tokens, 8))
        try:
            await self._agree_on_fields(request)
        except Failure as failure:
            raise self._unusable(failure) from None
        # A server may refuse several at once. That is for the measurement to show.
        await asyncio.gather(*(self._ask(request) for _ in range(4)), return_exceptions=True)

    async def wait_until_idle(self) -> bool:
        """Returns False if the server stays busy, and raises Failure if it no longer answers."""
        deadline_s = time.monotonic() + min(_IDLE_TIMEOUT_S, self._settings.timeout_s)
        while True:
            # This request waits behind whatever is queued, and makes the server refresh its gauges.
            try:
                await self._ask(Request(0, 4, 1))
            except Failure as failure:
                if failure.cause in ("connection", "timeout"):
                    raise
            try:
                busy = _BUSY_GAUGE.search(await self.get("/metrics"))
            except Failure:
                return True
            if not busy or time.monotonic() > deadline_s:
                return not busy
            await asyncio.sleep(0.25)

    def body(self, request: Request, salt: str, index: int, as_text: bool = False) -> bytes:
        fields: dict[str, Any] = {
            "model": self.info.model,
            "prompt": make_prompt(request, salt, index, as_text or self._settings.text_prompts),
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "stream": True,
        }
        extra = {k: v for k, v in _EXTRA_FIELDS.items() if k not in self.info.refused_fields}
        return msgspec.json.encode(fields | extra)

    async def complete(self, body: bytes, stream: Stream, path: str = "/v1/completions") -> None:
        """Fills `stream`, with times from `time.perf_counter`, or raises Failure."""
        async with self._request("POST", path, body) as response:
            if response.content_type == "application/json":
                raise Failure("bad stream", f"not streamed: {error_message(await response.read())}")
            try:
                while not stream.done and (data := await response.content.readany()):
                    stream.feed(data, time.perf_counter())
            except (aiohttp.ClientError, OSError):
                raise Failure("cut short", "the connection broke during the stream") from None
            stream.close()

    async def _agree_on_fields(self, request: Request) -> None:
        refusals = []
        for refused in ((), ("stream_options",), ("ignore_eos",), tuple(_EXTRA_FIELDS)):
            self.info.refused_fields = refused
            try:
                return await self._ask(request)
            except Failure as failure:
                if failure.cause not in ("HTTP 400", "HTTP 422", "HTTP 500", "error event"):
                    raise
                refusals.append(failure)
        if not self._settings.text_prompts:
            with contextlib.suppress(Failure):
                await self._ask(request, as_text=True)
                raise ClusterError(
                    f"{self.info.label} refuses prompts of token ids ({refusals[-1]})."
                    " Add --text-prompts"
                )
        raise refusals[-1]

    async def _ask(self, request: Request, as_text: bool = False) -> None:
        try:
            async with asyncio.timeout(self._settings.timeout_s):
                await self.complete(self.body(request, secrets.token_hex(), 0, as_text), Stream())
        except TimeoutError:
            raise Failure("timeout", f"no answer in {self._settings.timeout_s:g} s") from None

    async def get(self, path: str) -> bytes:
        timeout_s = min(_GET_TIMEOUT_S, self._settings.timeout_s)
        try:
            async with asyncio.timeout(timeout_s), self._request("GET", path) as response:
                return await response.read()
        except TimeoutError:
            raise Failure("timeout", f"no answer in {timeout_s:g} s") from None

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        target = self._target
        try:
            async with self._session.request(
                method,
                target.url + path,
                data=body,
                headers={"Authorization": f"Bearer {target.api_key}"} if target.api_key else {},
                proxy=target.proxy,
                ssl=self._ssl,
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise Failure(f"HTTP {response.status}", error_message(await response.read()))
                yield response
        except Failure as failure:
            raise Failure(failure.cause, self._safe(failure.detail)) from None
        except aiohttp.ServerFingerprintMismatch:
            raise Failure("connection", f"its certificate is not {target.certfile}") from None
        except aiohttp.ClientConnectorCertificateError as error:
            reason = getattr(error.certificate_error, "verify_message", "")
            advice = "Name the cluster, or set SSL_CERT_FILE"
            raise Failure("connection", f"certificate refused: {reason}. {advice}") from None
        except (aiohttp.ClientError, OSError) as error:
            raise Failure("connection", self._safe(str(error))) from None

    def _safe(self, text: str) -> str:
        """Returns one short line without the API key, which some servers repeat in an error."""
        text = printable(text)
        if self._target.api_key:
            text = text.replace(self._target.api_key, "***")
        return " ".join(text.split())[:200]

    def _unusable(self, failure: Failure) -> ClusterError:
        advice = {
            "connection": ". Check that it runs, and the URL",
            "HTTP 401": ". Check --api-key",
            "HTTP 403": ". Check --api-key",
            "HTTP 404": ". Check --model, and that it serves /v1/completions",
        }.get(failure.cause, "")
        return ClusterError(
            f"cannot measure {self.info.label} at {self.info.url} ({failure}){advice}"
        )
