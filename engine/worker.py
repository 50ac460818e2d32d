"""The loop that both workers run: take messages, record, schedule, run, send.

This thread owns the sockets and the state machines. Steps run on a second thread, so messages and
frames keep moving during a step, and a step never waits on the network. With a GPU, that thread
only queues steps, and two more wait for the card: one for steps' results, and one for frames.
"""

import logging
import queue
import secrets
import signal
import sys
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import psutil
import torch
import zmq

from engine import wire
from engine.address import Address
from engine.blocks import BlockPool
from engine.errands import Errands
from engine.errors import ConfigError
from engine.mailbox import Mailbox
from engine.messages import (
    AttemptId,
    Cancel,
    Counters,
    Message,
    Poll,
    Report,
    Returned,
    Token,
    Tokens,
)
from engine.plan import StepPlan
from engine.runner import ModelRunner, Sampled
from engine.scheduler import Scheduler
from engine.settings import WorkerSettings
from engine.sockets import open_socket

log = logging.getLogger(__name__)

SchedulerT = TypeVar("SchedulerT", bound=Scheduler)
_TICK_MS = 250  # How late a deadline may be noticed.


class Worker(ABC, Generic[SchedulerT]):
    def __init__(
        self, settings: WorkerSettings, scheduler: type[SchedulerT], accepted: Any
    ) -> None:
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
        self._decoder = wire.Decoder(accepted | Poll | Cancel)
        self._router: bytes | None = None
        self._plans: queue.SimpleQueue[StepPlan | None] = queue.SimpleQueue()
        self._stopping = False

        engine = settings.engine
        others = _thread_ids()
        torch.set_num_threads(engine.threads)
        self.runner = _load(settings)
        engine = msgspec.structs.replace(engine, capacity=self.runner.capacity)
        # The system's ids of the threads that run steps: the backend's, and later the step thread.
        self.compute_threads = _thread_ids() - others
        poison = self.runner.cache.poison if engine.poison_free_blocks else None
        if poison:
            self.runner.cache.fill(torch.nan)
        elif settings.role == "decode":
            self.runner.cache.fill(0)  # Or the first touch of its pages would stall the streams.
        self._pool = BlockPool(engine.capacity.blocks, poison)
        self.scheduler = scheduler(engine, self._pool, self.counters)
        self.results = Errands("results", self.mailbox, self.runner.streams.queues)
        self.copies = Errands("frames", self.mailbox, self.runner.streams.queues)

    @abstractmethod
    def _handle(self, peer: bytes, message: Message, now: float) -> None:
        """Takes one of this role's own messages."""

    @abstractmethod
    def _cancel(self, key: AttemptId, now: float) -> None: ...

    @abstractmethod
    def _hand_off(self, now: float) -> None:
        """Carries out what this role's end of the handoff wants done."""

    @abstractmethod
    def _step(self, plan: StepPlan) -> Sampled:
        """Queues a step. Runs on the step thread."""

    @abstractmethod
    def _told(self, news: Token | Returned, now: float) -> None:
        """Passes on to the handoff what the scheduler has told the router."""

    def report(self) -> Report:
        return Report(self.epoch, self.runner.capacity, self.counters, self._pool.held)

    def serve(self) -> None:
        """Returns after `stop`."""
        steps = self.mailbox.start_thread("step", self._run_steps)
        self.compute_threads |= {steps.native_id or 0}
        depth = 2 if self.settings.engine.async_scheduling else 1
        log.info(
            "%s serves on %s, epoch %s", self.settings.engine_id, self.settings.address, self.epoch
        )
        try:
            while not self._stopping:
                self._receive()
                for call in self.mailbox.take():
                    call()
                self._tell_router()
                self._hand_off(time.monotonic())
                while self.scheduler.steps_in_flight < depth and (
                    plan := self.scheduler.schedule()
                ):
                    self._plans.put(plan)
                self._tell_router()
        finally:
            self._plans.put(None)
            steps.join()
            self.results.close()
            self.copies.close()
            self.close()

    def stop(self) -> None:
        """May be called from any thread."""
        self.mailbox.post(lambda: setattr(self, "_stopping", True))

    def close(self) -> None:
        self.context.destroy()
        self.mailbox.close()

    def send(self, peer: bytes, message: Message, payload: memoryview | None = None) -> None:
        """Never blocks, and does not copy `payload`. A peer that has gone misses the message."""
        parts = [peer, wire.encode(message)] + ([] if payload is None else [payload])
        self._listener.send_multipart(parts, copy=payload is None)

    def watch(self, socket: "zmq.Socket[bytes]", handle: Callable[[list[zmq.Frame]], None]) -> None:
        self._handlers[socket] = handle
        self._poller.register(socket, zmq.POLLIN)

    def _handoff_failed(self, key: AttemptId, reason: str) -> None:
        log.warning("the handoff of %s failed: %s", key.request_id, reason)
        self.counters.transfer_failures += 1
        self.scheduler.give_back(Returned(key, "handoff", reason))

    def _listen(self, address: Address) -> "zmq.Socket[bytes]":
        socket = open_socket(self.context, zmq.ROUTER, address)
        socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        try:
            socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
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
            while socket in self._handlers and socket.getsockopt(zmq.EVENTS) & zmq.POLLIN:
                try:
                    self._handlers[socket](socket.recv_multipart(copy=False))
                except wire.WireError as error:
                    self.counters.rejected_messages += 1
                    log.warning("dropped a message: %s", error)

    def _take(self, parts: list[zmq.Frame]) -> None:
        peer, message = parts[0].bytes, self._decoder.decode(parts[1].bytes)
        now = time.monotonic()
        if isinstance(message, Poll):
            self._router = peer
            self.send(peer, self.report())
        elif isinstance(message, Cancel):
            self._cancel(message.key, now)
        else:
            self._handle(peer, message, now)

    def _tell_router(self) -> None:
        if not (news := self.scheduler.drain()):
            return
        tokens = [item for item in news if isinstance(item, Token)]
        returned = [item for item in news if isinstance(item, Message)]
        # Tokens first: a returned attempt resumes after the last one that the router has.
        for message in [Tokens(tokens), *returned] if tokens else returned:
            if self._router:
                self.send(self._router, message)
        now = time.monotonic()
        for item in news:
            self._told(item, now)

    def _run_steps(self) -> None:
        while plan := self._plans.get():
            self.results.submit(self._step(plan), self.scheduler.record)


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


def run_as_process(make_worker: Callable[[WorkerSettings], Worker[Any]]) -> None:
    """A worker without Ray. The one argument is a file with its WorkerSettings as JSON."""
    if len(sys.argv) != 2:
        sys.exit("usage: python -P -m {prefill,decode} SETTINGS.json")
    logging.basicConfig(level=logging.INFO)
    worker = make_worker(msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=WorkerSettings))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: worker.stop())
    worker.serve()
