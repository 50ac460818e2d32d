"""Opening the transport that a worker's settings name."""

from torch import Tensor

from engine.config import WorkerSettings
from engine.worker.loop_queue import LoopQueue
from kvtransfer.transports.interface import Transport
from kvtransfer.transports.mooncake import MooncakeTransport
from kvtransfer.transports.zmq import ZmqTransport


def open_transport(settings: WorkerSettings, slots: Tensor, loop_queue: LoopQueue) -> Transport:
    if mooncake := settings.transfer.mooncake:
        return MooncakeTransport(slots, settings.address.host, mooncake, loop_queue)
    return ZmqTransport()
