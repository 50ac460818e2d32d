"""Backends and attention backends by name: those built in, and those that packages register."""

import functools
import pkgutil
from importlib.metadata import entry_points
from types import MappingProxyType
from typing import Any

from engine.backends.attention_info import AttentionInfo
from engine.backends.cpu import native, shared_memory
from engine.backends.info import (
    ALL_FEATURES,
    ALL_FORMATS,
    GPU_STEP_COSTS,
    V1_FEATURES,
    BackendInfo,
    DeviceKind,
)
from engine.backends.sdpa import SDPA
from engine.backends.triton import availability
from engine.errors import ConfigError

# An entry point of this group names a BackendInfo.
GROUP = "kvbaton.backends.v2"
# An entry point of this group names a subclass of engine.backends.interface.Backend.
V1_GROUP = "kvbaton.backends"
# An entry point of this group names an AttentionInfo.
ATTENTION_GROUP = "kvbaton.attention_backends"

_BUILT_IN_ATTENTION = MappingProxyType({"sdpa": SDPA})
_BUILT_IN = MappingProxyType(
    {
        "triton": BackendInfo(
            "engine.backends.triton.backend:triton_backend",
            device="cuda",
            is_async=True,
            formats=ALL_FORMATS,
            features=ALL_FEATURES,
            step_costs=GPU_STEP_COSTS,
            missing_reason=availability.missing_reason,
            emulated_by=availability.emulated_by,
            can_be_batch_invariant=True,
        ),
        "cpu": BackendInfo(
            "engine.backends.cpu.backend:cpu_backend",
            formats=ALL_FORMATS,
            features=ALL_FEATURES,
            missing_reason=lambda driver_cuda: native.missing_reason(),
            note=lambda: f"{native.choose_instruction_set()} kernels",
            records_eager_steps=True,
            shares_weights=shared_memory.can_share,
            can_be_batch_invariant=True,
        ),
        "reference": BackendInfo(
            "engine.backends.reference.backend:reference_backend",
            features=ALL_FEATURES,
            note=lambda: "slow",
        ),
    }
)


def auto_backends(device: DeviceKind) -> tuple[str, ...]:
    """The backends that `backend: auto` tries on this kind of device, the fastest first."""
    return tuple(name for name, info in _BUILT_IN.items() if info.device == device)


def backend_info(name: str) -> BackendInfo:
    """Imports no torch, so a cluster file can be checked and planned without it."""
    return _BUILT_IN.get(name) or _plug_in_info(name)


@functools.cache  # Listing entry points reads the metadata of every installed package.
def _plug_in_info(name: str) -> BackendInfo:
    current, v1 = entry_points(group=GROUP), entry_points(group=V1_GROUP)
    if name in current.names:
        info = resolve(name, current[name].value)
        if not isinstance(info, BackendInfo):
            raise ConfigError(f"backend: {name} ({current[name].value}) is not a BackendInfo")
        return info
    if name in v1.names:
        # Its features show only once its class is imported, so a worker checks them.
        return BackendInfo(v1[name].value, features=V1_FEATURES)
    known = ", ".join(sorted({*_BUILT_IN, *current.names, *v1.names}))
    raise ConfigError(f"backend: no backend named {name!r} is installed. Use one of: auto, {known}")


def attention_names() -> list[str]:
    return sorted({*_BUILT_IN_ATTENTION, *entry_points(group=ATTENTION_GROUP).names})


def attention_info(name: str) -> AttentionInfo:
    """Like `backend_info`, it imports no torch."""
    if name in _BUILT_IN_ATTENTION:
        return _BUILT_IN_ATTENTION[name]
    installed = entry_points(group=ATTENTION_GROUP)
    if name not in installed.names:
        raise ConfigError(
            f"attention_backend: no attention backend named {name!r} is installed."
            f" Use one of: auto, {', '.join(attention_names())}"
        )
    target = installed[name].value
    if not isinstance(info := resolve(name, target, "attention_backend"), AttentionInfo):
        raise ConfigError(f"attention_backend: {name} ({target}) is not an AttentionInfo")
    return info


def resolve(name: str, target: str, key: str = "backend") -> Any:
    """Imports the "module:name" that a plug-in has registered. `key` chose it in the file."""
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"{key}: {name} ({target}) cannot be loaded: {error}") from error
