// The arithmetic of 3xTF32, which gives a product float32's accuracy on tensor cores. It is written once for the GPU
// kernels and the CPU's emulator.
//
// Each float32 value is split into a high and a low tf32 term. The products of two high terms make one partial sum, and
// the cross products, of a high term with a low one, make another. The products of two low terms are left out.
#pragma once

#include "numerics/epilogue.hpp"
#include "numerics/rounding.hpp"

namespace mixprec::tf32x3 {

// The values of K in one MMA, and in one partial sum.
constexpr int kStepK = 8, kPromoteEvery = 64;

// A low term is held this many times too large, so that it does not underflow long before its value does. With any
// larger factor, the cross products could overflow where the high ones do not.
constexpr float kLowScale = 1024;

// The GPU kernels load an operand that is already split: each kStepK values of a row have become their high terms,
// followed by their low terms. This is the length of such a row, in float32 words.
MIXPREC_INLINE constexpr int64_t words_in(int64_t values) { return 2 * round_up(values, kStepK); }

template <class Real>
struct Terms {
  Real high, low;
};

// Both terms round to nearest even, but never up to infinity. An infinity or a NaN is its own high term.
template <class Real>
MIXPREC_INLINE Terms<Real> split(Real x) {
  using Bits = BitsOf<Real>;
  constexpr int32_t kLargestHigh = 0x7F7F'E000, kLargestSum = 0x7F7F'FFFC;
  const Bits magnitude = magnitude_bits(x), sign = bit_cast<Bits>(x) ^ magnitude;
  const auto at_most = [&](int32_t largest) MIXPREC_INLINE_LAMBDA {
    return bit_cast<Real>(min(magnitude, splat<Bits>(largest)) | sign);
  };
  const ValueRule to_tf32{format_of(DType::kTf32)};
  const Real high = round_value<true, true>(at_most(kLargestHigh), to_tf32);
  const Real low = round_value<true, true>((at_most(kLargestSum) - high) * kLowScale, to_tf32);
  return {magnitude < Ieee<float>::kInfinity ? high : canonicalize_nan(x), low};
}

// Joins the two partial sums, and adds them to the accumulator. An infinite sum of high products stands alone, since
// its cross products may be NaN, or infinite with the other sign.
template <class Real>
MIXPREC_INLINE Real promote(Real acc, Real high, Real cross) {
  const Real joined = promote_scaled(high, cross, splat<Real>(1 / kLowScale));
  if constexpr (std::is_same_v<Real, float>)
    return mixprec::promote(acc, fabsf(high) < INFINITY ? joined : high);
  else
    return mixprec::promote(acc, magnitude_bits(high) < Ieee<float>::kInfinity ? joined : high);
}

}  // namespace mixprec::tf32x3
