// Flags in global memory, by which one CTA publishes its stores to another.
#pragma once

#include <cstdint>

namespace mixprec::ptx {

__device__ __forceinline__ void st_release_gpu(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}

__device__ __forceinline__ uint64_t ld_acquire_gpu(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

}  // namespace mixprec::ptx
