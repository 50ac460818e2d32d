// The calls of the CUDA driver that find GPUs, checked by the compiler against NVIDIA's header.
// STUB_CARDS holds "count memory_MiB capability", and STUB_INIT any status for cuInit.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
  else return CUDA_ERROR_INVALID_VALUE;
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
  return *function = NULL, CUDA_ERROR_NOT_FOUND;
}
