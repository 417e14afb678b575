// Arithmetic on pairs of 16-bit numbers, and three-input logic.
#pragma once

#include "numerics/dtype.hpp"

namespace mixprec::ptx {

// a * b + c in each half, rounded once. Subnormals are kept.
template <DType kType>
__device__ __forceinline__ uint32_t fma_x2(uint32_t a, uint32_t b, uint32_t c) {
  static_assert(kType == DType::kBf16 || kType == DType::kFp16);
  if constexpr (kType == DType::kBf16)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// One half of a word, twice. ptxas folds this form into the instruction that uses it.
template <int kHalf>
__device__ __forceinline__ uint32_t both_halves(uint32_t word) {
  if constexpr (kHalf == 0)
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(word));
  else
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(word));
  return word;
}

// (a & b) ^ c and (a | b) & c. Given constants, the compiler would spend two instructions on each.
__device__ __forceinline__ uint32_t and_xor(uint32_t a, uint32_t b, uint32_t c) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

__device__ __forceinline__ uint32_t or_and(uint32_t a, uint32_t b, uint32_t c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xA8;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

}  // namespace mixprec::ptx
