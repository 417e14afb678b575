// How code * scale is converted to the target dtype. An exact magnitude above the dtype's largest value, and at most
// the next power of two, becomes the largest value, since only the rounding of its code took it there. Anything larger
// overflows.
#pragma once

#include "numerics/dtype.hpp"

namespace mixprec {

// tf32 is written as float32 that will not overflow when it is rounded later.
MIXPREC_INLINE constexpr DType dequantized_storage(DType target) {
  return target == DType::kTf32 ? DType::kFp32 : target;
}

// Whether no finite code can pass `largest` under this scale. The plain product is then the whole result.
MIXPREC_INLINE bool stays_in_range(DType codes, float scale, float largest) {
  return fabsf(scale) * format_of(codes).max() <= largest;
}

// Returns a float32 whose rounding to the target dtype follows the rule above. `largest` is that dtype's largest value.
template <class Real>
MIXPREC_INLINE Real dequantized(Real code, Real scale, float largest) {
  using Bits = BitsOf<Real>;
  // The rounded product cannot tell the power of two from a little more, so the excess is found from two products that
  // are exact: a code has 4 significant bits, and each part of the scale 12. Halving keeps 2^128 within float32.
  const Real half_code = 0.5f * bit_cast<Real>(magnitude_bits(code));
  const Real high = bit_cast<Real>(magnitude_bits(scale) & ~0xFFF), low = bit_cast<Real>(magnitude_bits(scale)) - high;
  const float half_limit = bit_cast<float>(bit_cast<int32_t>(largest) & Ieee<float>::kInfinity);
  const Real excess = (half_code * high - half_limit) + half_code * low;

  const Real product = code * scale;
  const Bits magnitude = magnitude_bits(product), sign = bit_cast<Bits>(product) ^ magnitude;
  const Bits clamped = sign | min(magnitude, splat<Bits>(bit_cast<int32_t>(largest)));
  return excess <= 0.0f ? bit_cast<Real>(clamped) : product;  // A factor that is not finite fails the comparison.
}

}  // namespace mixprec
