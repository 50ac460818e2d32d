// The calls of the CUDA driver that find GPUs and share their memory, checked by the compiler
// against NVIDIA's header. STUB_CARDS holds "count memory_MiB capability", and STUB_INIT any status
// for cuInit. With STUB_NO_PEERS, no GPU reaches another. A GPU's memory is a file in the host's.
#define _GNU_SOURCE
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int count, mebibytes, capability;

CUresult cuInit(unsigned flags) {
  if (getenv("STUB_INIT")) return atoi(getenv("STUB_INIT"));
  sscanf(getenv("STUB_CARDS"), "%d %d %d", &count, &mebibytes, &capability);
  return count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDriverGetVersion(int* version) { return *version = 12080, CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int* answer) { return *answer = count, CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return snprintf(name, size, "Stub %d", capability), CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return *bytes = (size_t)mebibytes << 20, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) *value = capability / 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) *value = capability % 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)
    *value = device == 2 ? CU_COMPUTEMODE_EXCLUSIVE_PROCESS : CU_COMPUTEMODE_DEFAULT;
  else if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
           attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)
    *value = 1;
  else return CUDA_ERROR_INVALID_VALUE;
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* answer, CUdevice device, CUdevice peer) {
  return *answer = device != peer && !getenv("STUB_NO_PEERS"), CUDA_SUCCESS;
}

enum { kPageBytes = 2 << 20, kDescriptor = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR };
static __thread CUcontext current;
#define REQUIRE(condition)                        \
  if (!current) return CUDA_ERROR_INVALID_CONTEXT; \
  if (!(condition)) return CUDA_ERROR_INVALID_VALUE

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = (CUcontext)&count, CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp* kind,
                                       CUmemAllocationGranularity_flags option) {
  return *bytes = kPageBytes, CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes,
                     const CUmemAllocationProp* kind, unsigned long long flags) {
  REQUIRE(bytes % kPageBytes == 0 && kind->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
          kind->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
          (int)kind->requestedHandleTypes == kDescriptor);
  if (bytes >> 20 > mebibytes) return CUDA_ERROR_OUT_OF_MEMORY;
  REQUIRE(!ftruncate(*handle = memfd_create("kvbaton-frames", 0), bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  REQUIRE((int)type == kDescriptor && (*(int*)descriptor = dup(handle)) >= 0);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* descriptor,
                                        CUmemAllocationHandleType type) {
  REQUIRE((int)type == kDescriptor && (int)(*handle = dup((size_t)descriptor)) >= 0);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  REQUIRE(!close(handle));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t alignment,
                             CUdeviceptr wanted, unsigned long long flags) {
  REQUIRE(bytes % kPageBytes == 0);
  *address = (CUdeviceptr)mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  REQUIRE(!offset && lseek(handle, 0, SEEK_END) == bytes);
  REQUIRE(mmap((void*)address, bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, handle, 0) != MAP_FAILED);
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access,
                        size_t accesses) {
  REQUIRE(accesses == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
  REQUIRE(!mprotect((void*)address, bytes, access->flags));  // The flags have the same numbers.
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  REQUIRE(mmap((void*)address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  REQUIRE(!munmap((void*)address, bytes));
  return CUDA_SUCCESS;
}

// cuda-bindings looks every function up through this one.
CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
#define OFFER(known) if (!strcmp(name, #known)) return *function = known, CUDA_SUCCESS
  OFFER(cuInit);
  OFFER(cuDriverGetVersion);
  OFFER(cuDeviceGetCount);
  OFFER(cuDeviceGet);
  OFFER(cuDeviceGetName);
  OFFER(cuDeviceTotalMem);
  OFFER(cuDeviceGetAttribute);
  OFFER(cuDeviceCanAccessPeer);
  OFFER(cuDevicePrimaryCtxRetain);
  OFFER(cuCtxSetCurrent);
  OFFER(cuMemGetAllocationGranularity);
  OFFER(cuMemCreate);
  OFFER(cuMemExportToShareableHandle);
  OFFER(cuMemImportFromShareableHandle);
  OFFER(cuMemRelease);
  OFFER(cuMemAddressReserve);
  OFFER(cuMemMap);
  OFFER(cuMemSetAccess);
  OFFER(cuMemUnmap);
  OFFER(cuMemAddressFree);
  return *function = NULL, CUDA_ERROR_NOT_FOUND;
}
