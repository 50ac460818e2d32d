"""The NVIDIA GPUs that workers could use, from the CUDA driver: torch takes seconds to load.

Unlike nvidia-smi, the driver honours CUDA_VISIBLE_DEVICES and numbers GPUs as the workers will.
"""

import ctypes
import os

import msgspec

from cluster.config.values import format_bytes
from engine.backends.registry import backend_info

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
_OLDEST = (8, 0)  # Ampere is the first with bfloat16, and the oldest that Triton supports.
_NO_DEVICE = 100
_ATTRIBUTES = (75, 76, 20)  # The capability's two numbers, and the compute mode.
_EXCLUSIVE_MODE = 3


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
    reason: str = "there is no NVIDIA driver. Install one, or start the container with `--gpus all`"
    is_fault: bool = False  # There is a GPU or a driver, so somebody probably wants it used.


class _DriverError(Exception):
    pass


def find_gpus(backend: str | None = None) -> Gpus:
    """With a `backend`, GPUs count as usable only if that backend can run on them."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Gpus()
    visible = os.environ.get(VISIBLE_VARIABLE)
    try:
        gpus = _list_gpus(driver, visible)
        version = _ask(driver, "cuDriverGetVersion")
    except _DriverError as error:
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


def _list_gpus(driver: ctypes.CDLL, visible: str | None) -> list[Gpu]:
    if (status := driver.cuInit(0)) == _NO_DEVICE:
        return []
    _require(driver, "cuInit", status)
    gpus = []
    for index in range(_ask(driver, "cuDeviceGetCount")):
        device = _ask(driver, "cuDeviceGet", index)
        name, size = ctypes.create_string_buffer(256), ctypes.c_size_t()
        _require(driver, "cuDeviceGetName", driver.cuDeviceGetName(name, len(name), device))
        _require(driver, "cuDeviceTotalMem", driver.cuDeviceTotalMem_v2(ctypes.byref(size), device))
        major, minor, mode = (
            _ask(driver, "cuDeviceGetAttribute", number, device) for number in _ATTRIBUTES
        )
        gpu_id = visible.split(",")[index].strip() if visible else str(index)
        label = name.value.decode(errors="replace")
        gpus.append(Gpu(gpu_id, label, size.value, (major, minor), mode == _EXCLUSIVE_MODE))
    return gpus


def _ask(driver: ctypes.CDLL, function: str, *arguments: int) -> int:
    """Calls a function whose first argument takes its answer, an int."""
    answer = ctypes.c_int()
    _require(driver, function, getattr(driver, function)(ctypes.byref(answer), *arguments))
    return answer.value


def _require(driver: ctypes.CDLL, function: str, status: int) -> None:
    if status:
        name = ctypes.c_char_p()
        driver.cuGetErrorName(status, ctypes.byref(name))
        raise _DriverError(f"{function}: {name.value.decode() if name.value else status}")
