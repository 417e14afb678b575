// The driver's own functions. Linking libcuda would stop the module from loading without a driver.
#pragma once

#include <cudaTypedefs.h>

#include "cuda/runtime/check.hpp"

namespace mixprec::cuda {

template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "looking into the driver");
  if (!function)
    throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name + "; install one for CUDA 12 or later");
  return reinterpret_cast<Function>(function);
}

}  // namespace mixprec::cuda
