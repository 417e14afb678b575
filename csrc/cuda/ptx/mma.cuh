// A warp's matrix multiply: D[16, 8] += A[16, 32 bytes] * B[8, 32 bytes]^T.
#pragma once

#include "numerics/dtype.hpp"

namespace mixprec::ptx {

// clang-format off
#define MIXPREC_MMA(A, B, shape, types)                                                         \
  else if constexpr (kA == DType::A && kB == DType::B)                                            \
    asm volatile("mma.sync.aligned.m16n8" shape ".row.col.f32." types ".f32 "                   \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
// clang-format on

// In thread t, d[i] is row t / 4 + 8 * (i / 2), column 2 * (t % 4) + i % 2. `b` is two registers.
template <DType kA, DType kB>
__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b) {
  // clang-format off
  if constexpr (false) {}
  MIXPREC_MMA(kBf16, kBf16, "k16", "bf16.bf16")
  MIXPREC_MMA(kFp16, kFp16, "k16", "f16.f16")
  MIXPREC_MMA(kTf32, kTf32, "k8", "tf32.tf32")
  MIXPREC_MMA(kE4m3, kE4m3, "k32", "e4m3.e4m3")
  MIXPREC_MMA(kE4m3, kE5m2, "k32", "e4m3.e5m2")
  MIXPREC_MMA(kE5m2, kE4m3, "k32", "e5m2.e4m3")
  MIXPREC_MMA(kE5m2, kE5m2, "k32", "e5m2.e5m2")
  else static_assert(size_of(kA) < 0, "mma.sync does not take these types");
  // clang-format on
}

}  // namespace mixprec::ptx
