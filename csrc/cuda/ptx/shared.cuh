// Shared memory by its 32-bit address, and the barriers of a block and a cluster.
#pragma once

#include <cstdint>

namespace mixprec::ptx {

struct SharedAddress {
  uint32_t bytes;
  __device__ __forceinline__ SharedAddress operator+(uint32_t offset) const { return {bytes + offset}; }
};

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return {uint32_t(__cvta_generic_to_shared(pointer))};
}

__device__ __forceinline__ float ld_shared_f32(SharedAddress from) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(from.bytes) : "memory");
  return value;
}

__device__ __forceinline__ uint16_t ld_shared_u16(SharedAddress from) {
  uint16_t value;
  asm volatile("ld.shared.u16 %0, [%1];" : "=h"(value) : "r"(from.bytes) : "memory");
  return value;
}

__device__ __forceinline__ void st_shared_v2(SharedAddress to, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" : : "r"(to.bytes), "f"(first), "f"(second) : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lanes 8j to 8j + 7 give the row addresses of matrix j.
__device__ __forceinline__ void stmatrix_x4(SharedAddress row, const uint32_t (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row.bytes), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

// Barrier 0 is __syncthreads'.
__device__ __forceinline__ void bar_sync(uint32_t barrier, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void barrier_cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" : : : "memory");
}

}  // namespace mixprec::ptx
