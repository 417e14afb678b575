#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace mixprec::cuda {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // This clears the error, which the next launch would otherwise report again.
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

}  // namespace mixprec::cuda
