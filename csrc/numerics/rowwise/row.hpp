// How the arithmetic of a row function meets a back end.
//
// A function is a "program": a type whose run(op, row) makes a few passes over one row. Each pass takes a function of
// a Cell, which holds one column on a GPU and a vector of them on a CPU. A back end's row offers:
//
//   index()                 which row it is
//   leads()                 true for one of the threads that run the program on this row
//   max()                   of x; it may overlook a NaN
//   sum(f)                  the sums of f's Terms, in an order that the shape alone decides
//   write(f)                stores f's value
//   sum_and_keep(f)         the sum of f's one value, which the row may keep...
//   write_kept(f, g)        ...and stores g(cell, that value); of the cell, g may read only `marked`
//   write_with_wgrad(f)     stores the first of f's Terms, and adds dy times the second to dweight, and dy to dbias
//   mark(column)            sets Cell::marked in that column
//   any(wish)               whether this row, or one that must keep step with it, has the wish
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

// What a program touches. Each says where it differs.
struct RowProgram {
  static constexpr bool kReadsDy = false, kWrites = true, kHasWeights = false, kComputesWgrad = false, kKeeps = false;
  static constexpr bool kMayOverwrite = false;  // Whether `out` may be x.
};

// The two ways to fold a row.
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
