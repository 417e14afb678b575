// dweight and dbias from the row kernel's partial sums, in a fixed order.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "numerics/lanes.hpp"

namespace mixprec::cuda {

// The shape of the partial sums, which are pairs of dweight and dbias laid out [outer][channels][inner].
struct WgradPartials {
  int64_t outer, channels, inner;

  int64_t count() const { return outer * channels * inner; }

  // The number of pairs that pass between the two launches, or 0 if one launch is enough.
  int64_t split_sum_count() const;

  void reduce(const float2* sums, float2* split_sums, float* dweight, float* dbias, Stream stream) const;
};

}  // namespace mixprec::cuda
