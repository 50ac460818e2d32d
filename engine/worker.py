"""The process around either role: its socket, its model, its threads and its loop.

This thread owns the sockets and the role. Steps run on a second thread, so messages and frames keep
moving during a step, and a step never waits on the network. With a GPU, that thread only queues
steps, and two more wait for the card: one for steps' results, and one for frames. Grammars are
compiled on a thread of their own.
"""

import contextlib
import logging
import os
import queue
import secrets
import signal
import sys
import time
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import psutil
import torch
import zmq

from engine import wire
from engine.address import Address
from engine.errands import Errands
from engine.errors import ConfigError
from engine.grammars import GrammarError, Grammars
from engine.mailbox import Mailbox
from engine.messages import Cancel, Counters, Message, Poll, Report, ResumeRecord
from engine.plan import Guide, StepPlan, StepResult
from engine.role import Role
from engine.runner import ModelRunner, Sampled
from engine.settings import WorkerSettings
from engine.sockets import open_socket

log = logging.getLogger(__name__)

_TICK_MS = 250  # How late a deadline may be noticed.
# A flood on one socket must not keep the loop from its steps.
_MESSAGES_A_TURN = 256
# Beside the token ids of an order: mostly its grammar. ZMQ hangs up on whoever sends more.
_MESSAGE_BYTES = 1 << 20


