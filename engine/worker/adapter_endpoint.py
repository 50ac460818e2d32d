"""Loads LoRA adapters beside the steps. Only the copy into a slot comes between two of them."""

import logging

from engine.errors import AdapterError
from engine.lora.files import read_adapter
from engine.lora.slots import LoraSlots, ShardedAdapter
from engine.scheduling.events import LoadAdapter
from engine.worker.rank import Endpoint, Operations, Rank, Reply
from engine.worker.serial_executor import SerialExecutor

log = logging.getLogger(__name__)


def attach_adapter_endpoint(rank: Rank) -> None:
    """Does nothing for a model without slots."""
    if slots := rank.runner.loaded.lora:
        rank.attach(_AdapterEndpoint(rank, slots))


class _AdapterEndpoint(Endpoint):
    def __init__(self, rank: Rank, slots: LoraSlots) -> None:
        self._rank, self._slots = rank, slots
        self._reader = SerialExecutor("adapters", rank.loop_queue, may_wait=True)

    @property
    def operations(self) -> Operations:
        return {LoadAdapter: self._load}

    def close(self) -> None:
        self._reader.close()

    def _load(self, op: LoadAdapter, reply: Reply) -> None:
        def read() -> ShardedAdapter | str:
            try:
                return self._slots.shard(read_adapter(op.adapter, self._slots.targets))
            except AdapterError as error:
                log.error("cannot load the adapter %s: %s", op.adapter.name, error)
                return str(error)

        def write(adapter: ShardedAdapter | str) -> None:
            if isinstance(adapter, str):
                return reply(adapter)
            log.info("loads the adapter %s into slot %d", op.adapter.name, op.slot)
            self._rank.between_steps(
                lambda: self._slots.write(op.slot, adapter), lambda _: reply("")
            )

        self._reader.submit(read, write)
