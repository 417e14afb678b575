// Dynamic loss scaling by PyTorch's rule, with a floor, a record of its changes, and alarms.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec {

struct ScaleChange {
  int64_t step;
  float before, after;
  int32_t culprit;  // The tensor to blame, or -1.
  enum Cause : int32_t { kGrowth, kGradient, kLoss } cause;
};

// The state of a loss scaler. It lives on the same device as the gradients.
struct ScalerState {
  static constexpr int kHistory = 256;
  // This many skipped steps in a row raise kFalling. The default scale reaches the default floor sooner.
  static constexpr int kLongFall = 24;
  static constexpr int kNobody = -1, kSeveral = -2;
  enum Alarm : uint32_t { kQuiet, kLossNotFinite, kAtFloor, kFalling };

  float scale, min_scale;
  double growth_factor, backoff_factor;
  int32_t growth_interval, growth_tracker;
  int64_t steps, changes;
  int32_t culprit;          // The current step's only tensor that is not finite, or kNobody or kSeveral.
  int32_t loss_not_finite;  // Whether a loss of the current step is not finite.
  int32_t skipped_in_a_row;
  uint32_t alarms_in_a_row;  // A bit for each Alarm that this run of skipped steps has already raised.
  ScaleChange history[kHistory];

  MIXPREC_INLINE void suspect(int tensor) { culprit = culprit == kNobody || culprit == tensor ? tensor : kSeveral; }

  // An overflow spreads to every gradient that is computed from it, so a tensor is blamed only if it alone is not
  // finite.
  MIXPREC_INLINE int blamed() const { return loss_not_finite || culprit == kSeveral ? kNobody : culprit; }

  // Returns the alarm that this step raises.
  MIXPREC_INLINE Alarm update(bool found) {
    const float before = scale;
    Alarm alarm = kQuiet;
    if (found) {
      scale = max(float(before * backoff_factor), min_scale);
      growth_tracker = 0;
      skipped_in_a_row = min(skipped_in_a_row + 1, kLongFall);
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
      history[changes++ % kHistory] = {steps, before, scale, found ? blamed() : kNobody, cause};
    }
    ++steps, culprit = kNobody, loss_not_finite = 0;
    return alarm;
  }
};

struct UpdateScaleOp {
  ScalerState* state;
  // The step overflowed if any of these bytes is not zero. If null, `found_bytes` is itself the flag.
  const char* found;
  int found_bytes;
  // A word for each alarm, in pinned host memory, so that the host can poll it without synchronising. The word holds
  // the step plus 1 in its upper bits, and the culprit plus 1 in its low kCulpritBits.
  uint64_t* alarm_words;

  static constexpr int kCulpritBits = 24;

  MIXPREC_INLINE void run() const {
    bool is_found = !found && found_bytes;
    for (int i = 0; found && i < found_bytes; ++i) is_found |= found[i] != 0;
    const uint64_t message = uint64_t(state->steps + 1) << kCulpritBits | (state->blamed() + 1);
    if (const ScalerState::Alarm alarm = state->update(is_found)) alarm_words[alarm - 1] = message;
  }
};

// Tells the host of a long run of skipped steps when there is no scaler to do so. It lies in pinned host memory, like
// UpdateScaleOp::alarm_words.
struct SkipAlarm {
  // Three fields, from the high bits down: how many alarms there have been; how many tensors were not finite, or 0 if
  // there are several and none was finite; and the index of the last such tensor. The lower two have kCulpritBits each.
  uint64_t message;
  uint64_t skipped_in_a_row;

  MIXPREC_INLINE void note(int bad_count, int count, int last_bad) {
    constexpr int kBits = UpdateScaleOp::kCulpritBits;
    if (!bad_count) {
      skipped_in_a_row = 0;
    } else if (++skipped_in_a_row == ScalerState::kLongFall) {
      const int shown = bad_count == count && count > 1 ? 0 : bad_count;
      message = (((message >> 2 * kBits) + 1) << kBits | shown) << kBits | last_bad;
    }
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
    target[i] = canonicalize_nan(losses[i] * state->scale);
    return magnitude_bits(losses[i]) < Ieee<float>::kInfinity;
  }
};

}  // namespace mixprec
