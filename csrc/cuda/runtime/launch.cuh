// Kernel launches, with their errors checked.
#pragma once

#include "cuda/runtime/check.hpp"
#include "cuda/runtime/runtime.hpp"

namespace mixprec::cuda {

struct LaunchShape {
  int64_t ctas;
  int threads;
  int smem_bytes = 0;
  cudaLaunchAttribute* attributes = nullptr;
  unsigned attribute_count = 0;

  cudaLaunchConfig_t on(Stream stream) const {
    if (ctas > INT32_MAX) throw std::runtime_error("the array is too large for one CUDA launch");
    return {dim3(ctas), dim3(threads), size_t(smem_bytes), stream.handle, attributes, attribute_count};
  }
};

template <class... Parameters>
void launch(void (*kernel)(Parameters...), const LaunchShape& shape, Stream stream,
            const std::type_identity_t<Parameters>&... arguments) {
  const cudaLaunchConfig_t config = shape.on(stream);
  const void* pointers[] = {&arguments...};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), const_cast<void**>(pointers)),
        "launching a kernel");
}

template <class Kernel>
void allow_smem_bytes(Kernel kernel, int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "reserving shared memory");
}

inline bool is_aligned(const void* pointer, int bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

}  // namespace mixprec::cuda
