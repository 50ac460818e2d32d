"""The process that calls the KV store for one prefill rank, through a buffer that the two share.

Mooncake's calls cannot be cancelled, but a process can be killed. A call that meets a frozen
segment server spins on a core for a minute, and its bytes may still land after that. Connecting
holds the GIL.
"""

import ctypes
import hashlib
import mmap
import os
import threading
import time
from collections.abc import Sequence

import msgspec
import xxhash

from engine.child_process import join_parent
from kvtransfer.store.mooncake import (
    HEALTH_KEY,
    HEALTH_VALUE_BYTES,
    StoreError,
    StoreSettings,
    open_store,
)
from kvtransfer.store.ops import ErrorKind, Find, Get, Outcome, Probe, Put, Remove, StoreCall

# These are Mooncake's error codes.
_NO_ROOM, _TOO_LARGE = -200, -600
# The value was half written, was not there, or became free to be evicted as it was read.
_ABSENT = (-703, -704, -707)
# A full store refuses a write, and evicts for it within 10 ms.
_PUT_PAUSES_S = 0, 0.012, 0.012, 0.012
# Mooncake's calls spin while they wait, against the threads that move the bytes.
_NICENESS = 10


class ClientProcessSettings(msgspec.Struct, frozen=True):
    store: StoreSettings
    buffer_file: int  # The process inherits this descriptor.
    part_bytes: int  # A value is this much KV, and then its checksum.
    value_bytes: int
    namespace: str
    secret: str


class _ClientProcess:
    def __init__(self, settings: ClientProcessSettings) -> None:
        self._settings, self._store = settings, open_store(settings.store)
        self._buffer = memoryview(mmap.mmap(settings.buffer_file, 0))
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))
        if code := self._store.register_buffer(self._address, len(self._buffer)):
            raise StoreError(f"Mooncake could not register memory (code {code})")
        # With the secret, whoever lists the keys cannot test them against a guessed prompt.
        self._key_hasher = hashlib.blake2b(
            settings.namespace.encode(), digest_size=32, key=settings.secret.encode()
        )

    def execute(self, call: StoreCall) -> Outcome:
        keys = [self._key(block_hash) for block_hash in call.hashes]
        match call:
            case Probe():
                [code] = self._store.batch_get_into(
                    [HEALTH_KEY], [self._address], [HEALTH_VALUE_BYTES]
                )
                return _error("reading the health key", code) if code < 0 else Outcome()
            case Find():
                codes = self._store.batch_is_exist(keys)
                if min(codes) < 0:
                    return _error("a lookup", min(codes))
                return Outcome(tuple(place for place, code in enumerate(codes) if not code))
            case Get():
                return self._get(keys)
            case Put():
                return self._put(keys)
            case Remove():
                self._store.batch_remove(keys, True)  # This also removes values under a lease.
                return Outcome()

    def _get(self, keys: list[str]) -> Outcome:
        codes = self._store.batch_get_into(keys, *self._places(keys))
        if failed := [code for code in codes if code < 0 and code not in (*_ABSENT, _TOO_LARGE)]:
            return _error("a read", failed[0])
        for place, (key, code) in enumerate(zip(keys, codes, strict=True)):
            stored, checksum = self._checksums(place, key)
            if code != self._settings.value_bytes or stored != checksum:
                error_kind: ErrorKind | None = None if code in _ABSENT else "corrupt"
                return Outcome(tuple(range(place, len(keys))), error_kind)
        return Outcome()

    def _put(self, keys: list[str]) -> Outcome:
        for place, key in enumerate(keys):
            stored, checksum = self._checksums(place, key)
            stored[:] = checksum
        for pause_s in _PUT_PAUSES_S:
            time.sleep(pause_s)
            # A key that the store has already is skipped.
            codes = self._store.batch_put_from(keys, *self._places(keys))
            if _NO_ROOM not in codes:
                break
        if failed := [code for code in codes if code not in (0, _NO_ROOM)]:
            return _error("a write", failed[0])
        missing = tuple(place for place, code in enumerate(codes) if code)
        return Outcome(missing, "full" if missing else None)

    def _key(self, block_hash: bytes) -> str:
        (hasher := self._key_hasher.copy()).update(block_hash)
        return hasher.hexdigest()

    def _places(self, keys: Sequence[str]) -> tuple[list[int], list[int]]:
        size = self._settings.value_bytes
        return [self._address + size * place for place in range(len(keys))], [size] * len(keys)

    def _checksums(self, place: int, key: str) -> tuple[memoryview, bytes]:
        """Returns the stored checksum and the right one, which covers the key as well."""
        part, size = self._settings.part_bytes, self._settings.value_bytes
        value = self._buffer[place * size :][:size]
        checksum = xxhash.xxh3_64(key.encode())
        checksum.update(value[:part])
        return value[part:], checksum.digest()


def _error(what: str, code: int) -> Outcome:
    return Outcome((), "error", f"{what} failed with Mooncake's code {code}")


def main() -> None:
    settings, connection = join_parent(ClientProcessSettings)
    try:
        client, started = _ClientProcess(settings), Outcome()
    except (StoreError, ImportError) as error:
        started = Outcome((), "error", str(error))
    # The priority is lowered after Mooncake has started, or its threads would inherit it.
    niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)
    connection.send_bytes(msgspec.msgpack.encode(started))
    calls: msgspec.msgpack.Decoder[StoreCall] = msgspec.msgpack.Decoder(StoreCall)
    while not started.error_kind:
        outcome = client.execute(calls.decode(connection.recv_bytes()))
        connection.send_bytes(msgspec.msgpack.encode(outcome))


if __name__ == "__main__":
    main()
