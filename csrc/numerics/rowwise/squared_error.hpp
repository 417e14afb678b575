// The mean squared error's terms, and their gradient.
#pragma once

#include "numerics/elementary.hpp"
#include "ops/params/rowwise.hpp"

namespace mixprec {

template <class Real>
MIXPREC_INLINE Real squared_error(Real x, Real target) {
  return (x - target) * (x - target);
}

// The gradient is this, times dloss, times x - target.
MIXPREC_INLINE float squared_error_slope(const ElementwiseOp& op) {
  return op.reduction == Reduction::kMean ? average(2, op.count) : 2;
}

template <class Real, class Gradient>
MIXPREC_INLINE Real squared_error_gradient(Real x, Real target, Gradient dloss, float slope) {
  return (x - target) * (dloss * slope);
}

}  // namespace mixprec
