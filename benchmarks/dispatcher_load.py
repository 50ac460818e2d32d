"""How many tokens one dispatcher passes on, with a core of its own and stand-ins on both sides.

Usage: python -m benchmarks.dispatcher_load
"""

import contextlib
import os
import time
from collections.abc import Sequence

import zmq

from benchmarks.service_process import ServiceProcess, service_process
from benchmarks.stand_in import StandIns
from engine.models.hf_config import GenerationDefaults
from engine.models.tokenizer import TokenizerSpec
from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import ResumeRecord, SamplingParams
from engine.protocol.sockets import dial
from router.config import ClusterView, RouterConfig, RouterSettings, ServedModel
from router.session.messages import Events, Hello, Status, Submit
from router.session.queries import Sync

WORKERS_PORT = 26000
STREAMS, ROUTERS, VOCAB_SIZE = 1024, 4, 49152
ROWS_PER_MESSAGE = (32, 64, 128, 256)
PROMPT_TOKENS, ANSWER_TOKENS = 1024, 500


class StandInRouters:
    """They submit requests in turn, and only count the tokens that come back."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", dispatcher: Address) -> None:
        self._sockets = [dial(context, dispatcher, f"router-{index}") for index in range(ROUTERS)]
        self._decoder, self._poller = wire.Decoder(Events | Status | Sync), zmq.Poller()
        self.tokens = 0
        for index, socket in enumerate(self._sockets):
            socket.send(wire.encode(Hello(f"router-{index}", 0)))
            self._poller.register(socket, zmq.POLLIN)

    def submit(self, seeds: Sequence[int]) -> None:
        for seed in seeds:
            prompt = tuple(range(seed % 1000, seed % 1000 + PROMPT_TOKENS))
            record = ResumeRecord(prompt, SamplingParams(ANSWER_TOKENS, seed=seed))
            self._sockets[seed % ROUTERS].send(wire.encode(Submit([([f"{seed:032x}"], record)])))

    def read_until(self, tokens: int) -> None:
        while self.tokens < tokens:
            if not (ready := self._poller.poll(60_000)):
                raise TimeoutError("the dispatcher has stopped sending tokens")
            for socket, _ in ready:
                if isinstance(message := self._decoder.decode(socket.recv()), Events):
                    self.tokens += sum(len(i) for i in message.items if isinstance(i, list))


def wave(dispatcher: ServiceProcess, workers: StandIns, routers: StandInRouters, rows: int) -> str:
    """A stream's next token is sent once its last one has come through."""
    seeds, routers.tokens = range(rows * STREAMS, (rows + 1) * STREAMS), 0
    opened_s = dispatcher.cpu_s()
    routers.submit(seeds)
    workers.admit(seeds)
    routers.read_until(STREAMS)
    first_s, started, steps = dispatcher.cpu_s(), time.monotonic(), ANSWER_TOKENS - 2
    for step in range(steps):
        for at in range(0, STREAMS, rows):
            routers.read_until(step * STREAMS + at + rows)
            workers.step(seeds[at : at + rows])
    routers.read_until((steps + 1) * STREAMS)
    wall_s, streaming_s = time.monotonic() - started, dispatcher.cpu_s() - first_s
    workers.step(seeds)
    routers.read_until(ANSWER_TOKENS * STREAMS)
    workers.serve_until(lambda: not workers.running)
    all_in_us = 1e6 * (dispatcher.cpu_s() - opened_s) / routers.tokens
    tokens = steps * STREAMS
    return (
        f"{rows:14}  {tokens / wall_s:8,.0f}  {1e6 * streaming_s / tokens:8.1f}  {all_in_us:13.1f}"
    )


def main() -> None:
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cpus[-1:])
    model = ServedModel(("m",), VOCAB_SIZE, 8192, GenerationDefaults(), TokenizerSpec())
    settings, anywhere = RouterSettings(RouterConfig(), (model,)), Address("127.0.0.1", 0)
    with (
        contextlib.closing(StandIns(WORKERS_PORT, range(VOCAB_SIZE))) as workers,
        service_process("dispatcher", cpus[0], settings, anywhere) as dispatcher,
        contextlib.ExitStack() as stack,
    ):
        stack.callback((context := zmq.Context()).destroy)
        dispatcher.call("update", cluster := ClusterView(list(workers.entries)))
        workers.pass_canary()
        workers.serve_until(lambda: dispatcher.call("update", cluster).is_open)
        routers = StandInRouters(context, dispatcher.call("address"))
        print("rows a message  tokens/s  us/token  with requests")
        for rows in ROWS_PER_MESSAGE:
            print(wave(dispatcher, workers, routers, rows))


if __name__ == "__main__":
    main()
