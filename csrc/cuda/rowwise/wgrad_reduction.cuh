// dweight and dbias from the row kernel's partial sums, in a fixed order.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "numerics/lanes.hpp"

namespace mixprec::cuda {

// Pairs of dweight and dbias, laid out [outer][channels][inner].
struct WgradPartials {
  int64_t outer, channels, inner;

  int64_t count() const { return outer * channels * inner; }

  // Where each channel has many, they are added in two rounds, and this many pairs lie between.
  int64_t split_sum_count() const;

  void reduce(const float2* sums, float2* split_sums, float* dweight, float* dbias, Stream stream) const;
};

}  // namespace mixprec::cuda
