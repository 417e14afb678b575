// The scale rule: code = saturating cast(x * multiplier), scale = 1 / multiplier, x ~ code * scale.
#pragma once

#include "numerics/formats.hpp"

namespace mixprec {

struct ScaleRule {
  float largest;  // The format's.
  float amax_floor;
  bool power_of_two;
};

// The multiplier of a block, from the magnitude bits of its amax. It is NaN for a block that is
// not finite, which makes every code of the block NaN too.
template <class Real>
MIXPREC_INLINE Real multiplier_for(BitsOf<Real> amax_bits, ScaleRule rule) {
  using Bits = BitsOf<Real>;
  const Real amax = greater(bit_cast<Real>(amax_bits), splat<Real>(rule.amax_floor));
  const Real ratio = amax > 0.0f ? lesser(rule.largest / amax, splat<Real>(0x1p126f)) : splat<Real>(1.0f);
  const Bits bits = bit_cast<Bits>(ratio) & (rule.power_of_two ? Ieee<float>::kInfinity : -1);
  return bit_cast<Real>(amax_bits < Ieee<float>::kInfinity ? bits : splat<Bits>(Ieee<float>::kMagnitudeMask));
}

template <class Real>
MIXPREC_INLINE Real scale_for(Real multiplier) {
  return settle_nan(1.0f / multiplier);
}

// value * scale, held within +-largest unless one of the two was not finite to begin with.
template <class Real>
MIXPREC_INLINE Real rescale(Real value, Real scale, float largest) {
  using Bits = BitsOf<Real>;
  const Real product = value * scale;
  const Bits magnitude = magnitude_bits(product), sign = bit_cast<Bits>(product) ^ magnitude;
  const Bits clamped = sign | lesser(magnitude, splat<Bits>(bit_cast<int32_t>(largest)));
  const Bits worst = greater(magnitude_bits(value), magnitude_bits(scale));
  return worst < Ieee<float>::kInfinity ? bit_cast<Real>(clamped) : product;
}

}  // namespace mixprec
