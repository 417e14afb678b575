// A loss scaler's state, as the host makes and reads it, and the scaling of a loss.
#pragma once

#include "numerics/loss_scale.hpp"
#include "ops/context.hpp"

namespace mixprec::ops {

// Brings a Python DeviceState that holds a ScalerState to the call's device.
inline ScalerState* scaler_state(OpContext& ctx, Handle state) {
  return reinterpret_cast<ScalerState*>(ctx.address_of(state));
}

ScalerState new_scaler_state(double scale, double min_scale, double growth_factor, double backoff_factor,
                             int growth_interval, int growth_tracker);
TensorView scaler_field(const TensorView& state, std::string_view name);
std::vector<ScaleChange> scale_history(const ScalerState& state);  // Oldest first.

TensorView scale_loss(OpContext& ctx, const TensorView& loss, Handle scaler, const Out& out);

}  // namespace mixprec::ops
