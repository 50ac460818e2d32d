"""The NVIDIA GPUs that workers could use, from the CUDA driver: torch takes seconds to load.

Unlike nvidia-smi, the driver honours CUDA_VISIBLE_DEVICES and numbers GPUs as the workers will.
"""

import os
from collections.abc import Callable
from typing import Any

import msgspec

from cluster.config.values import format_bytes
from engine.backends.registry import backend_info

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
_OLDEST = (8, 0)  # Ampere is the first with bfloat16, and the oldest that Triton supports.


class Gpu(msgspec.Struct, frozen=True):
    id: str  # CUDA_VISIBLE_DEVICES names the GPU by this.
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    is_exclusive: bool = False  # It takes one process at a time.

    def __str__(self) -> str:
        return f"{self.name}, {format_bytes(self.memory_bytes)}"


class Gpus(msgspec.Struct, frozen=True):
    usable: tuple[Gpu, ...] = ()
    # This says why none is usable, and how to fix that.
    reason: str = (
        "there is no NVIDIA driver. Install one for CUDA 12 or later, or start the container with"
        " `--gpus all`"
    )
    is_fault: bool = False  # There is a GPU or a driver, so somebody probably wants it used.


class _DriverError(Exception):
    pass


def find_gpus(backend: str | None = None) -> Gpus:
    """With a `backend`, GPUs count as usable only if that backend can run on them."""
    visible = os.environ.get(VISIBLE_VARIABLE)
    try:
        from cuda.bindings import driver  # Its import would slow the commands that need no GPU.

        gpus = _list_gpus(driver, visible)
        version = _ask(driver.cuDriverGetVersion)
    except (ImportError, RuntimeError):  # This system has no bindings, or no driver loads.
        return Gpus()
    # The bindings raise KeyError or ValueError for a status that is newer than they are.
    except (_DriverError, KeyError, ValueError) as error:
        fix = "See whether nvidia-smi works. After a driver's upgrade, reboot"
        return Gpus((), f"the NVIDIA driver fails ({error}). {fix}", is_fault=True)
    if not gpus and visible is not None:
        return Gpus((), f"{VISIBLE_VARIABLE}={visible!r} names no GPU. Unset it, or correct it")
    if not gpus:
        return Gpus((), "the NVIDIA driver finds no GPU. See whether nvidia-smi lists one")
    if not (usable := tuple(gpu for gpu in gpus if gpu.capability >= _OLDEST)):
        capability = ".".join(map(str, gpus[0].capability))
        reason = f"{gpus[0].name} has compute capability {capability}. Use a GPU with 8.0 or more"
        return Gpus((), reason, is_fault=True)
    if backend and (missing := backend_info(backend).missing_reason(version // 1000)):
        return Gpus((), f"{usable[0].name} is there, but {missing}", is_fault=True)
    return Gpus(usable, "")


def _list_gpus(driver: Any, visible: str | None) -> list[Gpu]:
    [status] = driver.cuInit(0)
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        return []
    if status:
        raise _DriverError(f"cuInit: {status.name}")
    gpus = []
    for index in range(_ask(driver.cuDeviceGetCount)):
        device = _ask(driver.cuDeviceGet, index)
        major, minor, mode = (
            _ask(driver.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE,
            )
        )
        gpu = Gpu(
            id=visible.split(",")[index].strip() if visible else str(index),
            name=_ask(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(),
            memory_bytes=_ask(driver.cuDeviceTotalMem, device),
            capability=(major, minor),
            is_exclusive=mode == driver.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS,
        )
        gpus.append(gpu)
    return gpus


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    status, answer = function(*arguments)
    if status:
        raise _DriverError(f"{function.__name__}: {status.name}")
    return answer
