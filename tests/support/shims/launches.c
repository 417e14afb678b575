// Preloaded, this shows a test the launches and waits of a process, and can make one kernel do nothing.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

#define REAL(name) ((__typeof__(&name))dlsym(dlopen("libcudart.so.13", RTLD_LAZY | RTLD_NOLOAD), #name))

// The start of cudaLaunchConfig_t.
struct Config {
  unsigned grid[3], block[3];
  size_t smem_bytes;
};

size_t launches, waits, last_kernel, last_smem_bytes;  // The test reads these.
size_t dropped_kernel;                                 // It sets this to a value that `last_kernel` has had.

int cudaLaunchKernelExC(const struct Config* config, const void* kernel, void** arguments) {
  ++launches;
  last_kernel = (size_t)kernel, last_smem_bytes = config->smem_bytes;
  return last_kernel == dropped_kernel ? 0 : REAL(cudaLaunchKernelExC)(config, kernel, arguments);
}

int cudaStreamSynchronize(void* stream) { return ++waits, REAL(cudaStreamSynchronize)(stream); }
int cudaEventSynchronize(void* event) { return ++waits, REAL(cudaEventSynchronize)(event); }
int cudaDeviceSynchronize(void) { return ++waits, REAL(cudaDeviceSynchronize)(); }
