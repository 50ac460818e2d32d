"""The prefill worker's process: its model, and the packing and sending of frames."""

import functools
from collections.abc import Callable, Sequence

from engine.messages import Message, Prefill
from engine.plan import StepPlan
from engine.runner import Sampled
from engine.settings import WorkerSettings
from engine.worker import Worker
from kvtransfer.copiers import make_copier
from kvtransfer.protocol import Fingerprint, Frame, ToSender
from kvtransfer.sender import Pack
from kvtransfer.transports.factory import open_transport
from prefill.role import PrefillRole


class PrefillWorker(Worker):
    role: PrefillRole

    def __init__(self, settings: WorkerSettings) -> None:
        super().__init__(settings, Prefill | ToSender)
        self._copier = make_copier(self.runner, settings)
        self._transport = open_transport(settings, self._copier.slots, self.mailbox)
        names = self._transport.name, self._copier.checksum_name
        self.role = PrefillRole(self, Fingerprint.of(settings.engine.model, *names))
        self._group_ending_at = {g[-1]: index for index, g in enumerate(self.role.layout.groups)}

    def offer(self, pack: Pack, blocks: Sequence[int], packed: Callable[[], None]) -> None:
        data = self._copier.slots[pack.slot, : self.role.layout.size_bytes(pack.extent)]

        def send(checksum: int) -> None:
            packed()
            remote = self._transport.expose(data)
            frame = Frame(pack.key, self.epoch, pack.serial, pack.extent, checksum, remote)
            self.send(pack.peer, frame, None if remote else data.numpy().data)

        self.copies.submit(functools.partial(self._copier.pack, data, blocks, pack.extent), send)

    def send_after_frames(self, peer: bytes, message: Message) -> None:
        self.copies.after(lambda: None, functools.partial(self.send, peer, message))

    def _step(self, plan: StepPlan) -> Sampled:
        def layer_cached(layer: int) -> None:
            if (group := self._group_ending_at.get(layer)) is not None:
                # Only once the device has written it, or a frame could be packed too early.
                announce = functools.partial(self.role.announce, plan, group)
                self.results.after(self.runner.streams.mark(), announce)

        return self.runner.start(plan, layer_cached)

    def close(self) -> None:
        self._transport.close()
        super().close()
