"""Which backend a node runs, and which GPUs it can use. Backends are known only by their info."""

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.host.gpu_probe import Gpu, Gpus
from cluster.host.machine import Machine
from cluster.planning.model.attention import require_attention_on_node
from cluster.planning.node.slots import ROLES
from engine.backends.registry import auto_backends, backend_info
from engine.errors import ConfigError


class BackendChoice(msgspec.Struct, frozen=True):
    name: str
    note: str = ""
    gpus: tuple[Gpu, ...] = ()  # The node's workers share these out.
    warnings: tuple[str, ...] = ()
    shares_weights: bool = False  # Whether the node's workers hold one copy between them.


def auto_backend(on_gpu: bool) -> str:
    """Returns the first choice of `backend: auto`."""
    return auto_backends("cuda" if on_gpu else "cpu")[0]


def takes_gpus(backend: str) -> bool:
    return backend_info(backend).device == "cuda"


def needs_real_gpus(backend: str) -> bool:
    """A backend for GPUs does without them while an interpreter runs its kernels."""
    return takes_gpus(backend) and not backend_info(backend).emulated_by()


def choose_backend(config: ClusterConfig, name: str | None, machine: Machine) -> BackendChoice:
    """A `name` of None means `auto`. A backend that is named never falls back to another."""
    choice = _choose(config, name, machine)
    require_attention_on_node(config, choice.name)
    return choice


def _choose(config: ClusterConfig, name: str | None, machine: Machine) -> BackendChoice:
    asker = next((role for role in ROLES if config.section(role).gpus), None)
    warnings = []
    if name is None or takes_gpus(name):
        candidate = name or auto_backend(on_gpu=True)
        gpus = machine.find_gpus(candidate)
        if asker and not gpus.usable:
            raise ConfigError(f"{asker}.gpus: no GPU can be used: {gpus.reason}. Or remove the key")
        if name or gpus.usable:
            return _on_gpus(candidate, gpus)
        if gpus.is_fault:
            warnings.append(f"backend: running on the CPU, because {gpus.reason}")
    elif asker:
        raise ConfigError(f"{asker}.gpus: the `{name}` backend takes no GPUs. Remove the key")
    warnings += [
        f"{role}.gpu_memory_utilization: it has no effect without a GPU. See kv_cache_memory_bytes"
        for role in ROLES
        if config.section(role).gpu_memory_utilization
    ]
    chosen, fallback = name or auto_backend(on_gpu=False), auto_backends("cpu")[-1]
    if reason := backend_info(chosen).missing_reason(0):
        if name:
            raise ConfigError(f"backend: {reason}. Or write `backend: {fallback}`, which is slow")
        warnings.append(f"backend: running the slow `{fallback}` backend, because {reason}")
        chosen = fallback
    info = backend_info(chosen)
    return BackendChoice(chosen, info.note(), (), tuple(warnings), info.shares_weights())


def _on_gpus(name: str, gpus: Gpus) -> BackendChoice:
    info = backend_info(name)
    if variable := info.emulated_by():
        if reason := info.missing_reason(0):
            raise ConfigError(f"backend: {reason}")
        warning = (
            f"backend: {variable} is set, so the kernels run in Python on the CPU."
            " That is for tests, on tiny models"
        )
        return BackendChoice(name, "interpreted", gpus.usable, (warning,))
    if not gpus.usable:
        raise ConfigError(
            f"backend: {name} needs a GPU, but {gpus.reason}."
            f" Or write `backend: {auto_backend(on_gpu=False)}`"
        )
    return BackendChoice(name, info.note(), gpus.usable)
