// As much of libamdhip64 as Triton's HIP driver and launcher need. Nothing runs: each launch goes to a callback.

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  hipFunction_t function;
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_memory;
  hipStream_t stream;
  void **arguments;
} Launch;

// The test sets these.
void (*on_launch)(const Launch *);
char arch[32];
int wave_size;
int shared_memory;
int pointer_queries;

hipError_t hipDriverGetVersion(int *version) {
  *version = HIP_VERSION;
  return hipSuccess;
}

hipError_t hipGetLastError(void) { return hipSuccess; }

const char *hipGetErrorString(hipError_t error) { return "the mock runtime lacks this function"; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  memset(properties, 0, sizeof *properties);
  strcpy(properties->gcnArchName, arch);
  properties->warpSize = wave_size;
  properties->sharedMemPerBlock = shared_memory;
  return hipSuccess;
}

// A handle only has to differ from every other.
hipError_t hipModuleLoadDataEx(hipModule_t *module, const void *image, unsigned count, hipJitOption *names,
                               void **values) {
  *module = malloc(1);
  return hipSuccess;
}

hipError_t hipModuleUnload(hipModule_t module) { return hipSuccess; }

hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  *function = malloc(1);
  return hipSuccess;
}

hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t function) {
  *value = attribute == HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return hipSuccess;
}

// The device sees all memory where the host does.
hipError_t hipPointerGetAttribute(void *answer, hipPointer_attribute attribute, hipDeviceptr_t pointer) {
  pointer_queries++;
  *(hipDeviceptr_t *)answer = pointer;
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                                 hipStream_t stream, void **arguments, void **extra) {
  Launch launch = {function, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared, stream, arguments};
  on_launch(&launch);
  return hipSuccess;
}

static hipError_t unsupported(void) { return hipErrorNotSupported; }

#define ENTRY(function) {#function, function}

static const struct {
  const char *name;
  void *address;
} entries[] = {
    ENTRY(hipGetLastError),     ENTRY(hipGetErrorString),      ENTRY(hipGetDeviceProperties),
    ENTRY(hipModuleLoadDataEx), ENTRY(hipModuleUnload),        ENTRY(hipModuleGetFunction),
    ENTRY(hipFuncGetAttribute), ENTRY(hipPointerGetAttribute), ENTRY(hipModuleLaunchKernel),
};

// Triton also asks for functions that it may never call, such as the cooperative launch.
hipError_t hipGetProcAddress(const char *name, void **address, int version, uint64_t flags,
                             hipDriverProcAddressQueryResult *status) {
  *address = unsupported;
  for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
    if (strcmp(name, entries[i].name) == 0)
      *address = entries[i].address;
  return hipSuccess;
}
