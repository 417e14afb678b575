// Multi-tensor passes over gradients. Their findings stay on the device, in a GradStats.
#pragma once

#include <limits>

#include "ops/optim/multi_tensor.hpp"

namespace mixprec::ops {

// The pointers are on the call's device, and each may be null. UnscaleCheckNormOp describes them.
struct GradStatsOptions {
  double max_norm = std::numeric_limits<double>::infinity();
  const float* scale = nullptr;  // A scaler's own scale takes its place.
  ScalerState* scaler = nullptr;
  SkipAlarm* alarm = nullptr;
  int first_number = 0;
  const double* other_squares = nullptr;
};

// Returns the bytes of a GradStats and of its flags. Unscaled gradients are written to the entries that have targets.
TensorView unscale_check_norm(OpContext& ctx, const std::vector<TensorEntry>& entries, const GradStatsOptions& options);

// A member of the GradStats, or "flags", which has an int32 for each tensor.
TensorView grad_stats_field(const TensorView& stats, std::string_view name);

// Whether gradients can be unscaled in place: each is writable, and no two elements share memory.
bool can_write_in_place(OpContext& ctx, const ListArgument& gradients);

// Returns the GradStats.
TensorView clip_grad_norm(OpContext& ctx, const ListArgument& gradients, double max_norm);
// 16-bit totals need a `rounding`. Each total draws the random bits that a cast of it would.
void accumulate(OpContext& ctx, const ListArgument& totals, const ListArgument& gradients, double weight,
                std::optional<Rounding> rounding);

// Returns new float32 gradients, and the GradStats. `scaler` is a Python DeviceState.
std::pair<std::vector<TensorView>, TensorView> unscale(OpContext& ctx, const ListArgument& gradients, Handle scaler,
                                                       int first_number);

}  // namespace mixprec::ops
