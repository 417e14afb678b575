// Arithmetic instructions that C++ cannot ask for. The .ftz forms flush subnormals, which saves rescaling the input.
#pragma once

#include "cuda/ptx/convert.cuh"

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

// The maximum of each pair of bf16 or fp16 halves. If one operand is NaN, the result is the other.
template <DType kType>
__device__ __forceinline__ uint32_t max_x2(uint32_t a, uint32_t b) {
  static_assert(kType == DType::kBf16 || kType == DType::kFp16);
  if constexpr (kType == DType::kBf16)
    asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// A 32 x 32 to 64-bit product. For uint64_t(a) * b, the compiler emits a needless addition of zero.
__device__ __forceinline__ uint64_t mul_wide(uint32_t a, uint32_t b) {
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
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

// Clamps both halves of a word to +-limit, which must be exact in bf16 or fp16. NaN stays NaN.
template <DType kType>
__device__ __forceinline__ uint32_t clamp_x2(uint32_t halves, float limit) {
  static_assert(kType == DType::kBf16 || kType == DType::kFp16);
  const uint32_t high = cvt_rn_x2<kType>(limit, limit), low = high | 0x8000'8000;
  if constexpr (kType == DType::kBf16)
    asm("min.NaN.bf16x2 %0, %0, %1; max.NaN.bf16x2 %0, %0, %2;" : "+r"(halves) : "r"(high), "r"(low));
  else
    asm("min.NaN.f16x2 %0, %0, %1; max.NaN.f16x2 %0, %0, %2;" : "+r"(halves) : "r"(high), "r"(low));
  return halves;
}

// max(a, |b|) for each element of a 32-bit word, in one instruction; NaN wins.
template <DType kType>
__device__ __forceinline__ uint32_t max_nan_abs(uint32_t a, uint32_t b) {
  static_assert(kType == DType::kBf16 || kType == DType::kFp16 || kType == DType::kFp32);
  if constexpr (kType == DType::kBf16)
    asm("{ .reg .b32 t; abs.bf16x2 t, %1; max.NaN.bf16x2 %0, %0, t; }" : "+r"(a) : "r"(b));
  else if constexpr (kType == DType::kFp16)
    asm("{ .reg .b32 t; abs.f16x2 t, %1; max.NaN.f16x2 %0, %0, t; }" : "+r"(a) : "r"(b));
  else
    a = __float_as_uint(max_nan(__uint_as_float(a), fabsf(__uint_as_float(b))));
  return a;
}

}  // namespace mixprec::ptx
