// Preloaded, this makes the GPU look like a fractional vGPU, which has no memory pools.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

enum { kOutOfMemory = 2, kNotSupported = 801, kMemoryPoolsSupported = 115 };

// The test reads the counts. While `full_until_frees` is above `frees`, the GPU is out of memory.
int mallocs, frees, full_until_frees;

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD), #name))

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  const int status = REAL(cudaDeviceGetAttribute)(value, attribute, device);
  if (attribute == kMemoryPoolsSupported) *value = 0;
  return status;
}

int cudaMalloc(void** data, size_t bytes) {
  if (frees < full_until_frees) return kOutOfMemory;
  ++mallocs;
  return REAL(cudaMalloc)(data, bytes);
}

int cudaFree(void* data) {
  ++frees;
  return REAL(cudaFree)(data);
}

int cudaMemPoolCreate(void) { return kNotSupported; }
int cudaMallocFromPoolAsync(void) { return kNotSupported; }
int cudaMallocAsync(void) { return kNotSupported; }
int cudaFreeAsync(void) { return kNotSupported; }
