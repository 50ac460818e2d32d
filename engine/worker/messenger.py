"""A rank's sockets: the one that listens on its kv_port, and the links that it dials.

Only the loop's thread may use them.
"""

import logging
import time
import weakref
from dataclasses import dataclass
from typing import Any

import zmq

from engine.config import WorkerSettings
from engine.errors import ConfigError
from engine.protocol import wire
from engine.protocol.address import Address
from engine.protocol.messages import MAX_IMAGES_BYTES, Counters, Message
from engine.protocol.sockets import dial, open_socket
from engine.scheduling.events import Peer, Received

log = logging.getLogger(__name__)

# A flood on one socket must not keep the loop from its steps.
_MESSAGES_A_PASS = 256
# A message may have this much beside its ids, mostly for a grammar. ZMQ hangs up on a longer one.
_MESSAGE_BYTES = 1 << 20
_ID_BYTES, _HASH_BYTES = 5, 34
# A link that is unused for this many handoff timeouts may lead to a worker that is gone for good.
_IDLE_TIMEOUTS = 40


@dataclass
class _Link:
    socket: "zmq.Socket[bytes]"
    close: "weakref.finalize[[], Messenger]"
    used_at: float = 0.0


class Messenger:
    def __init__(
        self, settings: WorkerSettings, epoch: str, counters: Counters, accepted: Any, replies: Any
    ) -> None:
        """`accepted` is the union of the messages on the kv_port, and `replies` of the links'."""
        self._settings, self._epoch, self._counters = settings, epoch, counters
        self._accepted = wire.Decoder(accepted, settings.secret)
        self._replies = wire.Decoder(replies, settings.secret)
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._links: dict[Address, _Link] = {}
        self._addresses: dict[zmq.Socket[bytes], Address] = {}
        self._rank_addresses: set[Address] = set()
        self._listener = self._listen()

    def wake_on(self, fileno: int) -> None:
        """Makes `receive` return as soon as this file is readable."""
        self._poller.register(fileno, zmq.POLLIN)

    def connect_rank(self, address: Address) -> None:
        """Links to another rank of this worker.

        That link has no heartbeats, since a step that a reconnection lost would hang the others.
        """
        socket = open_socket(self._context, zmq.DEALER, address)
        socket.connect(f"tcp://{address}")
        self._add_link(address, socket)
        self._rank_addresses.add(address)

    def send(self, peer: Peer, message: Message, payload: memoryview | None = None) -> None:
        """Never blocks, and does not copy `payload`. A peer that has gone misses the message."""
        parts: list[bytes | memoryview] = [wire.encode(message, self._settings.secret)]
        if payload is not None:
            parts.append(payload)
        if isinstance(peer, bytes):
            self._listener.send_multipart([peer, *parts], copy=payload is None)
            return
        if peer not in self._links:
            # The link has a name, so that the other end still knows us after a reconnect.
            self._add_link(peer, dial(self._context, peer, self._epoch))
        self._links[peer].used_at = time.monotonic()
        self._links[peer].socket.send_multipart(parts, copy=payload is None)

    def receive(self, timeout_ms: int) -> list[Received]:
        messages = []
        for socket, _ in self._poller.poll(timeout_ms):
            for _ in range(0 if isinstance(socket, int) else _MESSAGES_A_PASS):
                if not socket.getsockopt(zmq.EVENTS) & zmq.POLLIN:
                    break
                messages.append(self._read(socket))
        return messages

    def close_idle_links(self, now: float) -> None:
        limit_s = _IDLE_TIMEOUTS * self._settings.transfer.timeout_s
        for address, link in list(self._links.items()):
            if now - link.used_at > limit_s and address not in self._rank_addresses:
                del self._links[address], self._addresses[link.socket]
                self._poller.unregister(link.socket)
                link.close()

    def close(self) -> None:
        self._context.destroy()

    def _read(self, socket: "zmq.Socket[bytes]") -> Received:
        parts = socket.recv_multipart(copy=False)
        peer: Peer
        if socket is self._listener:
            peer, decoder = parts.pop(0).bytes, self._accepted
        else:
            peer, decoder = self._addresses[socket], self._replies
            self._links[peer].used_at = time.monotonic()
        try:
            message = decoder.decode(parts[0].bytes)
        except wire.WireError as error:
            self._counters.rejected_messages += 1
            count = self._counters.rejected_messages
            if count.bit_count() == 1:  # It logs ever more rarely, so a flood cannot fill the disk.
                log.warning("dropped a message (%d so far): %s", count, error)
            return Received(peer, None)
        return Received(peer, message, parts[1].buffer if len(parts) > 1 else None)

    def _add_link(self, address: Address, socket: "zmq.Socket[bytes]") -> None:
        self._links[address] = _Link(socket, self._watch(socket))
        self._addresses[socket] = address

    def _watch(self, socket: "zmq.Socket[bytes]") -> "weakref.finalize[[], Messenger]":
        self._poller.register(socket, zmq.POLLIN)
        # After a failed start nothing calls `close`, and the context would wait for this socket.
        return weakref.finalize(self, socket.close)

    def _listen(self) -> "zmq.Socket[bytes]":
        settings = self._settings
        socket = open_socket(self._context, zmq.ROUTER, settings.address)
        socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        socket.setsockopt(zmq.MAXMSGSIZE, _longest_message_bytes(settings))
        try:
            socket.bind(f"tcp://{settings.address}")
        except zmq.ZMQError as error:
            socket.close()
            raise ConfigError(
                f"{settings.role}.kv_port: {settings.engine_id} cannot listen on port"
                f" {settings.address.port} ({error.strerror}). Free it, or move the range"
            ) from error
        self._watch(socket)
        return socket


def _longest_message_bytes(settings: WorkerSettings) -> int:
    engine = settings.engine
    blocks = engine.capacity.blocks_for(engine.max_model_len)
    if engine.shard.rank == 0:  # Its longest message is a request.
        # Each of an image's spans has at least one token, and takes about as much as three ids.
        ids = engine.max_model_len * (4 if engine.model.vision else 1)
        return _MESSAGE_BYTES + _ID_BYTES * ids + (MAX_IMAGES_BYTES if engine.encodes_images else 0)
    token_ids = engine.max_step_tokens * (14 if engine.model.vision else 6)
    step_ids = engine.capacity.max_num_seqs * (12 + 2 * blocks) + token_ids
    return _MESSAGE_BYTES + _ID_BYTES * step_ids + _HASH_BYTES * 3 * blocks
