// The interface between the arithmetic of a row-wise operation and a back end.
//
// An operation is a "program": a type whose run(op, row) makes a few passes over one row. Each pass takes a function of
// a Cell, which holds one column on a GPU and a vector of columns on a CPU. A back end's row type offers:
//
//   index()               returns the row's index
//   is_leader()           is true in exactly one of the threads that run the program on this row
//   max()                 returns the maximum of x, and may ignore a NaN
//   sum(f)                returns the sums of f's Terms, in an order that depends only on the shape
//   write(f)              stores f's value in the output
//   sum_and_keep(f)       returns the sum of f's one value, which the row may keep for write_kept
//   write_kept(f, g)      stores g(cell, the kept value); g may read only `marked` from the cell
//   write_with_wgrad(f)   stores the first of f's Terms, adds dy times the second to dweight, and adds dy to dbias
//   mark(column)          sets Cell::marked in that column
//   any(vote)             votes across the rows that share a warp, so that all take the same branch before a shuffle
#pragma once

#include "numerics/elementary.hpp"
#include "ops/params/rowwise.hpp"

namespace mixprec {

template <class Real>
struct Cell {
  Real x, dy, weight, bias;
  decltype(Real{} < Real{}) marked;
};

template <class Real, int kCount>
struct Terms {
  static constexpr int kSize = kCount;
  Real values[kCount];

  MIXPREC_INLINE Real& operator[](int i) { return values[i]; }
  MIXPREC_INLINE const Real& operator[](int i) const { return values[i]; }
};

template <class Real, class... Rest>
MIXPREC_INLINE Terms<Real, 1 + sizeof...(Rest)> terms(Real first, Rest... rest) {
  return {{first, rest...}};
}

// What a program reads and writes. Each program overrides the flags that differ for it.
struct RowProgram {
  static constexpr bool kReadsDy = false, kWrites = true, kHasWeights = false, kComputesWgrad = false, kKeeps = false;
  static constexpr bool kMayOverwrite = false;  // Whether `out` may be x.
};

// The two ways to reduce a row.
struct Sum {
  static constexpr float kIdentity = 0;

  template <class Real>
  MIXPREC_INLINE static Real combine(Real a, Real b) {
    return a + b;
  }
};

struct Max {
  static constexpr float kIdentity = -kInfinity;

  template <class Real>
  MIXPREC_INLINE static Real combine(Real a, Real b) {
#ifdef __CUDA_ARCH__
    return fmaxf(a, b);
#else
    return max(a, b);
#endif
  }
};

}  // namespace mixprec
