"""The process that owns the pool's memory. A store's bytes die with the client that gave them."""

import ctypes
import importlib
import logging
import mmap
import os
import threading
import time
from typing import Any

from kvtransfer.store.mooncake import BEACON, BEACON_BYTES, StoreError, StoreSettings, open_store
from kvtransfer.store.spawn import join_parent

log = logging.getLogger("kvtransfer.store.segment_server")

_MADV_POPULATE_WRITE = 23
_TOUCH_BYTES = 16 << 20


class _Beacon:
    """A worker that can read it has reached the master, and this process's memory."""

    def __init__(self, store: Any) -> None:
        self._store, self._value = store, ctypes.create_string_buffer(BEACON_BYTES)
        self._pinned = importlib.import_module("mooncake.store").ReplicateConfig()
        self._pinned.with_hard_pin = True
        store.register_buffer(ctypes.addressof(self._value), BEACON_BYTES)

    def light(self) -> int:
        address = ctypes.addressof(self._value)
        return int(self._store.put_from(BEACON, address, BEACON_BYTES, self._pinned))

    def keep_lit(self) -> None:
        """The master forgets a holder's values when it has not heard from it for a while."""
        while True:
            time.sleep(1)
            if self._store.is_exist(BEACON) == 0:
                self.light()


def _touch(address: int, size_bytes: int) -> None:
    """A write to fresh pages is slow. This changes no byte, so the pool may be in use."""
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    first, end = address - address % mmap.PAGESIZE, address + size_bytes
    advise(first, end - first, mmap.MADV_HUGEPAGE)
    for start in range(first, end, _TOUCH_BYTES):
        advise(start, min(_TOUCH_BYTES, end - start), _MADV_POPULATE_WRITE)


def main() -> None:
    settings, link = join_parent(StoreSettings)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    beacon = _Beacon(store := open_store(settings))
    if code := beacon.light():
        raise StoreError(f"the pool takes no value (code {code})")
    # As the first value, it lies at the start of the memory.
    place = store.get_replica_desc(BEACON)[0].get_memory_descriptor().buffer_descriptor
    memory = place.buffer_address, settings.size_bytes
    threading.Thread(target=_touch, args=memory, daemon=True).start()
    threading.Thread(target=beacon.keep_lit, daemon=True).start()
    log.info("holds %d bytes for the master at %s", settings.size_bytes, settings.master)
    while True:  # The supervisor's test of life.
        link.send_bytes(b"")
        link.recv_bytes()


if __name__ == "__main__":
    main()
