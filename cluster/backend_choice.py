"""Which backend a cluster runs on, and on which cards."""

import msgspec

from cluster.cards import Cards
from cluster.config import ClusterConfig
from cluster.gpus import GpuPlan, plan_gpus
from cluster.machine import Machine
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
        cards = machine.find_cards()
        if asker and not cards.usable:
            raise ConfigError(
                f"{asker}.gpus: no GPU can be used: {cards.reason}. Or remove the key"
            )
        if name or cards.usable:
            return _triton(config, cards, warnings)
        if cards.is_fault:
            warnings.append(f"backend: running on the CPU, because {cards.reason}")
    elif asker:
        raise ConfigError(f"{asker}.gpus: only the `triton` backend takes GPUs. Remove the key")
    warnings += [
        f"{role}.gpu_memory_utilization: it has no effect without a GPU. See kv_cache_memory_bytes"
        for role, section in sections.items()
        if section.gpu_memory_utilization
    ]
    return _native(config, warnings) if name in (None, "cpu") else BackendChoice(name)


def _triton(config: ClusterConfig, cards: Cards, warnings: list[str]) -> BackendChoice:
    gpus = plan_gpus(config, cards.usable) if cards.usable else None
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
            f"backend: triton needs a GPU, but {cards.reason}. Or write `backend: cpu`"
        )
    used = [str(card) for card in dict.fromkeys(seat.card for seat in gpus.seats)]
    note = "; ".join(f"{used.count(kind)} x {kind}" for kind in dict.fromkeys(used))
    return BackendChoice("triton", note, gpus)


def _native(config: ClusterConfig, warnings: list[str]) -> BackendChoice:
    if (reason := native.missing_reason()) is None:
        return BackendChoice("cpu", f"{native.choose_instruction_set()} kernels")
    if config.backend:
        raise ConfigError(f"backend: {reason}. Or write `backend: reference`, which is slow")
    warnings.append(f"backend: running the slow `reference` backend, because {reason}")
    return BackendChoice("reference", "slow")
