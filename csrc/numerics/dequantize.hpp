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

namespace detail {

// Clamps the product where `excess` is not above zero. A factor that is not finite fails the comparison.
template <class Real>
MIXPREC_INLINE Real clamped_unless_over(Real product, Real excess, float largest) {
  using Bits = BitsOf<Real>;
  const Bits magnitude = magnitude_bits(product), sign = bit_cast<Bits>(product) ^ magnitude;
  const Bits clamped = sign | min(magnitude, splat<Bits>(bit_cast<int32_t>(largest)));
  return excess <= 0.0f ? bit_cast<Real>(clamped) : product;
}

// Half of the next power of two. Halving keeps 2^128 within float32.
MIXPREC_INLINE float half_limit(float largest) {
  return bit_cast<float>(bit_cast<int32_t>(largest) & Ieee<float>::kInfinity);
}

}  // namespace detail

// Returns a float32 whose rounding to the target dtype follows the rule above. `largest` is that dtype's largest value.
template <class Real>
MIXPREC_INLINE Real dequantized(Real code, Real scale, float largest) {
  // The rounded product cannot tell the power of two from a little more, so the excess is found from two products that
  // are exact: a code has at most 12 significant bits, and so has each part of the scale.
  const Real half_code = 0.5f * bit_cast<Real>(magnitude_bits(code));
  const Real high = bit_cast<Real>(magnitude_bits(scale) & ~0xFFF), low = bit_cast<Real>(magnitude_bits(scale)) - high;
  const Real excess = (half_code * high - detail::half_limit(largest)) + half_code * low;
  return detail::clamped_unless_over(code * scale, excess, largest);
}

// The same for an integer code, whose magnitude counts only by `share` against the limit. That product has up to 16
// significant bits, so the scale is cut into three parts of 8.
template <class Real>
MIXPREC_INLINE Real dequantized_integer(Real code, Real scale, float largest, float share) {
  const Real half_code = 0.5f * share * bit_cast<Real>(magnitude_bits(code));
  const BitsOf<Real> bits = magnitude_bits(scale);
  const Real high = bit_cast<Real>(bits & ~0xFFFF), upper = bit_cast<Real>(bits & ~0xFF);
  const Real excess = (half_code * high - detail::half_limit(largest)) + half_code * (upper - high) +
                      half_code * (bit_cast<Real>(bits) - upper);
  return detail::clamped_unless_over(code * scale, excess, largest);
}

}  // namespace mixprec
