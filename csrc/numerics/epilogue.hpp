// What a product does with the tensor core's sums. Each step is one float32 operation, so the
// build must not contract them (-ffp-contract=off, --fmad=false).
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec {

// The products that share a pair of scales, when scales vary along K.
constexpr int kScaleBlockK = 128;

enum class Accumulation : int {
  kChained,      // All of K stays in the tensor core; constant scales are applied at the end.
  kPromoted,     // Partial sums start from zero and are added in float32; scales as above.
  kBlockScaled,  // Each partial sum of kScaleBlockK products is scaled as it is added.
};

template <class Real>
MIXPREC_INLINE Real combine_scales(Real a, Real b) {
  return a * b;
}

template <class Real>
MIXPREC_INLINE Real promote(Real acc, Real partial) {
  return acc + partial;
}

template <class Real>
MIXPREC_INLINE Real promote_scaled(Real acc, Real partial, Real scale) {
  if constexpr (std::is_same_v<Real, float>) {
    return __builtin_fmaf(partial, scale, acc);
  } else {
    for (unsigned i = 0; i < sizeof(Real) / sizeof(float); ++i) acc[i] = promote_scaled(acc[i], partial[i], scale[i]);
    return acc;
  }
}

template <class Real>
MIXPREC_INLINE Real apply_scale(Real acc, Real scale) {
  return acc * scale;
}

// A later part of K, the bias, or what the output held: in that order, with the scale after the parts.
template <class Real>
MIXPREC_INLINE Real add_term(Real acc, Real term) {
  return acc + term;
}

}  // namespace mixprec
