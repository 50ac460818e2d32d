"""A GPU's memory, shared between processes through the CUDA driver's virtual memory calls.

The older cuIpc calls leave it undefined what a reader sees once the owner has freed the memory or
died. These count references instead. A reader must be able to see the owner's GPU.
"""

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from engine.backends.sharing import MemorySharing

_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ATTRIBUTES, _ACCESS = driver.CUdevice_attribute, driver.CUmemAccess_flags


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *answers = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"{function.__name__}: {status.name}")
    if status:
        raise OSError(f"{function.__name__}: {status.name}")
    return answers[0] if answers else None


def can_share() -> bool:
    """Returns whether every GPU that this process sees can read memory that another exports."""
    _call(driver.cuInit, 0)
    devices = [_call(driver.cuDeviceGet, i) for i in range(_call(driver.cuDeviceGetCount))]
    needed = (
        _ATTRIBUTES.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
        _ATTRIBUTES.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
    )
    return all(
        _call(driver.cuDeviceGetAttribute, *each) for each in itertools.product(needed, devices)
    ) and all(
        _call(driver.cuDeviceCanAccessPeer, *pair) for pair in itertools.permutations(devices, 2)
    )


class CudaMemorySharing(MemorySharing):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._context = _call(
            driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, device.index or 0)
        )
        self._kind = kind = driver.CUmemAllocationProp()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.requestedHandleTypes = _DESCRIPTOR
        self._locate(kind.location)
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page_bytes: int = _call(driver.cuMemGetAllocationGranularity, kind, least)

    def create(self, size_bytes: int) -> tuple[Tensor, int]:
        _call(driver.cuCtxSetCurrent, self._context)
        handle = _call(driver.cuMemCreate, self._whole_pages(size_bytes), self._kind, 0)
        try:
            memory = self._map(handle, size_bytes, _ACCESS.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
            descriptor = int(_call(driver.cuMemExportToShareableHandle, handle, _DESCRIPTOR, 0))
        finally:
            _call(driver.cuMemRelease, handle)
        os.set_inheritable(descriptor, False)
        return memory, descriptor

    def map(self, descriptor: int, size_bytes: int) -> Tensor:
        _call(driver.cuCtxSetCurrent, self._context)
        handle = _call(driver.cuMemImportFromShareableHandle, descriptor, _DESCRIPTOR)
        try:
            return self._map(handle, size_bytes, _ACCESS.CU_MEM_ACCESS_FLAGS_PROT_READ)
        finally:
            _call(driver.cuMemRelease, handle)

    def _map(self, handle: Any, size_bytes: int, flags: Any) -> Tensor:
        whole_bytes = self._whole_pages(size_bytes)
        address = _call(driver.cuMemAddressReserve, whole_bytes, self._page_bytes, 0, 0)
        # torch's public ways to wrap an address would assign a peer's memory to the peer's GPU.
        storage = torch._C._construct_storage_from_data_pointer(
            int(address), self._device, size_bytes
        )
        weakref.finalize(storage, self._unmap, address, whole_bytes).atexit = False
        _call(driver.cuMemMap, address, whole_bytes, 0, handle, 0)
        access = driver.CUmemAccessDesc()
        access.flags = flags
        self._locate(access.location)
        _call(driver.cuMemSetAccess, address, whole_bytes, [access], 1)
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)

    def _unmap(self, address: Any, whole_bytes: int) -> None:
        """Ignores errors, because the range may never have been mapped."""
        driver.cuCtxSetCurrent(self._context)
        driver.cuMemUnmap(address, whole_bytes)
        driver.cuMemAddressFree(address, whole_bytes)

    def _locate(self, location: Any) -> None:
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._device.index or 0

    def _whole_pages(self, size_bytes: int) -> int:
        return -(-size_bytes // self._page_bytes) * self._page_bytes