class Worker(ABC):
    role: Role[Any]  # A subclass makes it last.

    def __init__(self, settings: WorkerSettings, accepted: Any) -> None:
        """`accepted` is the union of the messages that this role takes on its kv_port."""
        self.settings = settings
        self.epoch = secrets.token_hex(8)
        self.counters = Counters()
        self.mailbox = Mailbox()
        self.context = zmq.Context()
        self._poller = zmq.Poller()
        self._poller.register(self.mailbox.fileno(), zmq.POLLIN)
        self._handlers: dict[zmq.Socket[bytes], Callable[[list[zmq.Frame]], None]] = {}
        self._listener = self._listen(settings.address)  # Before the weights: it may fail.
        self._decoder = wire.Decoder(accepted | Poll | Cancel, settings.secret)
        self._steps: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._steps_queued_at: deque[float] = deque()
        self._step_ended_at = 0.0
        self._stopping = False

        others = _thread_ids()
        torch.set_num_threads(settings.engine.threads)
        self.runner = _load(settings)
        engine = msgspec.structs.replace(settings.engine, capacity=self.runner.capacity)
        self.settings = msgspec.structs.replace(settings, engine=engine)
        # The system's ids of the threads that run steps: the backend's, and later the step thread.
        self.compute_threads = _thread_ids() - others
        self.scrub: Callable[[int], None] | None = None
        if engine.poison_free_blocks:
            self.scrub = self.runner.cache.poison
            self.runner.cache.fill(torch.nan)
        elif settings.role == "decode":
            self.runner.cache.fill(0)  # Or the first touch of its pages would stall the streams.
        self.results = Errands("results", self.mailbox, self.runner.streams.queues)
        self.copies = Errands("frames", self.mailbox, self.runner.streams.queues)
        self._grammars = Grammars(settings.tokenizer)
        if settings.role == "decode":  # Later, it would stall the streams.
            with contextlib.suppress(GrammarError):  # The router refuses grammars then.
                _ = self._grammars.tokenizer
        self._compiling = Errands("grammars", self.mailbox, may_wait=True)
        self._step_thread = self.mailbox.start_thread("step", self._run_steps)
        self.compute_threads.add(self._step_thread.native_id or 0)

    @abstractmethod
    def _step(self, plan: StepPlan) -> Sampled:
        """Queues a step. Runs on the step thread."""

    def report(self) -> Report:
        return self.role.report()

    def serve(self) -> None:
        """Returns after `stop`. After an error the process has to end: a thread may be stuck."""
        log.info(
            "%s serves on %s, epoch %s", self.settings.engine_id, self.settings.address, self.epoch
        )
        tend_at = 0.0
        while not self._stopping:
            self._receive()
            for call in self.mailbox.take():
                call()
            self.role.turn(now := time.monotonic())
            if now >= tend_at:
                tend_at = now + 1
                self._tend(now)
        self._steps.put(None)
        self._step_thread.join()
        self.results.close()
        self.copies.close()
        self._compiling.close()
        self.close()

    def stop(self) -> None:
        """May be called from any thread."""
        self.mailbox.post(lambda: setattr(self, "_stopping", True))

    def close(self) -> None:
        self.context.destroy()
        self.mailbox.close()

    def run(self, plan: StepPlan, then: Callable[[StepResult], None]) -> None:
        def ended(result: StepResult) -> None:
            started_at = max(self._steps_queued_at.popleft(), self._step_ended_at)
            self._step_ended_at = time.monotonic()
            self.counters.step_s += self._step_ended_at - started_at
            if self.settings.log_steps:
                self._log_step(plan, self._step_ended_at - started_at)
            then(result)

        self._steps_queued_at.append(time.monotonic())
        self._steps.put(lambda: self.results.submit(self._step(plan), ended))

    def compile(self, record: ResumeRecord, then: Callable[[Guide | str], None]) -> None:
        def make() -> Guide | str:
            try:
                return self._grammars.guide(record.params.grammar, record.output_ids)
            except GrammarError as error:
                return str(error)

        self._compiling.submit(make, then)

    def send(self, peer: bytes, message: Message, payload: memoryview | None = None) -> None:
        """Never blocks, and does not copy `payload`. A peer that has gone misses the message."""
        head = [peer, wire.encode(message, self.settings.secret)]
        self._listener.send_multipart(
            head + ([] if payload is None else [payload]), copy=payload is None
        )

    def read(self, decoder: wire.Decoder, data: bytes, peer: bytes | None) -> Message | None:
        """None, once counted, for bytes that are no message of this cluster's."""
        try:
            return decoder.decode(data)
        except wire.WireError as error:
            self.role.reject(peer, time.monotonic())
            count = self.counters.rejected_messages
            if count.bit_count() == 1:  # Ever more rarely, so that a flood cannot fill the disk.
                log.warning("dropped a message (%d so far): %s", count, error)
            return None

    def watch(self, socket: "zmq.Socket[bytes]", handle: Callable[[list[zmq.Frame]], None]) -> None:
        self._handlers[socket] = handle
        self._poller.register(socket, zmq.POLLIN)

    def forget(self, socket: "zmq.Socket[bytes]") -> None:
        del self._handlers[socket]
        self._poller.unregister(socket)
        socket.close()

    def _tend(self, now: float) -> None:
        """Once a second."""
        limit_s, queued_at = self.settings.step_timeout_s, self._steps_queued_at
        if limit_s and queued_at and now - max(queued_at[0], self._step_ended_at) > limit_s:
            raise TimeoutError(f"a step has not ended in {limit_s:g} s (step_timeout_s)")

    def _listen(self, address: Address) -> "zmq.Socket[bytes]":
        socket = open_socket(self.context, zmq.ROUTER, address)
        socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        socket.setsockopt(zmq.MAXMSGSIZE, _MESSAGE_BYTES + 5 * self.settings.engine.max_model_len)
        try:
            socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            socket.close()
            raise ConfigError(
                f"{self.settings.role}.kv_port: {self.settings.engine_id} cannot listen on port"
                f" {address.port} ({error.strerror}). Free it, or move the range"
            ) from error
        # After a failed start nothing calls `close`, and the context would wait for this socket.
        weakref.finalize(self, socket.close)
        self.watch(socket, self._take)
        return socket

    def _receive(self) -> None:
        for socket, _ in self._poller.poll(_TICK_MS):
            for _ in range(_MESSAGES_A_TURN if socket in self._handlers else 0):
                if not socket.getsockopt(zmq.EVENTS) & zmq.POLLIN:
                    break
                self._handlers[socket](socket.recv_multipart(copy=False))

    def _take(self, parts: list[zmq.Frame]) -> None:
        peer = parts[0].bytes
        if message := self.read(self._decoder, parts[1].bytes, peer):
            self.role.take(peer, message, time.monotonic())

    def _run_steps(self) -> None:
        while step := self._steps.get():
            step()

    def _log_step(self, plan: StepPlan, elapsed_s: float) -> None:
        prefills = [len(row.token_ids) for row in plan.rows if row.is_prefill]
        log.info(
            "step: %d decode rows, %d prefill tokens in %d rows, %d blocks held, %.2f ms",
            *(len(plan.rows) - len(prefills), sum(prefills), len(prefills)),
            *(self.role.pool.held, 1000 * elapsed_s),
        )


def _load(settings: WorkerSettings) -> ModelRunner:
    try:
        return ModelRunner(settings.engine)
    except torch.OutOfMemoryError as error:
        key = "gpu_memory_utilization" if settings.engine.pool_budget else "kv_cache_memory_bytes"
        raise ConfigError(
            f"{settings.role}.{key}: {settings.engine_id}'s card ran out of memory while it loaded."
            " Lower it, or stop the other programs that nvidia-smi lists"
        ) from error


def _thread_ids() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()} if psutil.LINUX else set()


def run_as_process(make_worker: Callable[[WorkerSettings], Worker]) -> None:
    """A worker without Ray. The one argument is a file with its WorkerSettings as JSON."""
    if len(sys.argv) != 2:
        sys.exit("usage: python -P -m {prefill,decode} SETTINGS.json")
    logging.basicConfig(level=logging.INFO)
    worker = make_worker(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=WorkerSettings))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: worker.stop())
    try:
        worker.serve()
    except Exception:
        log.exception("failed")
        os._exit(1)
