// The scale rule: code = saturating cast(x * multiplier), scale = 1 / multiplier, x ~ code * scale.
#pragma once

#include "numerics/dtype.hpp"

namespace mixprec {

struct ScaleRule {
  float largest;  // The format's largest value, less any margin.
  float amax_floor;
  bool power_of_two;
};

// The multiplier of a block, from the magnitude bits of its amax. It is NaN for a block that is
// not finite, which makes every code of the block NaN too.
template <class Real>
MIXPREC_INLINE Real multiplier_for(BitsOf<Real> amax_bits, ScaleRule rule) {
  using Bits = BitsOf<Real>;
  const Real amax = max(bit_cast<Real>(amax_bits), splat<Real>(rule.amax_floor));
  // Only a margin can reach the lower limit, which keeps the scale finite.
  const Real limited = max(min(rule.largest / amax, splat<Real>(0x1p126f)), splat<Real>(0x1p-126f));
  const Real ratio = amax > 0.0f ? limited : splat<Real>(1.0f);
  const Bits bits = bit_cast<Bits>(ratio) & (rule.power_of_two ? Ieee<float>::kInfinity : -1);
  return bit_cast<Real>(amax_bits < Ieee<float>::kInfinity ? bits : splat<Bits>(Ieee<float>::kMagnitudeMask));
}

template <class Real>
MIXPREC_INLINE Real scale_for(Real multiplier) {
  return canonicalize_nan(1.0f / multiplier);
}

// Returns `product` where x is finite, and NaN elsewhere. A delayed multiplier is finite whatever x holds, so the
// saturating cast would otherwise hide an infinity.
template <class Real>
MIXPREC_INLINE Real unless_non_finite(Real product, Real x) {
#ifdef __CUDA_ARCH__
  return __fmaf_rn(x, 0.0f, product);
#else
  return x * 0.0f + product;
#endif
}

// The state of delayed scaling, as magnitude bits. A ring of `length` amaxes follows it in memory.
struct AmaxHistory {
  static constexpr int32_t kNothing = -1;

  int32_t length, oldest;
  int32_t largest;  // The largest amax in the ring.
  int32_t current;  // The amax of the current step, or kNothing.

  MIXPREC_INLINE int32_t* ring() { return reinterpret_cast<int32_t*>(this + 1); }

  // The largest of the amaxes at first, first + stride, and so on, leaving out the oldest, which is about to go.
  MIXPREC_INLINE int32_t largest_staying(int first, int stride) {
    int32_t bits = 0;
    for (int i = first, leaving = oldest; i < length; i += stride) bits = max(bits, i == leaving ? 0 : ring()[i]);
    return bits;
  }

  MIXPREC_INLINE void close_step(int32_t staying) {
    if (current >= 0 && current < Ieee<float>::kInfinity) {
      ring()[oldest] = current;
      oldest = (oldest + 1) % length;
      largest = max(staying, current);
    }
    current = kNothing;
  }
};

// The amax that a history supplies, or 0 if the tensor's own amax must be computed.
MIXPREC_INLINE int32_t remembered_amax(const AmaxHistory* history) { return history ? history->largest : 0; }

}  // namespace mixprec
