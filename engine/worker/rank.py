"""The process of any rank of either role: its socket, its model, its threads and its loop.

This thread owns the sockets. Steps run on a second thread, so messages and frames keep moving
during a step, and a step never waits on the network. With a GPU, that thread only queues steps, and
two more wait for the GPU: one for steps' results, and one for frames.
"""

import logging
import queue
import secrets
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import psutil
import torch
import zmq
from msgspec.structs import replace

from engine.config import WorkerSettings
from engine.errors import ConfigError
from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import Counters, Message
from engine.protocol.sockets import open_socket
from engine.runner.model_runner import ModelRunner, Sampled
from engine.scheduling.output import SchedulerOutput
from engine.worker.loop_queue import LoopQueue
from engine.worker.serial_executor import SerialExecutor

log = logging.getLogger(__name__)

_TICK_MS = 250  # How late a deadline may be noticed.
# A flood on one socket must not keep the loop from its steps.
_MESSAGES_A_TURN = 256
# Beside the ids of an order: mostly its grammar. ZMQ hangs up on whoever sends more.
_MESSAGE_BYTES = 1 << 20
_HASH_BYTES = 34  # In an order for the shared pool.


class Rank(ABC):
    def __init__(self, settings: WorkerSettings, accepted: Any, most_ids: int) -> None:
        """`accepted` is the union of the messages on its kv_port. One has `most_ids` at most."""
        self.settings = settings
        self.epoch = secrets.token_hex(8)
        self.counters = Counters()
        self.loop_queue = LoopQueue()
        self.context = zmq.Context()
        self._poller = zmq.Poller()
        self._poller.register(self.loop_queue.fileno(), zmq.POLLIN)
        self._handlers: dict[zmq.Socket[bytes], Callable[[list[zmq.Frame]], None]] = {}
        self._finalizers: dict[zmq.Socket[bytes], Callable[[], object]] = {}
        self._listener = self._listen(
            settings.address, most_ids
        )  # Before the weights: it may fail.
        self._decoder = wire.Decoder(accepted, settings.secret)
        self._steps: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._stopping = False

        others = _thread_ids()
        torch.set_num_threads(settings.engine.threads)
        self.runner = _load(settings)
        self.settings = replace(
            settings, engine=replace(settings.engine, capacity=self.runner.capacity)
        )
        # The system's ids of the threads that run steps: the backend's, and later the step thread.
        self.compute_threads = _thread_ids() - others
        if settings.engine.poison_free_blocks:
            self.runner.cache.fill(torch.nan)
        elif settings.role == "decode" or settings.kv_pool:
            # Or the first touch of its pages would stall the streams, or a fetch.
            self.runner.cache.fill(0)
        self.results = SerialExecutor("results", self.loop_queue, self.runner.streams.queues)
        self.copies = SerialExecutor("frames", self.loop_queue, self.runner.streams.queues)
        self._step_thread = self.loop_queue.start_thread("step", self._run_steps)
        self.compute_threads.add(self._step_thread.native_id or 0)

    @abstractmethod
    def _step(self, plan: SchedulerOutput) -> Sampled:
        """Queues a step. Runs on the step thread."""

    @abstractmethod
    def _take(self, peer: bytes, message: Message) -> None: ...

    def _turn(self, now: float) -> None:
        """Follows every batch of events."""
        return

    def _tend(self, now: float) -> None:
        """Once a second."""
        return

    def _reject(self, peer: bytes | None) -> None:
        self.counters.rejected_messages += 1

    def serve(self) -> None:
        """Returns after `stop`. After an error the process has to end: a thread may be stuck."""
        log.info(
            "%s serves on %s, epoch %s", self.settings.engine_id, self.settings.address, self.epoch
        )
        tend_at = 0.0
        while not self._stopping:
            self._receive()
            for call in self.loop_queue.take():
                call()
            self._turn(now := time.monotonic())
            if now >= tend_at:
                tend_at = now + 1
                self._tend(now)
        self._steps.put(None)
        self._step_thread.join()
        self.results.close()
        self.copies.close()
        self.close()

    def stop(self) -> None:
        """May be called from any thread."""
        self.loop_queue.post(lambda: setattr(self, "_stopping", True))

    def close(self) -> None:
        self.context.destroy()
        self.loop_queue.close()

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
            self._reject(peer)
            count = self.counters.rejected_messages
            if count.bit_count() == 1:  # Ever more rarely, so that a flood cannot fill the disk.
                log.warning("dropped a message (%d so far): %s", count, error)
            return None

    def watch(self, socket: "zmq.Socket[bytes]", handle: Callable[[list[zmq.Frame]], None]) -> None:
        self._handlers[socket] = handle
        self._poller.register(socket, zmq.POLLIN)
        # After a failed start nothing calls `close`, and the context would wait for this socket.
        self._finalizers[socket] = weakref.finalize(self, socket.close)

    def forget(self, socket: "zmq.Socket[bytes]") -> None:
        del self._handlers[socket]
        self._poller.unregister(socket)
        self._finalizers.pop(socket)()

    def _listen(self, address: Address, most_ids: int) -> "zmq.Socket[bytes]":
        socket = open_socket(self.context, zmq.ROUTER, address)
        socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        engine = self.settings.engine
        hashes = engine.capacity.blocks_for(engine.max_model_len) if self.settings.kv_pool else 0
        socket.setsockopt(zmq.MAXMSGSIZE, _MESSAGE_BYTES + 5 * most_ids + _HASH_BYTES * hashes)
        try:
            socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            socket.close()
            raise ConfigError(
                f"{self.settings.role}.kv_port: {self.settings.engine_id} cannot listen on port"
                f" {address.port} ({error.strerror}). Free it, or move the range"
            ) from error
        self.watch(socket, self._take_parts)
        return socket

    def _receive(self) -> None:
        for socket, _ in self._poller.poll(_TICK_MS):
            for _ in range(_MESSAGES_A_TURN if socket in self._handlers else 0):
                if not socket.getsockopt(zmq.EVENTS) & zmq.POLLIN:
                    break
                self._handlers[socket](socket.recv_multipart(copy=False))

    def _take_parts(self, parts: list[zmq.Frame]) -> None:
        peer = parts[0].bytes
        if message := self.read(self._decoder, parts[1].bytes, peer):
            self._take(peer, message)

    def _run_steps(self) -> None:
        while step := self._steps.get():
            step()


def _load(settings: WorkerSettings) -> ModelRunner:
    try:
        return ModelRunner(settings.engine)
    except torch.OutOfMemoryError as error:
        key = "gpu_memory_utilization" if settings.engine.kv_budget else "kv_cache_memory_bytes"
        raise ConfigError(
            f"{settings.role}.{key}: {settings.engine_id}'s GPU ran out of memory while it loaded."
            " Lower it, or stop the other programs that nvidia-smi lists"
        ) from error


def _thread_ids() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()} if psutil.LINUX else set()
