"""ZMQ sockets, set up alike for every link."""

from typing import Any, TypeVar

import zmq

from engine.protocol.address import Address

SocketT = TypeVar("SocketT", bound="zmq.Socket[Any]")

_HEARTBEAT_MS, _SILENCE_MS = 1000, 9000


def open_socket(context: "zmq.Context[SocketT]", kind: int, address: Address) -> SocketT:
    socket = context.socket(kind)
    socket.setsockopt(zmq.IPV6, address.is_ipv6)
    socket.setsockopt(zmq.LINGER, 0)
    # A send must neither block nor drop. Credits and the dispatcher's admission bound the queues.
    socket.setsockopt(zmq.SNDHWM, 0)
    return socket


def dial(context: "zmq.Context[SocketT]", address: Address, name: str) -> SocketT:
    """Opens a lasting link to a worker.

    Both ends give up a connection that has gone silent, and this end makes a new one. TCP alone
    would take minutes to recover from a cut link, and would never notice a damaged length field.
    """
    socket = open_socket(context, zmq.DEALER, address)
    socket.setsockopt(zmq.ROUTING_ID, name.encode())
    socket.setsockopt(zmq.RCVHWM, 0)  # A full queue would hold up the heartbeats too.
    socket.setsockopt(zmq.HEARTBEAT_IVL, _HEARTBEAT_MS)
    for option in (zmq.HEARTBEAT_TIMEOUT, zmq.HEARTBEAT_TTL, zmq.HANDSHAKE_IVL):
        socket.setsockopt(option, _SILENCE_MS)
    socket.setsockopt(zmq.CONNECT_TIMEOUT, 2000)
    socket.connect(f"tcp://{address}")
    return socket
