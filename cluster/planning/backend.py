"""Which backend a cluster runs on, and on which GPUs."""

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.host.gpu_probe import Gpus
from cluster.host.machine import Machine
from cluster.planning.gpu_assignment import GpuPlan, plan_gpus
from engine.backends.cpu import native
from engine.backends.registry import find_backend
from engine.backends.triton import availability
from engine.errors import ConfigError


class BackendChoice(msgspec.Struct, frozen=True):
    name: str
    note: str = ""
    gpus: GpuPlan | None = None


def choose_backend(config: ClusterConfig, machine: Machine, warnings: list[str]) -> BackendChoice:
    name = config.backend and find_backend(config.backend).name
    sections = {"prefill": config.prefill, "decode": config.decode}
    asker = next((role for role, section in sections.items() if section.gpus), None)
    if name in (None, "triton"):
        gpus = machine.find_gpus()
        if asker and not gpus.usable:
            raise ConfigError(f"{asker}.gpus: no GPU can be used: {gpus.reason}. Or remove the key")
        if name or gpus.usable:
            return _triton(config, gpus, warnings)
        if gpus.is_fault:
            warnings.append(f"backend: running on the CPU, because {gpus.reason}")
    elif asker:
        raise ConfigError(f"{asker}.gpus: only the `triton` backend takes GPUs. Remove the key")
    warnings += [
        f"{role}.gpu_memory_utilization: it has no effect without a GPU. See kv_cache_memory_bytes"
        for role, section in sections.items()
        if section.gpu_memory_utilization
    ]
    return _native(config, warnings) if name in (None, "cpu") else BackendChoice(name)


def _triton(config: ClusterConfig, found: Gpus, warnings: list[str]) -> BackendChoice:
    gpus = plan_gpus(config, found.usable) if found.usable else None
    if gpus and gpus.warning:
        warnings.append(gpus.warning)
    if availability.is_interpreted():
        if reason := availability.missing_reason(0):
            raise ConfigError(f"backend: {reason}")
        warnings.append(
            f"backend: {availability.INTERPRET_VARIABLE} is set, so the kernels run in Python on"
            " the CPU. That is for tests, on tiny models"
        )
        return BackendChoice("triton", "interpreted", gpus)
    if not gpus:
        raise ConfigError(
            f"backend: triton needs a GPU, but {found.reason}. Or write `backend: cpu`"
        )
    used = [str(gpu) for gpu in dict.fromkeys(seat.gpu for seat in gpus.seats)]
    note = "; ".join(f"{used.count(kind)} x {kind}" for kind in dict.fromkeys(used))
    return BackendChoice("triton", note, gpus)


def _native(config: ClusterConfig, warnings: list[str]) -> BackendChoice:
    if (reason := native.missing_reason()) is None:
        return BackendChoice("cpu", f"{native.choose_instruction_set()} kernels")
    if config.backend:
        raise ConfigError(f"backend: {reason}. Or write `backend: reference`, which is slow")
    warnings.append(f"backend: running the slow `reference` backend, because {reason}")
    return BackendChoice("reference", "slow")
