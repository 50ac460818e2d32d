"""A router's copy of the responses that it has saved, for the next dispatcher.

So a stored response outlives the death of either process.
"""

from collections import OrderedDict
from collections.abc import Callable

from engine.protocol.messages import Message
from router.config import RouterConfig
from router.session.queries import SaveResponse

_SAVE_BYTES = 1000  # This is about what a save takes besides its data.


class ResponseBackup:
    def __init__(self, config: RouterConfig, send: Callable[[Message], None]) -> None:
        self.config, self._send = config, send
        # The keys are response ids. Each save comes with its time, and the oldest is first.
        self._saves: OrderedDict[str, tuple[SaveResponse, float]] = OrderedDict()
        self._unsent: set[str] = set()
        self._size_bytes = 0
        self._epoch = ""
        self._is_connected = False

    def save(self, save: SaveResponse, now: float) -> None:
        self.forget(save.response_id)
        self._saves[save.response_id] = save, now
        self._size_bytes += _size_bytes(save)
        if self._is_connected:
            self._send(save)
        else:
            self._unsent.add(save.response_id)
        self.drop_old(now)

    def forget(self, response_id: str) -> None:
        if entry := self._saves.pop(response_id, None):
            self._size_bytes -= _size_bytes(entry[0])
            self._unsent.discard(response_id)

    def drop_old(self, now: float) -> None:
        """The routers' copies together are as large as the store."""
        most_bytes = self.config.response_store_size // self.config.replicas
        while self._saves:
            save, saved_at = next(iter(self._saves.values()))
            if self._size_bytes <= most_bytes and now - saved_at < self.config.response_store_ttl_s:
                return
            self.forget(save.response_id)

    def connect(self, epoch: str) -> None:
        """Sends a session's dispatcher what it lacks."""
        for response_id, (save, _) in self._saves.items():
            if epoch != self._epoch or response_id in self._unsent:
                self._send(save)
        self._epoch, self._is_connected = epoch, True
        self._unsent.clear()

    def disconnect(self) -> None:
        self._is_connected = False


def _size_bytes(save: SaveResponse) -> int:
    data_bytes = len(save.response) + sum(map(len, save.own.values()))
    return data_bytes + 100 * len(save.earlier) + _SAVE_BYTES
