"""The dispatcher's socket for the routers."""

import asyncio
import functools
import logging
from collections.abc import Callable

import zmq

from engine.errors import ConfigError
from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import Message
from engine.protocol.sockets import open_socket
from router.session.messages import Hello, Pause, Submit, Withdraw
from router.session.queries import AdapterChanges, Call, SaveResponse, Synced
from router.sockets import LARGE_BYTES, SocketReader

log = logging.getLogger(__name__)

_MAX_MESSAGE_BYTES = 1 << 30  # ZMQ hangs up on a longer one.


class Listener:
    def __init__(
        self,
        address: Address,
        secret: str,
        on_message: Callable[[bytes, Message | None], None],
        on_loss: Callable[[bytes], None],
    ) -> None:
        """A damaged message is None. `on_loss` hears of a peer that has gone, after `send`."""
        self._secret, self._on_message, self._on_loss = secret, on_message, on_loss
        self._decoder = wire.Decoder(
            Hello | Submit | Withdraw | Pause | Call | SaveResponse | Synced | AdapterChanges,
            secret,
        )
        self._context = zmq.Context()
        self._socket = open_socket(self._context, zmq.ROUTER, address)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)  # A send then shows that a peer has gone.
        self._socket.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE_BYTES)
        try:
            self._socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self.close()
            raise ConfigError(
                f"the dispatcher cannot listen on {address} ({error.strerror})"
            ) from error
        port = self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
        self.address = Address(address.host, int(port))
        self._reader = SocketReader(self._socket, self._take_message)
        self._rejected = 0
        self.run = self._reader.run

    def send(self, peer: bytes, message: Message) -> bool:
        """Queues a message without blocking. Returns False if the peer has gone."""
        self._reader.look_again()
        try:
            self._socket.send(peer, zmq.SNDMORE)
            self._socket.send(wire.encode(message, self._secret))
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            asyncio.get_running_loop().call_soon(self._on_loss, peer)
            return False
        return True

    def close(self) -> None:
        self._context.destroy()

    def _take_message(self) -> None:
        peer, data, *_ = self._socket.recv_multipart()
        if len(data) > LARGE_BYTES:
            then = functools.partial(self._on_message, peer)
            self._reader.finish_in_thread(functools.partial(self._decode, data), then)
        else:
            self._on_message(peer, self._decode(data))

    def _decode(self, data: bytes) -> Message | None:
        try:
            return self._decoder.decode(data)
        except wire.WireError as error:
            self._rejected += 1
            if self._rejected.bit_count() == 1:  # It logs ever more rarely, to spare the disk.
                log.warning("dropped a message (%d so far): %s", self._rejected, error)
            return None
