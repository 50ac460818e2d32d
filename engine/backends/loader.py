"""Creates a backend from its name. Unlike registry.py, this module imports torch."""

import dataclasses

from engine.backends import interface as v1
from engine.backends.base import Attention, Backend, BackendOptions
from engine.backends.registry import attention_info, backend_info, resolve
from engine.backends.v1_adapter import adapt
from engine.errors import ConfigError


def create_backend(name: str, options: BackendOptions) -> Backend:
    info = backend_info(name)
    backend = resolve(name, info.factory)(options)
    if isinstance(backend, v1.Backend):
        return adapt(backend)
    if not isinstance(backend, Backend):
        raise ConfigError(f"backend: {name} ({info.factory}) did not return a Backend")
    return dataclasses.replace(
        backend,
        formats=info.formats,
        features=info.features,
        records_eager_steps=info.records_eager_steps,
    )


def with_attention(backend: Backend, name: str) -> Backend:
    """Returns the backend with the named attention backend in the place of its own attention."""
    info, runtime = attention_info(name), backend.runtime
    attention = resolve(name, info.factory, "attention_backend")(backend)
    if not isinstance(attention, Attention):
        raise ConfigError(f"attention_backend: {name} ({info.factory}) did not return an Attention")
    # Its work reaches a CPU's graph only through host calls. Left out, it would never run again.
    if not (info.can_capture if runtime.is_async else runtime.can_capture_host_calls):
        runtime.can_capture = False
    # A GPU's graph cannot hold a step with prompts, which may read its lengths on the host.
    records = backend.records_eager_steps and runtime.can_capture and not runtime.is_async
    return dataclasses.replace(backend, attention=attention, records_eager_steps=records)
