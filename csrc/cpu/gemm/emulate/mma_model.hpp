// A model of one tensor-core step, for kLanes neighbouring outputs. The step aligns several exact products and the
// running sum to their largest exponent, truncates each term toward zero, adds the terms, and truncates the result.
#pragma once

#include "cpu/gemm/emulate/tensor_core.hpp"
#include "cpu/simd/vec_io.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

// A value as significand * 2^exponent, with the exponent that its encoding holds. Products of bf16 can leave float32's
// range, so the two are kept apart. An infinity or NaN is its own significand. Zero gets an exponent so low that it is
// never the largest in a step.
struct Decomposed {
  F32 significand;
  I32 exponent;
};

MIXPREC_INLINE Decomposed decompose(F32 x, int min_exponent) {
  constexpr int kExponentOfZero = -1000;
  const I32 exponent = max((magnitude_bits(x) >> 23) - 127, splat<I32>(min_exponent));
  // 2^(1 - exponent) is normal for every finite x; 2^-exponent is not.
  const F32 twice_inverse = F32(max(128 - exponent, splat<I32>(1)) << 23);
  return {x * twice_inverse * 0.5f, x == 0.0f ? splat<I32>(kExponentOfZero) : exponent};
}

// Returns significand * 2^(biased_exponent - 127), truncated toward zero to an integer.
MIXPREC_INLINE U32 align(F32 significand, I32 biased_exponent) {
  return U32(__builtin_convertvector(significand * F32(max(biased_exponent, I32{}) << 23), I32));
}

// Returns (products + carried) * 2^exponent as float32, truncated toward zero to `result_bits` fraction bits.
MIXPREC_INLINE F32 truncate_sum(U32 products, U32 carried, I32 exponent, int result_bits) {
  // The sum can need 33 bits. If the two terms agree in sign, the sum has that sign; if not, it cannot overflow.
  const U32 wrapped = products + carried;
  const U32 negative = U32(I32((products & carried) | ((products | carried) & wrapped)) >> 31);
  U32 magnitude = (wrapped ^ negative) - negative;
  const I32 halved = I32(magnitude) < 0;
  magnitude = halved ? magnitude >> 1 : magnitude;
  // Clearing the first bit after the leading 24 makes the conversion, which rounds to nearest, truncate instead.
  const I32 bits = I32(__builtin_convertvector(I32(magnitude & ~(magnitude >> 24)), F32));

  const I32 biased = (bits >> 23) + exponent - halved;
  const I32 significand = (bits & 0x7F'FFFF) | 0x80'0000;
  const I32 subnormal = significand >> min(max(1 - biased, I32{}), splat<I32>(31));
  I32 result = biased > 0 ? (bits & 0x7F'FFFF) | biased << 23 : subnormal;
  result = biased < 255 ? result & -(1 << (23 - result_bits)) : splat<I32>(Ieee<float>::kInfinity);
  result = magnitude == 0 ? I32{} : result;
  return F32(result == 0 ? result : result | I32(negative << 31));
}

// Returns `sum` plus the products of kProducts scalars of A with as many vectors of B.
template <int kProducts>
MIXPREC_INLINE F32 mma_step(F32 sum, const float* a_significands, const int32_t* a_exponents, const Decomposed* b,
                            const TensorCore& core) {
  const Decomposed carried = decompose(sum, -126);
  I32 largest = max(carried.exponent, splat<I32>(core.min_exponent));
  MIXPREC_UNROLL
  for (int k = 0; k < kProducts; ++k) largest = max(largest, a_exponents[k] + b[k].exponent);

  const I32 bias = 127 + core.kept_bits - largest;
  U32 products{};
  F32 special{};  // Significands are small, so this sum is finite unless an operand is infinite or NaN.
  MIXPREC_UNROLL
  for (int k = 0; k < kProducts; ++k) {
    const F32 product = a_significands[k] * b[k].significand;
    products += align(product, a_exponents[k] + b[k].exponent + bias);
    special += product;
  }
  special += carried.significand;

  const F32 result = truncate_sum(products, align(carried.significand, carried.exponent + bias),
                                  largest - core.kept_bits, core.result_bits);
  return magnitude_bits(special) < Ieee<float>::kInfinity ? result : special;
}

}  // namespace mixprec::cpu::MIXPREC_ISA
