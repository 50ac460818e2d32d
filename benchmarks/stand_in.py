"""Workers without a model, and a light HTTP client, that move a real router's streams in lockstep.

A request's seed names it, and says where in a given script of tokens its answer begins.
"""

import json
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import zmq

from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import (
    AttemptId,
    Cancel,
    Capacity,
    Counters,
    Decode,
    Message,
    Poll,
    Prefill,
    Report,
    ResumeRecord,
    Token,
    Tokens,
)
from engine.protocol.sockets import open_socket
from router.config import WorkerEntry

_TIMEOUT_S = 60
_CAPACITY = Capacity(blocks=1 << 20, block_size=16, max_num_seqs=4096)
_EVENT_END, _STREAM_END = b"\n\n\r\n", b"data: [DONE]\n\n\r\n0\r\n\r\n"  # Both end an HTTP chunk.


class StandIns:
    """A prefill worker that answers at once, and a decode worker that steps when it is told to."""

    def __init__(self, port: int, script: Sequence[int]) -> None:
        self.entries = (
            WorkerEntry("prefill-0", "prefill", Address("127.0.0.1", port)),
            WorkerEntry("decode-0", "decode", Address("127.0.0.1", port + 1)),
        )
        self.running: dict[
            int, tuple[Decode, int]
        ] = {}  # Each seed has its order and next position.
        self._seeds: dict[AttemptId, int] = {}
        self._script = script
        self._decoder = wire.Decoder(Poll | Prefill | Decode | Cancel)
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._routers: dict[zmq.Socket[bytes], bytes] = {}
        self._prefill, self._decode = (self._listen(entry.address) for entry in self.entries)
        self._first_tokens = 0

    def answer(self, seed: int, tokens: int) -> list[int]:
        return [self._token_id(seed, position) for position in range(tokens)]

    def pass_canary(self) -> None:
        """Answers the canary request with which a router tests its workers before it opens."""
        self.admit([0])
        self.step([0])

    def admit(self, seeds: Sequence[int]) -> None:
        """Returns once these requests have reached both workers."""
        expected = self._first_tokens + len(seeds)
        self.serve_until(
            lambda: self._first_tokens >= expected and all(seed in self.running for seed in seeds)
        )

    def step(self, seeds: Iterable[int]) -> None:
        """Sends one message with each request's next token."""
        tokens = []
        for seed in seeds:
            order, position = self.running[seed]
            if (
                position == len(order.record.output_ids) + 1
            ):  # A real worker repeats the first token.
                tokens.append(self._token(order.key, order.record, position - 1))
            tokens.append(self._token(order.key, order.record, position))
            self.running[seed] = order, position + 1
        self._send(self._decode, Tokens(tokens))
        self.serve(0)

    def serve_until(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while not is_done():
            if time.monotonic() > deadline:
                raise TimeoutError("the stand-in workers waited for the router in vain")
            self.serve(10)

    def serve(self, wait_ms: int) -> None:
        for listener, _ in self._poller.poll(wait_ms):
            while listener.poll(0):
                self._routers[listener], data = listener.recv_multipart()
                self._take(listener, self._decoder.decode(data))

    def close(self) -> None:
        self._context.destroy()

    def _listen(self, address: Address) -> "zmq.Socket[bytes]":
        listener = open_socket(self._context, zmq.ROUTER, address)
        listener.bind(f"tcp://{address}")
        self._poller.register(listener, zmq.POLLIN)
        return listener

    def _take(self, listener: "zmq.Socket[bytes]", message: Message) -> None:
        match message:
            case Poll():
                encodes = listener is self._prefill
                report = Report(
                    "stand-in", _CAPACITY, Counters(), adapter_slots=("",), encodes_images=encodes
                )
                self._send(listener, report)
            case Prefill(key, record):
                self._send(listener, Tokens([self._token(key, record, len(record.output_ids))]))
                self._first_tokens += 1
            case Decode(key, record):
                self._seeds[key] = record.params.seed
                self.running[record.params.seed] = message, len(record.output_ids) + 1
            case Cancel(key) if listener is self._decode:
                del self.running[self._seeds.pop(key)]

    def _token(self, key: AttemptId, record: ResumeRecord, position: int) -> Token:
        token_id = self._token_id(record.params.seed, position)
        return Token(key, position, token_id, record.finish_reason(position, token_id))

    def _token_id(self, seed: int, position: int) -> int:
        return self._script[(seed + position) % len(self._script)]

    def _send(self, listener: "zmq.Socket[bytes]", message: Message) -> None:
        listener.send_multipart([self._routers[listener], wire.encode(message)])


class Streams:
    """Concurrent requests, each on a new connection. They start with their first token read.

    A step is sent only when every token of the one before has been read. So the router never has a
    backlog, and never two tokens of a stream to put in one write.
    """

    def __init__(
        self, router: Address, workers: StandIns, seeds: Sequence[int], body: Mapping[str, Any]
    ) -> None:
        self.seeds = seeds
        self._workers = workers
        self._steps_left: int = body["max_tokens"] - 1
        self._received: list[list[bytes]] = [[] for _ in seeds]
        self._connections = [_post(router, {**body, "stream": True, "seed": s}) for s in seeds]
        workers.admit(seeds)
        self._read(_EVENT_END)

    def step(self) -> None:
        self._workers.step(self.seeds)
        self._steps_left -= 1
        self._read(_EVENT_END if self._steps_left else _STREAM_END)

    def close(self) -> None:
        """Returns once the router has cancelled every request, whether or not it had ended."""
        for connection in self._connections:
            connection.close()
        self._workers.serve_until(lambda: self._workers.running.keys().isdisjoint(self.seeds))

    def events(self) -> list[list[bytes]]:
        """Returns each stream's JSON, which must have come as one event for each step."""
        return [[_only_event(data) for data in steps] for steps in self._received]

    def _read(self, ending: bytes) -> None:
        for connection, steps in zip(self._connections, self._received, strict=True):
            data = b""
            while not data.endswith(ending):
                if not (more := connection.recv(1 << 16)):
                    raise ConnectionError(f"the router hung up after {data!r}")
                data += more
            steps.append(data)


def _post(router: Address, body: Mapping[str, Any]) -> socket.socket:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {router}\r\nContent-Length: {len(content)}\r\n\r\n"
    connection = socket.create_connection((router.host, router.port), _TIMEOUT_S)
    connection.sendall(head.encode() + content)
    return connection


def _only_event(data: bytes) -> bytes:
    _, *events = data.removesuffix(_STREAM_END).split(b"\ndata: ")
    if len(events) != 1:
        raise ValueError(f"one step gave {len(events)} events: {data!r}")
    return events[0].rstrip()
