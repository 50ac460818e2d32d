"""ZMQ sockets, set up alike for every link."""

from typing import Any, TypeVar

import zmq

from engine.address import Address

SocketT = TypeVar("SocketT", bound="zmq.Socket[Any]")


def open_socket(context: "zmq.Context[SocketT]", kind: int, address: Address) -> SocketT:
    socket = context.socket(kind)
    socket.setsockopt(zmq.IPV6, address.is_ipv6)
    socket.setsockopt(zmq.LINGER, 0)
    # A send must neither block nor drop. Credits and the router's admission bound the queues.
    socket.setsockopt(zmq.SNDHWM, 0)
    return socket
