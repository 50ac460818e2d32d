"""A worker's loops: the one on its first rank, which decides, and the one on any other rank."""

import functools
import logging
import operator
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from engine.config import WorkerSettings
from engine.protocol.messages import Report
from engine.scheduling.core import EngineCore
from engine.scheduling.events import Call, Op, Peer, RunStep, Send
from engine.scheduling.output import SchedulerOutput
from engine.worker.cpu_yielding import SharedCpus
from engine.worker.executor import Executor
from engine.worker.grammar_endpoint import GrammarEndpoint
from engine.worker.rank import BaseRank, Rank, ignore
from engine.worker.rpc import Ping, RpcReply, RpcRequest, RunModel

log = logging.getLogger(__name__)


class Worker:
    """The process of one rank. Only the first rank has an engine core."""

    def __init__(self, rank: BaseRank[Any], core: EngineCore | None = None) -> None:
        self.rank, self.settings, self.counters = rank, rank.settings, rank.counters
        self.step_thread, self.loaded_model = rank.step_thread, rank.runner.loaded
        self.core = core
        self._has_closed = threading.Event()
        if core and isinstance(rank, Rank):
            rank.attach(GrammarEndpoint(rank))

    def serve(self) -> None:
        """Returns after `stop`. After an error the process has to end: a thread may be stuck."""
        settings = self.settings
        log.info("%s serves on %s, epoch %s", settings.engine_id, settings.address, self.rank.epoch)
        if self.core:
            self._lead(self.core)
        else:
            self._follow()
        self.rank.close()
        self._has_closed.set()

    def stop(self) -> None:
        """May be called from any thread."""
        self.rank.stop()

    def stop_and_wait(self) -> None:
        """Returns once `serve` has let go of its ports and its device, on another thread."""
        self.stop()
        self._has_closed.wait()

    def share_cpus(self, shared: SharedCpus) -> None:
        """May be called from any thread."""
        self.rank.yielding.share(shared)
        self.rank.runner.yields_between_kernels = self.rank.yielding.is_needed
        self.rank.runner.runtime.share_cores(
            shared.table_file, shared.own_cores, shared.other_cores
        )

    def report(self) -> Report:
        assert self.core is not None
        return self.core.report()

    def _lead(self, core: EngineCore) -> None:
        executor = Executor(self.rank)
        while self.rank.is_running:
            events = executor.next_events()
            for action in core.step(events, time.monotonic()):
                match action:
                    case Send(peer, message, payload):
                        self.rank.messenger.send(peer, message, payload)
                    case RunStep():
                        executor.run_step(action)
                    case Call():
                        executor.call(action)

    def _follow(self) -> None:
        ops = functools.reduce(operator.or_, self.rank.operations, RunModel | Ping)
        decoder: msgspec.msgpack.Decoder[Op] = msgspec.msgpack.Decoder(ops)
        while self.rank.is_running:
            for received in self.rank.receive():
                if isinstance(request := received.message, RpcRequest):
                    reply = functools.partial(self._reply, received.peer, request.call_id)
                    match op := decoder.decode(request.op):
                        case RunModel(model_input):
                            output = SchedulerOutput((), model_input)
                            self.rank.run_step(output, frozenset(), ignore, ignore)
                        case Ping():
                            reply(None)
                        case _:
                            self.rank.call(op, reply)

    def _reply(self, peer: Peer, call_id: int | None, result: Any) -> None:
        if call_id is not None:
            encoded = msgspec.Raw(msgspec.msgpack.encode(result))
            self.rank.messenger.send(peer, RpcReply(call_id, encoded))


def run_as_process(start_rank: Callable[[WorkerSettings], Worker]) -> None:
    """Runs a rank without Ray. The one argument is a file with its WorkerSettings as JSON."""
    if len(sys.argv) != 2:
        sys.exit("usage: python -P -m {prefill,decode} SETTINGS.json")
    logging.basicConfig(level=logging.INFO)
    worker = start_rank(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=WorkerSettings))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: worker.stop())
    try:
        worker.serve()
    except Exception:
        log.exception("failed")
        os._exit(1)
