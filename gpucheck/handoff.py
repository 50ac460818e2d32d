"""A prefill and a decode worker as two processes on one GPU. This one stands in for the router."""

import contextlib
import os
import random
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import zmq
from msgspec.structs import replace

from engine.config import EngineSettings, KVCacheBudget, TransferSettings, WorkerSettings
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
from gpucheck.shapes import Shapes

_ANSWER_TOKENS = 4
_BUDGET = KVCacheBudget(gpu_share=0.4, reserved_bytes=1 << 30)


class _Worker:
    def __init__(self, role: Role, engine: EngineSettings, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = Address(*probe.getsockname())
        settings = WorkerSettings(role, role, self.address, engine, TransferSettings(1, 60))
        (folder / role).write_bytes(msgspec.json.encode(settings))
        paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", role, folder / role],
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


@contextlib.contextmanager
def _workers(engine: EngineSettings) -> Iterator[tuple[_Worker, _Worker]]:
    with tempfile.TemporaryDirectory() as folder:
        prefill = _Worker("prefill", replace(engine, capture_sizes=()), Path(folder))
        decode = _Worker("decode", engine, Path(folder))
        try:
            yield prefill, decode
        finally:
            for worker in (prefill, decode):
                worker.process.kill()
                worker.process.wait()


def check_handoff(shapes: Shapes, gpu_bytes: int) -> dict[str, Any]:
    """Free blocks hold NaN, so a frame that is missing, early or late gives an error."""
    model, chunk = shapes.model, shapes.chunk_tokens
    if model.weight_bytes > gpu_bytes / 3:
        model = replace(model, layers=model.layers[:8])
    engine = shapes.engine(chunk, model=model, poison_free_blocks=True, kv_budget=_BUDGET)
    lengths = (1, chunk - 1, chunk, chunk + 1, 4 * chunk + 1)
    generator = random.Random(0)
    prompts = [tuple(generator.choices(range(model.vocab_size), k=size)) for size in lengths]
    with _workers(engine) as (prefill, decode):
        source = Source(prefill.address, prefill.report().epoch)
        pool_tokens = decode.report().capacity.tokens

        def generate(name: str, batch: Sequence[tuple[int, ...]], split: bool) -> list[list[int]]:
            answers: dict[AttemptId, list[int]] = {}
            for prompt in batch:
                key = AttemptId(name, len(prompt))
                record = ResumeRecord(prompt, SamplingParams(_ANSWER_TOKENS), cache_salt=name)
                if split:
                    prefill.send(Prefill(key, record, hand_off=True))
                decode.send(Decode(key, record, source if split else None))
                answers[key] = []
            while any(len(answer) < _ANSWER_TOKENS for answer in answers.values()):
                message = decode.receive()
                for token in message.tokens if isinstance(message, Tokens) else ():
                    answers[token.key].append(token.token_id)
            return list(answers.values())

        # One at a time and in equal chunks, so that both ways take the same sums.
        handed = [generate("split", [prompt], split=True)[0] for prompt in prompts]
        alone = [generate("alone", [prompt], split=False)[0] for prompt in prompts]
        assert handed == alone, f"after a handoff the tokens are {handed}, and without it {alone}"
        assert len({tuple(answer[1:]) for answer in alone}) > 1, "the answers ignore the prompts"
        # Now frames are unpacked while graphs replay.
        crowd = prompts[-engine.capacity.max_num_seqs :]
        generate("at once", crowd, split=True)
        counters = decode.report().counters
    sent_tokens = sum(map(len, prompts + crowd))
    assert counters.transfer_bytes == sent_tokens * model.kv_token_bytes, "bytes are missing"
    assert counters.graph_steps and not counters.eager_steps, "decode did not replay its graphs"
    return {"layers": model.num_layers, "prompt_tokens": lengths, "pool_tokens": pool_tokens}
