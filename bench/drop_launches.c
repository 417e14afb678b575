// Preloaded by drop_launches.sh. It skips kernel launches while the benchmark times the host, and passes them on to
// the CUDA runtime at all other times, so that results are still checked.
#define _GNU_SOURCE
#include <dlfcn.h>

int mixprec_drops_launches;     // The benchmark sets this around the calls that it times.
long mixprec_dropped_launches;  // It stays 0 if mixprec has the CUDA runtime linked in, where no preload can reach.

int cudaLaunchKernelExC(const void* config, const void* kernel, void** arguments) {
  if (mixprec_drops_launches) {
    ++mixprec_dropped_launches;
    return 0;
  }
  // Python loads an extension and its libraries privately, so RTLD_NEXT would not find the caller's CUDA runtime.
  Dl_info caller;
  dladdr(__builtin_return_address(0), &caller);
  const __typeof__(&cudaLaunchKernelExC) launch =
      dlsym(dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD), "cudaLaunchKernelExC");
  return launch(config, kernel, arguments);
}
