"""Creates a backend from its name. Unlike registry.py, this module imports torch."""

import dataclasses

from engine.backends import interface as v1
from engine.backends.base import Backend, BackendOptions
from engine.backends.registry import backend_info, resolve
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
