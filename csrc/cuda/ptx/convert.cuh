// Conversions and packed arithmetic. In each pair, `low` is the element at the lower address.
#pragma once

#include "numerics/dtype.hpp"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
#define MIXPREC_HAS_FP8_CONVERSIONS
#endif

namespace mixprec::ptx {

// To bf16 or fp16, nearest even; NaN gives 0x7FFF.
template <DType kType>
__device__ __forceinline__ uint32_t cvt_rn_x2(float low, float high) {
  static_assert(kType == DType::kBf16 || kType == DType::kFp16);
  uint32_t halves;
  if constexpr (kType == DType::kBf16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(high), "f"(low));
  return halves;
}

// To fp16, toward zero; only infinity gives infinity, and NaN gives 0x7FFF.
__device__ __forceinline__ uint32_t cvt_rz_f16x2(float low, float high) {
  uint32_t halves;
  asm("cvt.rz.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(high), "f"(low));
  return halves;
}

// To fp8, nearest even; NaN gives 0x7F. In one CTA, so that ptxas merges the halves for free.
template <DType kType>
__device__ __forceinline__ uint32_t cvt_rn_satfinite_x4(const float* values) {
  static_assert(kType == DType::kE4m3 || kType == DType::kE5m2);
  uint32_t bytes;
#define MIXPREC_CVT_X4(format)       \
  asm("{ .reg .b16 low, high;\n"     \
      "  cvt.rn.satfinite." format   \
      "x2.f32 low, %2, %1;\n"        \
      "  cvt.rn.satfinite." format   \
      "x2.f32 high, %4, %3;\n"       \
      "  mov.b32 %0, {low, high}; }" \
      : "=r"(bytes)                  \
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]))
  if constexpr (kType == DType::kE4m3)
    MIXPREC_CVT_X4("e4m3");
  else
    MIXPREC_CVT_X4("e5m2");
  return bytes;
}

__device__ __forceinline__ uint32_t cvt_f16x2_e4m3x2(uint16_t bytes) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(bytes));
  return halves;
}

__device__ __forceinline__ float cvt_f32_f16(uint16_t half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

}  // namespace mixprec::ptx
