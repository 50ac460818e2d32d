"""The table of transports, with what the planner has to know of each. It imports no torch.

A new transport is a subclass of `Transport` in a file of its own, and a row here.
"""

import sys
from collections.abc import Callable
from types import MappingProxyType

import msgspec

from kvtransfer.transports import mooncake_setup


class PortNeeds(msgspec.Struct, frozen=True):
    """The ports that a library listens on, within a range that the port plan gives it."""

    least: int = 0  # Each process needs a range of at least this many ports.
    per_start: int = 0  # This many of them must be free whenever the process starts.
    ignored: range = range(0)  # The library ignores a range that has an end among these ports.


class TransportInfo(msgspec.Struct, frozen=True):
    name: str
    title: str  # Messages and tables spell the name like this.
    implementation: str  # It names the `Transport` subclass, as "module:class".
    ports: PortNeeds = PortNeeds()  # They come on top of each rank's kv_port.
    needs_landing_slots: bool = False  # Without them, frames land in the transport's own buffers.
    # Whether a decode rank reads a frame where it was staged. That works only within a host.
    is_read_in_place: bool = False
    takes_protocol: bool = False  # If so, it reads kv_transfer.protocol and kv_transfer.device.
    exposure: str = ""  # This tells the user what the transport opens to the network.
    # This says why the transport's library does not load on this host, or returns None.
    missing_reason: Callable[[], str | None] = lambda: None
    # This takes the protocol, the device and whether frames are on a GPU, and returns any error.
    setup_problem: Callable[[str, str, bool], str | None] = lambda protocol, device, on_gpu: None


def _ipc_missing_reason() -> str | None:
    return None if sys.platform == "linux" else "IPC needs Linux"


def _ipc_setup_problem(protocol: str, device: str, on_gpu: bool) -> str | None:
    reason = _ipc_missing_reason()
    return reason and f"kv_transfer.transport: {reason}. Write `transport: zmq`"


_IPC = TransportInfo(
    "ipc",
    "IPC",
    "kvtransfer.transports.ipc:IpcTransport",
    is_read_in_place=True,
    missing_reason=_ipc_missing_reason,
    setup_problem=_ipc_setup_problem,
)
_ZMQ = TransportInfo("zmq", "ZMQ", "kvtransfer.transports.zmq:ZmqTransport")
_MOONCAKE = TransportInfo(
    "mooncake",
    "Mooncake",
    "kvtransfer.transports.mooncake:MooncakeTransport",
    PortNeeds(
        mooncake_setup.MIN_PORTS, mooncake_setup.PORTS_PER_START, mooncake_setup.IGNORED_PORTS
    ),
    needs_landing_slots=True,
    takes_protocol=True,
    exposure="it listens on every interface, without authentication",
    missing_reason=mooncake_setup.missing_reason,
    setup_problem=mooncake_setup.setup_problem,
)

TRANSPORTS = MappingProxyType({info.name: info for info in (_IPC, _MOONCAKE, _ZMQ)})
# `transport: auto` takes the first two where they can run, and otherwise the last.
WITHIN_HOST, BETWEEN_HOSTS, DEFAULT_TRANSPORT = _IPC, _MOONCAKE, _ZMQ


def transport_info(name: str) -> TransportInfo:
    return TRANSPORTS[name]
