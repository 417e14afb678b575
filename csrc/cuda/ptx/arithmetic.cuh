// Cheap arithmetic for the islands. The special function unit counts subnormals as zero, which spares it rescaling.
#pragma once

#include "numerics/formats.hpp"

namespace mixprec::ptx {

// 2^x, within 2 ulp.
__device__ __forceinline__ float ex2_approx_ftz(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / x, within 1 ulp.
__device__ __forceinline__ float rcp_approx_ftz(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Of each pair of bf16 or fp16. A NaN loses.
template <Type kType>
__device__ __forceinline__ uint32_t max_x2(uint32_t a, uint32_t b) {
  if constexpr (kType == Type::kBf16)
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

}  // namespace mixprec::ptx
