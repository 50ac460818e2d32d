# SHIM
from engine.backends.base import Backend
from engine.backends.runtime import DeviceMemory, Wait  # noqa: F401
from engine.backends.runtime import Runtime as Streams


def streams_of(backend: Backend) -> Streams:
    return backend.runtime
