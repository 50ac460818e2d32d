"""A prefill and a decode worker as two processes. The caller stands in for the dispatcher."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import zmq
from msgspec.structs import replace

from engine.config import EngineSettings, TransferSettings, TransportSettings, WorkerSettings
from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import (
    AttemptId,
    Decode,
    Message,
    Poll,
    Prefill,
    Report,
    ResumeRecord,
    Returned,
    Role,
    SamplingParams,
    Source,
    Tokens,
)
from engine.protocol.sockets import open_socket


class WorkerProcess:
    def __init__(
        self, role: Role, engine: EngineSettings, transport: str, folder: Path, module: str
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = Address(*probe.getsockname())
        transfer = TransferSettings(1, 60, TransportSettings(transport))
        settings = WorkerSettings(role, role, self.address, engine, transfer)
        (folder / role).write_bytes(msgspec.json.encode(settings))
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, folder / role],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        )
        self._role = role
        context = zmq.Context[zmq.Socket[bytes]].instance()
        self._socket = open_socket(context, zmq.DEALER, self.address)
        self._socket.connect(f"tcp://{self.address}")
        self._decoder = wire.Decoder(Report | Tokens | Returned)

    def send(self, message: Message) -> None:
        self._socket.send(wire.encode(message))

    def receive(self) -> Message:
        while not self._socket.poll(100):
            assert self.process.poll() is None, f"the {self._role} worker died"
        message = self._decoder.decode(self._socket.recv())
        assert not isinstance(message, Returned), f"the {self._role} worker gave up: {message}"
        return message

    def report(self) -> Report:
        self.send(Poll())
        while not isinstance(message := self.receive(), Report):
            pass
        return message


@dataclass(frozen=True)
class WorkerPair:
    prefill: WorkerProcess
    decode: WorkerProcess
    source: Source

    def generate(
        self, name: str, prompts: Sequence[tuple[int, ...]], tokens: int, hands_off: bool = True
    ) -> list[list[int]]:
        """Sends the prompts all at once. Those with another `name` share no cached blocks."""
        answers: dict[AttemptId, list[int]] = {}
        for prompt in prompts:
            key = AttemptId(name, len(prompt))
            record = ResumeRecord(prompt, SamplingParams(tokens), cache_salt=name)
            if hands_off:
                self.prefill.send(Prefill(key, record, hand_off=True))
            self.decode.send(Decode(key, record, self.source if hands_off else None))
            answers[key] = []
        while any(len(answer) < tokens for answer in answers.values()):
            message = self.decode.receive()
            for token in message.tokens if isinstance(message, Tokens) else ():
                answers[token.key].append(token.token_id)
        return list(answers.values())


@contextlib.contextmanager
def worker_pair(
    engine: EngineSettings, transport: str, module: str | None = None
) -> Iterator[WorkerPair]:
    """A `module` runs in the place of each role's own."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def start(role: Role, settings: EngineSettings) -> WorkerProcess:
            worker = WorkerProcess(role, settings, transport, Path(folder), module or role)
            stack.callback(worker.process.wait)
            stack.callback(worker.process.kill)
            return worker

        prefill = start("prefill", replace(engine, capture_sizes=()))
        decode = start("decode", engine)
        decode.report()  # A worker sends tokens only to a dispatcher that has polled it.
        yield WorkerPair(prefill, decode, Source(prefill.address, prefill.report().epoch))
