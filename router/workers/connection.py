"""The router's connection to one worker. It also notices when that worker is gone."""

import asyncio
import logging
import secrets
from collections.abc import Callable
from typing import cast

import zmq

from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import Message, Poll, Report, Returned, Tokens
from engine.protocol.sockets import dial

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.25
_READABLE = int(zmq.POLLIN)  # Arithmetic on the enum is slow.


class WorkerConnection:
    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        address: Address,
        on_message: Callable[[Message], None],
        on_loss: Callable[[str], None],
        silence_timeout_s: float,
        secret: str = "",
    ) -> None:
        self._context, self._address, self._secret = context, address, secret
        self._on_message = on_message
        self._on_loss = on_loss
        self._decoder = wire.Decoder(Tokens | Returned | Report, secret)
        # Silence is counted in polls, so a router that was itself held up loses no worker for it.
        self._silent_polls = max(2, round(silence_timeout_s / _POLL_INTERVAL_S))
        self._unanswered = self._losses = 0
        # The socket is watched by hand, because zmq.asyncio costs more for each message than the
        # message's tokens do.
        self._may_have_input, self._may_have_closed = asyncio.Event(), asyncio.Event()

    @property
    def is_silent(self) -> bool:
        return self._unanswered >= self._silent_polls

    def send(self, message: Message) -> None:
        """Queues a message without blocking."""
        self._socket.send(wire.encode(message, self._secret))
        self._may_have_input.set()  # ZMQ signals input only once, and a send can use that up.

    def poll(self) -> None:
        self.send(Poll(self._losses))

    def _lose(self, reason: str) -> None:
        self._on_loss(reason)
        # A worker that is still alive sees the count rise, and drops its requests.
        self._losses += 1
        self.poll()

    async def run(self) -> None:
        self._socket = dial(self._context, self._address, f"router-{secrets.token_hex(8)}")
        # A zmq.asyncio wrapper would close this behind its back. When collected, it would then
        # close whichever socket had taken its memory, and ZMQ's thread would block on that one.
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        loop = asyncio.get_running_loop()
        loop.add_reader(self._socket.fileno(), self._may_have_input.set)
        loop.add_reader(self._monitor.fileno(), self._may_have_closed.set)
        try:
            async with asyncio.TaskGroup() as tasks:
                for watch in (self._read, self._poll, self._watch_connection):
                    tasks.create_task(watch())
        finally:
            loop.remove_reader(self._socket.fileno())
            loop.remove_reader(self._monitor.fileno())
            self._socket.disable_monitor()
            self._monitor.close()
            self._socket.close()

    async def _read(self) -> None:
        while True:
            await self._may_have_input.wait()
            self._may_have_input.clear()
            while self._take_message():
                await asyncio.sleep(0)  # The tokens go out before the next message is read.

    def _take_message(self) -> bool:
        """Returns False if no message was waiting."""
        if not cast(int, self._socket.get(zmq.EVENTS)) & _READABLE:
            return False
        try:
            message = self._decoder.decode(self._socket.recv())
        except wire.WireError as error:
            # The message may have held tokens, so the worker's requests have to start again.
            log.warning("dropped a message from %s: %s", self._address, error)
            self._lose(f"it sent a broken message ({error})")
        else:
            self._unanswered = 0
            self._on_message(message)
        return True

    async def _poll(self) -> None:
        while True:
            self._unanswered += 1
            if self._unanswered == self._silent_polls:
                self._lose(f"it has been silent for {self._silent_polls * _POLL_INTERVAL_S:g} s")
            # Polls queue up for a worker that is away, so it gets few of them.
            if self._unanswered == 1 or self._unanswered % (self._silent_polls // 2) == 0:
                self.poll()
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def _watch_connection(self) -> None:
        while True:
            while not cast(int, self._monitor.get(zmq.EVENTS)) & _READABLE:
                await self._may_have_closed.wait()
                self._may_have_closed.clear()
            self._monitor.recv_multipart()
            while self._take_message():  # A report read after the loss would revive the worker.
                pass
            self._lose("its connection closed")
