// Dynamic loss scaling by PyTorch's rule, with a floor, a record of its changes, and alarms.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec {

struct ScaleChange {
  int64_t step;
  float before, after;
  int32_t culprit;  // The first tensor that was not finite, or -1.
  enum Cause : int32_t { kGrowth, kGradient, kLoss } cause;
};

// python/mixprec/_training/scaler.py has the same layout.
struct ScalerState {
  static constexpr int kHistory = 256;
  // From the default start the scale reaches the default floor before this.
  static constexpr int kLongFall = 24;
  enum Alarm : uint32_t { kQuiet, kLossNotFinite, kAtFloor, kFalling };

  float scale, min_scale;
  double growth_factor, backoff_factor;
  int32_t growth_interval, growth_tracker;
  int64_t steps, changes;
  int32_t culprit;          // Of the open step, or -1.
  int32_t loss_not_finite;  // In the open step.
  int32_t skipped_in_a_row;
  uint32_t alarms_in_a_row;  // A bit for each that this run of skipped steps has raised.
  ScaleChange history[kHistory];

  // Returns the alarm that this step raises.
  MIXPREC_INLINE Alarm update(bool found) {
    const float before = scale;
    Alarm alarm = kQuiet;
    if (found) {
      scale = greater(float(before * backoff_factor), min_scale);
      growth_tracker = 0;
      skipped_in_a_row = lesser(skipped_in_a_row + 1, kLongFall);
      alarm = loss_not_finite                 ? kLossNotFinite
              : before <= min_scale           ? kAtFloor
              : skipped_in_a_row == kLongFall ? kFalling
                                              : kQuiet;
      if (alarms_in_a_row >> alarm & 1) alarm = kQuiet;
      alarms_in_a_row |= 1u << alarm;
    } else {
      skipped_in_a_row = alarms_in_a_row = 0;
      if (++growth_tracker >= growth_interval) {
        const float grown = float(before * growth_factor);
        if (magnitude_bits(grown) < Ieee<float>::kInfinity) scale = grown;
        growth_tracker = 0;
      }
    }
    if (found || scale != before) {
      const auto cause = !found ? ScaleChange::kGrowth : loss_not_finite ? ScaleChange::kLoss : ScaleChange::kGradient;
      history[changes++ % kHistory] = {steps, before, scale, found ? culprit : -1, cause};
    }
    ++steps, culprit = -1, loss_not_finite = 0;
    return alarm;
  }
};

struct UpdateScaleOp {
  ScalerState* state;
  const char* found;  // True if any of its bytes is not zero; or null, and then `found_bytes` says it.
  int found_bytes;
  // A word for each alarm, in host memory that the device can write, so that the host need not wait to hear of it.
  // It holds the step plus 1 above kCulpritBits, and the culprit plus 1 in them.
  uint64_t* mailbox;

  static constexpr int kCulpritBits = 24;

  MIXPREC_INLINE void run() const {
    bool is_found = !found && found_bytes;
    for (int i = 0; found && i < found_bytes; ++i) is_found |= found[i] != 0;
    const uint64_t message = uint64_t(state->steps + 1) << kCulpritBits | (state->culprit + 1);
    if (const ScalerState::Alarm alarm = state->update(is_found)) mailbox[alarm - 1] = message;
  }
};

// target = losses * scale, in float32.
struct ScaleLossOp {
  ScalerState* state;
  const float* losses;
  float* target;
  int64_t count;

  // Returns whether the loss is finite.
  MIXPREC_INLINE bool run(int64_t i) const {
    target[i] = settle_nan(losses[i] * state->scale);
    return magnitude_bits(losses[i]) < Ieee<float>::kInfinity;
  }
};

}  // namespace mixprec
