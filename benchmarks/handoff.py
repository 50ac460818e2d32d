"""How much of a KV cache has landed when its prefill ends, on each transport.

One prefill and one decode worker of deploy/2p1d.yaml run as plain processes on their planned
cores. This script stands in for the router. Usage: python -m benchmarks.handoff [PROMPT_TOKENS]
"""

import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import zmq
from msgspec.structs import replace

from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.host.pinning import pin
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.settings import StartupInfo, rank_settings
from decode.__main__ import start_rank as start_decode
from engine.config import WorkerSettings
from engine.models.hub import fetch_weights
from engine.protocol import wire
from engine.protocol.messages import (
    AttemptId,
    Decode,
    Poll,
    Prefill,
    Report,
    ResumeRecord,
    SamplingParams,
    Source,
    Tokens,
)
from engine.protocol.sockets import open_socket
from engine.runner.model_runner import PendingResult
from engine.runner.recorded_steps import OnLayerCached
from engine.scheduling.output import SchedulerOutput
from engine.worker.rank import Reply
from kvtransfer.handoff.layout import Layout
from kvtransfer.handoff.ops import FetchFrame, UnpackFrame
from prefill.__main__ import start_rank as start_prefill

RUNS = 5


def serve(settings: WorkerSettings, cpus: tuple[int, ...], log: Connection) -> None:
    """Logs each prefill step's start and end, or each frame's landing time and size."""

    worker = (start_prefill if settings.role == "prefill" else start_decode)(settings)
    rank, start_step = worker.rank, worker.rank.start_step

    def timed_step(output: SchedulerOutput, layer_cached: OnLayerCached) -> PendingResult:
        started, result = time.monotonic(), start_step(output, layer_cached)
        log.send((started, time.monotonic()))
        return result

    def timed_unpack(op: UnpackFrame, reply: Reply) -> None:
        unpack(op, reply)
        log.send((time.monotonic(), sizes.pop(op.fetch_id)))

    def sized_fetch(op: FetchFrame, reply: Reply) -> None:
        sizes[op.fetch_id] = layout.size_bytes(op.frame.extent)
        fetch(op, reply)

    if settings.role == "prefill":
        rank.start_step = timed_step
    else:
        sizes: dict[int, int] = {}
        layout = Layout.of(settings)
        fetch, unpack = rank.operations[FetchFrame], rank.operations[UnpackFrame]
        rank.operations |= {FetchFrame: sized_fetch, UnpackFrame: timed_unpack}
    pin(multiprocessing.current_process().pid or 0, cpus)
    worker.serve()


class Remote:
    def __init__(self, settings: WorkerSettings, cpus: tuple[int, ...]) -> None:
        settings = replace(settings, dispatcher_timeout_s=None)  # This router polls only once.
        spawn = multiprocessing.get_context("spawn")
        self._log, log = spawn.Pipe(duplex=False)
        self.process = spawn.Process(target=serve, args=(settings, cpus, log), daemon=True)
        self.process.start()
        self.socket = open_socket(
            zmq.Context[zmq.Socket[bytes]].instance(), zmq.DEALER, settings.address
        )
        self.socket.setsockopt(zmq.RCVTIMEO, 120_000)
        self.socket.connect(f"tcp://{settings.address}")
        self.socket.send(wire.encode(Poll()))
        report = wire.Decoder(Report).decode(self.socket.recv())
        assert isinstance(report, Report)
        self.source = Source(settings.address, report.epoch)

    def wait_for_last_token(self) -> None:
        while True:
            message = wire.Decoder(Tokens).decode(self.socket.recv())
            if isinstance(message, Tokens) and message.tokens[-1].finish_reason:
                return

    def logged(self) -> Iterator[tuple[float, float]]:
        while self._log.poll():
            yield self._log.recv()


def hand_off(prefill: Remote, decode: Remote, tokens: int) -> tuple[float, float, float]:
    """Returns the prefill's time, the share of bytes landed by then, and the time for the rest."""
    key = AttemptId(random.randbytes(8).hex())
    record = ResumeRecord(tuple(random.choices(range(100, 40_000), k=tokens)), SamplingParams(2))
    prefill.socket.send(wire.encode(Prefill(key, record, hand_off=True)))
    decode.socket.send(wire.encode(Decode(key, record, prefill.source)))
    decode.wait_for_last_token()
    steps, frames = list(prefill.logged()), list(decode.logged())
    started, ended = steps[0][0], steps[-1][1]
    landed = sum(size for at, size in frames if at <= ended) / sum(size for _, size in frames)
    return ended - started, landed, max(0, frames[-1][0] - ended)


def main() -> None:
    tokens = int(sys.argv[1]) if len(sys.argv) > 1 else 1024
    target, machine = str(Path(__file__).parents[1] / "deploy/2p1d.yaml"), Machine.probe()
    for transport in ("ipc", "zmq", "mooncake"):
        config = load_config(target, [f"kv_transfer.transport={transport}", "prefill.replicas=1"])
        resources = plan_resources(config, machine)
        resources.check_ports_free()
        plan = plan_deployment(resources)
        fetch_weights(config.model, Path(plan.checkpoint.folder))
        prefill, decode = (
            Remote(
                rank_settings(plan, worker, StartupInfo(secret=""), "")[0],
                worker.assignment.cpu.cpus,
            )
            for worker in plan.workers
        )
        hand_off(prefill, decode, 16)  # Connects the two.
        runs = [hand_off(prefill, decode, tokens) for _ in range(RUNS)]
        for worker in (prefill, decode):
            worker.process.kill()
            worker.process.join()
        prefill_s, landed, rest_s = map(statistics.median, zip(*runs, strict=True))
        print(
            f"{transport:8}  prefill {prefill_s:.2f} s  landed at its end {landed:.1%}"
            f"  the rest {1000 * rest_s:.1f} ms ({rest_s / prefill_s:.2%} of the prefill)"
        )


if __name__ == "__main__":
    main()
