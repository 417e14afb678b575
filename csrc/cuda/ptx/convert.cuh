// Conversions and packed arithmetic. In each pair, `low` is the element at the lower address.
#pragma once

#include "numerics/formats.hpp"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 890
#define MIXPREC_HAS_FP8_CONVERSIONS
#endif

namespace mixprec::ptx {

// To bf16 or fp16, nearest even; NaN gives 0x7FFF.
template <Type kType>
__device__ __forceinline__ uint32_t cvt_rn_x2(float low, float high) {
  uint32_t halves;
  if constexpr (kType == Type::kBf16)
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

// To fp8, nearest even; NaN gives 0x7F. In one block, so that ptxas merges the halves for free.
template <Type kType>
__device__ __forceinline__ uint32_t cvt_rn_satfinite_x4(const float* values) {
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
  if constexpr (kType == Type::kE4m3)
    MIXPREC_CVT_X4("e4m3");
  else
    MIXPREC_CVT_X4("e5m2");
  return bytes;
}

// The compiler follows uint64_t(a) * b with an addition of zero.
__device__ __forceinline__ uint64_t mul_wide(uint32_t a, uint32_t b) {
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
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

// Unlike fminf and fmaxf, these return NaN if either operand is.
__device__ __forceinline__ float min_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float max_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Holds both halves of a word within +-limit, which bf16 or fp16 has exactly. NaN stays.
template <Type kType>
__device__ __forceinline__ uint32_t clamp_x2(uint32_t halves, float limit) {
  const uint32_t high = cvt_rn_x2<kType>(limit, limit), low = high | 0x8000'8000;
  if constexpr (kType == Type::kBf16)
    asm("min.NaN.bf16x2 %0, %0, %1; max.NaN.bf16x2 %0, %0, %2;" : "+r"(halves) : "r"(high), "r"(low));
  else
    asm("min.NaN.f16x2 %0, %0, %1; max.NaN.f16x2 %0, %0, %2;" : "+r"(halves) : "r"(high), "r"(low));
  return halves;
}

// max(a, |b|) for each element of a 32-bit word, in one instruction; NaN wins.
template <Type kType>
__device__ __forceinline__ uint32_t max_nan_abs(uint32_t a, uint32_t b) {
  if constexpr (kType == Type::kBf16)
    asm("{ .reg .b32 t; abs.bf16x2 t, %1; max.NaN.bf16x2 %0, %0, t; }" : "+r"(a) : "r"(b));
  else if constexpr (kType == Type::kFp16)
    asm("{ .reg .b32 t; abs.f16x2 t, %1; max.NaN.f16x2 %0, %0, t; }" : "+r"(a) : "r"(b));
  else
    a = __float_as_uint(max_nan(__uint_as_float(a), fabsf(__uint_as_float(b))));
  return a;
}

}  // namespace mixprec::ptx
