// Layer, RMS and group norm, which differ only in their NormArguments.
#pragma once

#include "numerics/rowwise/row.hpp"

namespace mixprec {

// A row's mean and reciprocal standard deviation (rstd), and the two means that its gradient needs. xhat is the
// normalised x, and dxhat = dy * weight is its gradient.
//
// One pass sums x and its square, which is enough for most rows. If the mean is larger than the deviation, the variance
// would cancel, so the pass runs again on x - pivot, where the pivot is that first mean. A row far from zero therefore
// loses nothing, and a constant row gives exact zeros. If the squares leave float32's range, the passes start over on x
// times a power of two.
template <bool kForGradient>
class Moments {
 public:
  template <class Row>
  MIXPREC_INLINE Moments(const RowwiseOp& op, Row& row) {
    const float count = op.columns;
    for (bool recentered = false;;) {
      const auto sums = row.sum([scale = scale_, pivot = pivot_](auto cell) {
        const auto offset = scale_add(cell.x, scale, -pivot), dxhat = cell.dy * cell.weight;
        if constexpr (kForGradient)
          return terms(offset, offset * offset, dxhat, dxhat * offset);
        else
          return terms(offset, offset * offset);
      });
      mean_ = op.norm.centered ? average(sums[0], count) : 0;
      const float variance = max(0.0f, average(sums[1], count) - mean_ * mean_);

      const bool overflowed = !(sums[1] < kInfinity);
      const bool underflowed = variance + op.norm.eps < 0x1p-100f && !recentered && mean_ * mean_ < 0x1p-60f;
      const bool rescales = scale_ == 1 && (overflowed || underflowed);
      const bool recenters = !recentered && mean_ * mean_ > variance;
      if (row.any(rescales || recenters)) {
        if (rescales)
          scale_ = overflowed ? 0x1p-80f : 0x1p90f, pivot_ = 0, recentered = false;
        else if (recenters)
          pivot_ = mean_, recentered = true;
        continue;
      }
      // A row that was scaled down would flush eps to zero. A constant row has only eps, so there it stays unscaled.
      const float unit = variance == 0 ? 1 : scale_;
      rstd_ = overflowed ? kNan : inverse_square_root(variance + op.norm.eps * unit * unit);
      if constexpr (kForGradient) {
        dx_scale_ = rstd_ * unit;
        mean_dxhat_ = op.norm.centered ? average(sums[2], count) : 0;
        mean_dxhat_xhat_ = (average(sums[3], count) - mean_ * mean_dxhat_) * rstd_;
      }
      return;
    }
  }

  template <class Real>
  MIXPREC_INLINE Real normalised(Real x) const {
    return (scale_add(x, scale_, -pivot_) - mean_) * rstd_;
  }

  // Returns the gradient of x.
  template <class Real>
  MIXPREC_INLINE Real gradient(Real dxhat, Real xhat) const {
    return multiply_add(xhat, -mean_dxhat_xhat_, dxhat - mean_dxhat_) * dx_scale_;
  }

 private:
  float scale_ = 1, pivot_ = 0, mean_, rstd_;  // The pivot, mean and rstd are those of the scaled row.
  float dx_scale_ = 0, mean_dxhat_ = 0, mean_dxhat_xhat_ = 0;
};

struct Norm : RowProgram {
  static constexpr bool kHasWeights = true;

  template <class Row>
  MIXPREC_INLINE static void run(const RowwiseOp& op, Row& row) {
    const Moments<false> moments(op, row);
    row.write([=](auto cell) { return multiply_add(moments.normalised(cell.x), cell.weight, cell.bias); });
  }
};

struct NormBackward : RowProgram {
  static constexpr bool kReadsDy = true, kHasWeights = true, kComputesWgrad = true;

  template <class Row>
  MIXPREC_INLINE static void run(const RowwiseOp& op, Row& row) {
    const Moments<true> moments(op, row);
    row.write_with_wgrad([=](auto cell) {
      const auto xhat = moments.normalised(cell.x);
      return terms(moments.gradient(cell.dy * cell.weight, xhat), xhat);
    });
  }
};

}  // namespace mixprec
