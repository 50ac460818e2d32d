"""Opening the transport that a worker's settings name."""

from torch import Tensor

from engine.mailbox import Mailbox
from engine.settings import WorkerSettings
from kvtransfer.transports.inline import InlineTransport
from kvtransfer.transports.interface import Transport
from kvtransfer.transports.mooncake import MooncakeTransport


def open_transport(settings: WorkerSettings, slots: Tensor, mailbox: Mailbox) -> Transport:
    if mooncake := settings.transfer.mooncake:
        return MooncakeTransport(slots, settings.address.host, mooncake, mailbox)
    return InlineTransport()
