// Access to shared memory (smem) by its 32-bit address, and the named barriers of a CTA.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec::ptx {

struct SmemAddress {
  uint32_t bytes;
  __device__ __forceinline__ SmemAddress operator+(uint32_t offset) const { return {bytes + offset}; }
};

__device__ __forceinline__ SmemAddress smem_address(const void* pointer) {
  return {uint32_t(__cvta_generic_to_shared(pointer))};
}

// T has 2, 4, 8 or 16 bytes, and the address is aligned to them.
template <class T>
__device__ __forceinline__ T ld_shared(SmemAddress from) {
  if constexpr (sizeof(T) == 2) {
    uint16_t half;
    asm volatile("ld.shared.b16 %0, [%1];" : "=h"(half) : "r"(from.bytes) : "memory");
    return bit_cast<T>(half);
  } else if constexpr (sizeof(T) == 4) {
    uint32_t word;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(from.bytes) : "memory");
    return bit_cast<T>(word);
  } else if constexpr (sizeof(T) == 8) {
    uint2 words;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "r"(from.bytes) : "memory");
    return bit_cast<T>(words);
  } else {
    uint4 words;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(from.bytes)
                 : "memory");
    return bit_cast<T>(words);
  }
}

__device__ __forceinline__ void st_shared(SmemAddress to, float value) {
  asm volatile("st.shared.f32 [%0], %1;" : : "r"(to.bytes), "f"(value) : "memory");
}

__device__ __forceinline__ void st_shared(SmemAddress to, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" : : "r"(to.bytes), "f"(first), "f"(second) : "memory");
}

__device__ __forceinline__ void st_shared(SmemAddress to, int4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(to.bytes), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

// Four 8x8 matrices of 16-bit elements. Lanes 8j to 8j + 7 give the row addresses of matrix j.
__device__ __forceinline__ void stmatrix_x4(SmemAddress row, const uint32_t (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row.bytes), "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

template <bool kTransposed = false>
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&matrices)[4], SmemAddress row) {
#define MIXPREC_LDMATRIX(form)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3]) \
               : "r"(row.bytes)                                                             \
               : "memory")
  if constexpr (kTransposed)
    MIXPREC_LDMATRIX(".trans");
  else
    MIXPREC_LDMATRIX("");
}

// Barrier 0 is __syncthreads'.
__device__ __forceinline__ void bar_sync(uint32_t barrier, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

__device__ __forceinline__ void bar_arrive(uint32_t barrier, uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "r"(threads) : "memory");
}

}  // namespace mixprec::ptx
