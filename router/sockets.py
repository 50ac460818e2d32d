"""ZMQ sockets on the event loop.

They are watched by hand, because zmq.asyncio costs more for each message than its tokens do.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import zmq

from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import Message
from engine.protocol.sockets import dial

log = logging.getLogger(__name__)

T = TypeVar("T")

LARGE_BYTES = 1 << 20  # Signing so much takes a millisecond, and no stream should wait for more.
_READABLE = int(zmq.POLLIN)  # Arithmetic on the enum is slow.


class SocketReader:
    """Calls `take` for each message that a socket has, and `take` must receive it."""

    def __init__(self, socket: "zmq.Socket[bytes]", take: Callable[[], None]) -> None:
        self._socket, self._take = socket, take
        self._failure: asyncio.Future[None] | None = None  # `run` waits for it.
        self._will_look = self._is_paused = False

    def look_again(self) -> None:
        """ZMQ signals input only once, and a send can use that up. So this follows each send."""
        if self._failure and not self._will_look:
            self._will_look = True
            self._failure.get_loop().call_soon(self._look_when_due)

    def take_one(self) -> bool:
        """Returns False if no message was waiting."""
        if not cast(int, self._socket.get(zmq.EVENTS)) & _READABLE:
            return False
        self._take()
        return True

    def finish_in_thread(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """Lets `take` leave slow work to a thread. No further message is read before `then`."""

        def resume(result: "asyncio.Future[T]") -> None:
            self._is_paused = False
            self._guarded(lambda: then(result.result()))
            self.look_again()

        self._is_paused = True
        asyncio.get_running_loop().run_in_executor(None, work).add_done_callback(resume)

    async def run(self) -> None:
        """Raises what `take` raises. It reads in callbacks, which cost less than waking a task."""
        loop = asyncio.get_running_loop()
        self._failure = loop.create_future()
        loop.add_reader(self._socket.fileno(), self._look)
        self.look_again()
        try:
            await self._failure
        finally:
            self._failure = None
            loop.remove_reader(self._socket.fileno())

    def _look_when_due(self) -> None:
        self._will_look = False
        self._look()

    def _look(self) -> None:
        if not (self._will_look or self._is_paused) and self._guarded(self.take_one):
            self.look_again()  # The tokens go out before the next message is read.

    def _guarded(self, call: Callable[[], T]) -> T | None:
        """Makes the call only while `run` waits, which then raises any error."""
        if self._failure and not self._failure.done():
            try:
                return call()
            except Exception as error:
                self._failure.set_exception(error)
        return None


class Connection:
    """A connection that this process has dialled. It is closed when `run` ends."""

    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        address: Address,
        name: str,
        accepted: Any,
        secret: str,
        on_message: Callable[[Message], None],
        on_loss: Callable[[str], None],
    ) -> None:
        """`on_loss` is told why a message may have been lost. The connection is then made again."""
        self._address, self._secret = address, secret
        self._on_message, self._on_loss = on_message, on_loss
        self._decoder = wire.Decoder(accepted, secret)
        self._socket = dial(context, address, name)
        # A zmq.asyncio wrapper would close this behind its back. When collected, it would then
        # close whichever socket had taken its memory, and ZMQ's thread would block on that one.
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._reader = SocketReader(self._socket, self._take_message)
        self._unsent: deque[asyncio.Future[bytes]] = deque()  # They are in the order of `send`.

    def send(self, message: Message, file_bytes: int = 0) -> None:
        """Queues a message without blocking. One with large files is signed in a thread."""
        is_large = file_bytes > LARGE_BYTES
        if not (is_large or self._unsent):
            return self._write(wire.encode(message, self._secret))
        loop = asyncio.get_running_loop()
        if is_large:
            data = loop.run_in_executor(None, wire.encode, message, self._secret)
        else:
            (data := loop.create_future()).set_result(wire.encode(message, self._secret))
        self._unsent.append(data)
        data.add_done_callback(self._write_encoded)

    async def run(self, work: Awaitable[object]) -> None:
        """Reads messages until `work` has ended."""
        try:
            async with asyncio.TaskGroup() as tasks:
                readers = self._reader, SocketReader(self._monitor, self._take_disconnect)
                reading = [tasks.create_task(reader.run()) for reader in readers]
                await work
                for task in reading:
                    task.cancel()
        finally:
            self._unsent.clear()
            self._socket.disable_monitor()
            self._monitor.close()
            self._socket.close()

    def _write(self, data: bytes) -> None:
        self._socket.send(data)
        self._reader.look_again()

    def _write_encoded(self, _: object) -> None:
        while self._unsent and self._unsent[0].done():
            self._write(self._unsent.popleft().result())

    def _take_message(self) -> None:
        try:
            message = self._decoder.decode(self._socket.recv())
        except wire.WireError as error:
            log.warning("dropped a message from %s: %s", self._address, error)
            self._on_loss(f"it sent a broken message ({error})")
        else:
            self._on_message(message)

    def _take_disconnect(self) -> None:
        self._monitor.recv_multipart()
        while self._reader.take_one():  # A message read after the loss would revive the peer.
            pass
        self._on_loss("its connection closed")
