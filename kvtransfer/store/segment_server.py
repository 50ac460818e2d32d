"""The process that owns the KV store's memory, which in Mooncake is lent by a client."""

import ctypes
import importlib
import logging
import mmap
import threading
import time
from typing import Any

from engine.child_process import join_parent
from kvtransfer.store.mooncake import (
    HEALTH_KEY,
    HEALTH_VALUE_BYTES,
    StoreError,
    StoreSettings,
    open_store,
)

log = logging.getLogger("kvtransfer.store.segment_server")

_MADV_POPULATE_WRITE = 23
_TOUCH_BYTES, _TOUCH_PAUSE_S = 16 << 20, 0.005


class _HealthKey:
    """A worker that can read this key has reached the master, and this process's memory."""

    def __init__(self, store: Any) -> None:
        self._store, self._value = store, ctypes.create_string_buffer(HEALTH_VALUE_BYTES)
        self._pinned = importlib.import_module("mooncake.store").ReplicateConfig()
        self._pinned.with_hard_pin = True
        store.register_buffer(ctypes.addressof(self._value), HEALTH_VALUE_BYTES)

    def write(self) -> int:
        address = ctypes.addressof(self._value)
        return int(self._store.put_from(HEALTH_KEY, address, HEALTH_VALUE_BYTES, self._pinned))

    def keep_written(self) -> None:
        """The master forgets the values of a segment server that has been silent for a while."""
        while True:
            time.sleep(1)
            if self._store.is_exist(HEALTH_KEY) == 0:
                self.write()


def _touch(address: int, size_bytes: int) -> None:
    """A write to fresh pages is slow. This changes no byte, so the store may be in use."""
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    first, end = address - address % mmap.PAGESIZE, address + size_bytes
    advise(first, end - first, mmap.MADV_HUGEPAGE)
    for start in range(first, end, _TOUCH_BYTES):
        advise(start, min(_TOUCH_BYTES, end - start), _MADV_POPULATE_WRITE)
        # At a low priority instead, a busy CPU would hold it up with the address space locked.
        time.sleep(_TOUCH_PAUSE_S)


def main() -> None:
    settings, connection = join_parent(StoreSettings)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    health_key = _HealthKey(store := open_store(settings))
    if code := health_key.write():
        raise StoreError(f"the KV store takes no value (code {code})")
    # The health key's value is the first, so it lies at the start of the memory.
    place = store.get_replica_desc(HEALTH_KEY)[0].get_memory_descriptor().buffer_descriptor
    memory = place.buffer_address, settings.size_bytes
    threading.Thread(target=_touch, args=memory, daemon=True).start()
    threading.Thread(target=health_key.keep_written, daemon=True).start()
    log.info("holds %d bytes for the master at %s", settings.size_bytes, settings.master)
    while True:  # This answers the supervisor's probes.
        connection.send_bytes(b"")
        connection.recv_bytes()


if __name__ == "__main__":
    main()
