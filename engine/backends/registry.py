"""Backends by name: the built-in ones, and those that installed packages register."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any

from engine.errors import ConfigError

GROUP = "kvbaton.backends"
_BUILT_IN = (
    EntryPoint("cpu", "engine.backends.cpu.backend:CpuBackend", GROUP),
    EntryPoint("triton", "engine.backends.triton.backend:TritonBackend", GROUP),
    EntryPoint("reference", "engine.backends.reference:ReferenceBackend", GROUP),
)


def find_backend(name: str) -> EntryPoint:
    """Imports nothing, so a cluster file can be checked without torch."""
    known = {entry.name: entry for entry in (*entry_points(group=GROUP), *_BUILT_IN)}
    if name not in known:
        raise ConfigError(
            f"backend: no backend named {name!r} is installed."
            f" Use one of: auto, {', '.join(sorted(known))}"
        )
    return known[name]


def load_backend(name: str) -> Any:
    """The backend's class."""
    entry = find_backend(name)
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"backend: {name} ({entry.value}) cannot be loaded: {error}") from error
