// SwiGLU, silu(gate) * up, and its two gradients, for a float or a vector of them.
#pragma once

#include "numerics/elementary.hpp"

namespace mixprec {

// 1 / (1 + e^-x). kCoarse is accurate enough for results that are rounded to 16 bits. Below about -87 it may give zero.
template <bool kCoarse, class Real>
MIXPREC_INLINE Real sigmoid(Real x) {
  if constexpr (!kCoarse) {
    return 1.0f / (1.0f + exponential(-x));
  } else {
#ifdef __CUDA_ARCH__
    return ptx::rcp_approx_ftz(1.0f + softmax_exp(-x));
#else
    return 1.0f / (1.0f + softmax_exp(min(splat<Real>(89.0f), -x)));
#endif
  }
}

template <class Real, bool kBackward>
struct SwigluResults {
  static constexpr int kCount = kBackward ? 2 : 1;
  Real of[kCount];  // The output, or else the gradients of gate and up.
};

// The forward pass ignores `dy`.
template <bool kBackward, bool kCoarse, class Real>
MIXPREC_INLINE SwigluResults<Real, kBackward> swiglu_of(Real gate, Real up, Real dy) {
  const Real share = sigmoid<kCoarse>(gate), silu = gate * share;
  if constexpr (kBackward)
    return {multiply_add(silu, 1.0f - share, share) * up * dy, silu * dy};
  else
    return {silu * up};
}

}  // namespace mixprec
