"""Opening the transport that a worker's settings name."""

from engine.mailbox import Mailbox
from engine.settings import WorkerSettings
from kvtransfer.protocol import CREDITS_PER_PEER, Layout
from kvtransfer.transports.inline import InlineTransport
from kvtransfer.transports.interface import Transport
from kvtransfer.transports.mooncake import MooncakeTransport


def slot_shape(settings: WorkerSettings) -> tuple[int, int]:
    """A worker's frame slots, and the bytes in each."""
    layout = Layout(settings.engine.model.cache_specs)
    return CREDITS_PER_PEER * settings.transfer.peers, layout.frame_bytes


def open_transport(settings: WorkerSettings, mailbox: Mailbox) -> Transport:
    if mooncake := settings.transfer.mooncake:
        return MooncakeTransport(*slot_shape(settings), settings.address.host, mooncake, mailbox)
    return InlineTransport(*slot_shape(settings))
