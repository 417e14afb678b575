// The passes over arrays behind analyze, lost_updates and sum_error_bound.
#pragma once

#include <array>

#include "numerics/stats.hpp"
#include "ops/cast.hpp"
#include "ops/optim/multi_tensor.hpp"

namespace mixprec::ops {

struct HistogramInput {
  std::string name;
  TensorView x;
  HistogramLimits limits;
};

// Magnitudes are the bits of float64 values for a float64 array, and otherwise of float32 values.
struct Histogram {
  std::array<int64_t, HistogramLimits::kThresholds> reaching;  // How many magnitudes are each threshold or more.
  int64_t smallest, largest;  // Of the finite values that are not zero, if there are any.
  int64_t nonfinite;
  // The finite values that are not zero, on the host. It has a row for each binade from that of the smallest subnormal,
  // and a column for each part into which the cuts divide a binade.
  TensorView bins;
};

// These three wait for the GPU once, however many arrays there are.
std::vector<Histogram> exponent_histograms(OpContext& ctx, const std::vector<HistogramInput>& inputs);
// The caller has checked that all are floats, and that each update has its weight's shape.
UpdateCounts lost_updates(OpContext& ctx, const ListArgument& weights, const ListArgument& updates, ValueFormat format);
// The same, with one scalar for every weight. The scalar may be on the host.
UpdateCounts lost_updates(OpContext& ctx, const ListArgument& weights, const TensorView& scalar, ValueFormat format);

// The magnitudes of x's elements, in no particular order or shape.
TensorView magnitudes(OpContext& ctx, const TensorView& x);

}  // namespace mixprec::ops
