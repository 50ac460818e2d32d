"""Requests that would cost a careless router its memory or its event loop, for a 128k context."""

import contextlib
import functools
import json
import random
import re
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from engine.protocol.address import Address

CONTEXT_TOKENS = 1 << 17
_MIB = 1 << 20
_WORDS = "the baton is passed from one runner to the next without a pause "  # It has 14 tokens.
_HELLO = [{"role": "user", "content": "Tell me a long story."}]


@dataclass(frozen=True)
class HeavyRequest:
    pieces: Callable[[int], Iterable[bytes]]  # It takes the number of the copy that is sent.
    connections: int = 1  # One copy opens this many, and sends the same on each.
    reads: bool = True


def post(path: str, body: bytes | dict[str, Any], missing_bytes: int = 0) -> list[bytes]:
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    length = len(data) + missing_bytes
    return [f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode(), data]


def _same(make: Callable[[], list[bytes]]) -> Callable[[int], list[bytes]]:
    """Builds the bytes once, so that the sender takes little of the machine."""
    made = functools.cache(make)
    return lambda copy: made()


def _completion(**fields: Any) -> list[bytes]:
    return post("/v1/completions", fields)


def _chat(**fields: Any) -> list[bytes]:
    return post("/v1/chat/completions", {"messages": _HELLO} | fields)


def _ignored(value: bytes, size_bytes: int) -> list[bytes]:
    values = (value + b",") * (size_bytes // (len(value) + 1))
    return post("/v1/completions", b'{"prompt":"Hi","max_tokens":1,"x":[' + values + b"0]}")


def _long_prompt(copy: int) -> list[bytes]:
    return _completion(prompt=random.choices(range(100, 250), k=CONTEXT_TOKENS - 100))


def agents_chat(tokens: int = 100_000, tools: int = 200) -> dict[str, Any]:
    """Returns the largest chat that a real client sends. It must stay below every limit."""
    field = {"type": "string", "description": "What it is for."}
    schema = {"type": "object", "properties": dict.fromkeys(("path", "text", "mode"), field)}
    call = {"name": "tool_0", "arguments": json.dumps({"path": "a.py", "text": _WORDS * 4})}
    turn = [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
        {"role": "tool", "tool_call_id": "1", "content": _WORDS * 20},
    ]
    functions = ({"name": f"tool_{i}", "parameters": schema} for i in range(tools))
    return {
        "messages": _HELLO + turn * (tokens // 400),
        "tools": [{"type": "function", "function": each} for each in functions],
    }


_GET = b"GET /health HTTP/1.1\r\n"
_MANY = {"n": 128, "max_tokens": 2000, "ignore_eos": True}
HEAVY_REQUESTS: Mapping[str, HeavyRequest] = MappingProxyType(
    {
        "an endless header": HeavyRequest(_same(lambda: [_GET + b"X: ", *[b"a" * _MIB] * 4096])),
        "64 MiB of headers": HeavyRequest(_same(lambda: [_GET, *[b"X: abc\r\n" * (1 << 17)] * 64])),
        "silent connections": HeavyRequest(_same(list), connections=200, reads=False),
        "16 MiB of arrays": HeavyRequest(_same(lambda: _ignored(b"[[]]", 15 * _MIB))),
        "arrays just below the limit": HeavyRequest(_same(lambda: _ignored(b"[]", 780_000))),
        "floats that are slow to read": HeavyRequest(
            _same(lambda: _ignored(b"2.4703282292062327208e-324", 15 * _MIB))
        ),
        "3 million token ids": HeavyRequest(_same(lambda: _completion(prompt=[1234] * 3_000_000))),
        "an echo of half characters": HeavyRequest(
            _same(lambda: _completion(prompt=[218] * 8000, echo=True, max_tokens=0))
        ),
        "unfinished uploads": HeavyRequest(
            _same(lambda: post("/v1/completions", b" " * (16 * _MIB - 1), 1)), 10, reads=False
        ),
        "a 10 MB text": HeavyRequest(_same(lambda: _completion(prompt=_WORDS * 160_000))),
        "a 3 MB text": HeavyRequest(_same(lambda: _completion(prompt=_WORDS * 48_000))),
        "a million digits to count": HeavyRequest(
            _same(lambda: post("/tokenize", {"prompt": "1" * 1_000_000}))
        ),
        "a huge reply": HeavyRequest(_same(lambda: _chat(**_MANY, logprobs=True, top_logprobs=20))),
        "a reply without a bound": HeavyRequest(
            _same(lambda: _chat(n=128, logprobs=True, top_logprobs=20))
        ),
        "128 choices": HeavyRequest(_same(lambda: _chat(**_MANY))),
        "1,024 choices, never read": HeavyRequest(
            _same(lambda: _completion(prompt=["Once"] * 8, stream=True, **_MANY)), reads=False
        ),
        "a 128k prompt": HeavyRequest(_long_prompt),
        "an agent's longest chat": HeavyRequest(_same(lambda: _chat(**agents_chat()))),
        "a slow regex": HeavyRequest(
            lambda copy: _chat(guided_regex=f"(a{{1000}}){{{100_000 + copy}}}", max_tokens=8)
        ),
    }
)


def send(router: Address, request: HeavyRequest, pieces: Iterable[bytes], wait_s: float) -> str:
    """Hangs up after `wait_s` at the latest. Returns a status with its error's code, or "open"."""
    deadline = time.monotonic() + wait_s
    with contextlib.ExitStack() as stack:
        for _ in range(request.connections):
            connection = socket.create_connection((router.host, router.port), wait_s)
            with stack.enter_context(connection).dup() as sender, contextlib.suppress(OSError):
                for piece in pieces:
                    sender.settimeout(max(deadline - time.monotonic(), 0.01))
                    sender.sendall(piece)
        if not request.reads:
            time.sleep(max(deadline - time.monotonic(), 0))
        connection.settimeout(max(deadline - time.monotonic(), 0.01))
        return read_outcome(connection)


def read_outcome(connection: socket.socket) -> str:
    reply = b""
    try:
        while not (reply.startswith(b"HTTP/1.1 200") or reply.endswith(b"}}")):
            if not (more := connection.recv(1 << 16)):
                return "closed"
            reply += more
    except TimeoutError:
        return "open"
    except ConnectionError:
        return "closed"
    code = re.search(rb'"code":"(\w+)"', reply)
    return reply[9:12].decode() + (f" {code[1].decode()}" if code else "")
