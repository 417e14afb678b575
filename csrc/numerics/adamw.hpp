// The AdamW update (Loshchilov and Hutter, 2019) by PyTorch's formula, in float32.
#pragma once

#include "numerics/gradients.hpp"

namespace mixprec {

// The coefficients that one step applies to every element of one parameter.
struct AdamCoefficients {
  float decay, beta2, one_minus_beta1, one_minus_beta2, step_size, root_correction, eps;
  int32_t unused;
  int64_t step;  // Counted from 0.
};

// One parameter and its optimiser state. TensorEntry::target holds the weights.
struct Parameter : TensorEntry {
  // How the weights take an update. Float32 weights need only kNearest.
  enum Update : int32_t { kNearest, kMaster, kStochastic, kKahan };
  // Each of a parameter's arrays has its own Philox subsequence for stochastic rounding.
  enum Slot { kWeights, kFirstMoment, kSecondMoment, kSlots = 4 };

  char* extra;  // The float32 master weights, or the bf16 remainder that the weights could not hold.
  char *first_moment, *second_moment;
  int64_t* steps;  // The number of steps taken so far.
  double lr, beta1, beta2, eps, weight_decay;
  // An address that is not null overrides the number above. It is read when the step runs, so a replayed CUDA graph
  // follows a schedule.
  const double *lr_address, *beta1_address, *beta2_address;
  Update update;
  DType moment_type;
  int64_t number;  // The parameter's index in the optimiser.

  MIXPREC_INLINE DType extra_type() const { return update == kMaster ? DType::kFp32 : DType::kBf16; }
};

// Computes the power by repeated squaring, since no two libraries' pow agree on the last bit.
MIXPREC_INLINE double integer_power(double base, int64_t exponent) {
  double power = 1;
  for (; exponent; exponent /= 2, base *= base) power = exponent % 2 ? power * base : power;
  return power;
}

struct AdamOp {
  TensorList<Parameter> list;
  const GradStats* stats;
  uint64_t seed;
  bool stores_gradients;           // Write the gradients back unscaled but not clipped, as PyTorch's fused AdamW does.
  AdamCoefficients* coefficients;  // Workspace, one for each parameter.

  // Increments the parameter's step count, and returns that step's coefficients. Do not call it for a skipped step.
  MIXPREC_INLINE AdamCoefficients begin_step(const Parameter& p) const {
    const int64_t step = ++*p.steps;
    const double lr = p.lr_address ? *p.lr_address : p.lr;
    const double beta1 = p.beta1_address ? *p.beta1_address : p.beta1;
    const double beta2 = p.beta2_address ? *p.beta2_address : p.beta2;
    // The host cannot check a setting on a GPU without waiting, so one that is out of range makes the weights NaN.
    // A schedule that decays to zero can end a rounding error below it.
    const bool is_valid = lr > -1e-12 && beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1;
    const double rate = is_valid ? lr : bit_cast<double>(Ieee<double>::kMagnitudeMask);
    return {.decay = float(1 - rate * p.weight_decay),
            .beta2 = float(beta2),
            .one_minus_beta1 = float(1 - beta1),
            .one_minus_beta2 = float(1 - beta2),
            .step_size = float(rate / (1 - integer_power(beta1, step))),
            .root_correction = float(1 / square_root(1 - integer_power(beta2, step))),
            .eps = float(p.eps),
            .step = step - 1};
  }

  MIXPREC_INLINE PhiloxState philox_state(const Parameter& p, Parameter::Slot slot, int64_t step) const {
    return {seed, uint64_t(p.number * Parameter::kSlots + slot), uint64_t(step)};
  }
};

// The float32 weight that a master weight or a Kahan remainder (`extra`) implies. Anyone may write the weights between
// two steps, so a step trusts `extra` only while this value rounds to the bits of the stored weight. A remainder is
// scaled down a little, because its own rounding to bf16 may have made it exactly half an ulp.
// python/mixprec/_training/masters.py applies the same rule outside a step.
template <class Real>
MIXPREC_INLINE Real implied_weight(bool is_master, Real weight, Real extra) {
  return is_master ? extra : weight + extra * (1 - 0x1p-9f);
}

// The float32 weight that a step starts from. `rounded` is implied_weight, rounded to nearest in the weight's type.
template <class Real>
MIXPREC_INLINE Real full_weight(bool is_master, Real weight, Real extra, Real rounded) {
  const auto belongs = bit_cast<BitsOf<Real>>(rounded) == bit_cast<BitsOf<Real>>(weight);
  return is_master ? (belongs ? extra : weight) : weight + (belongs ? extra : Real{});
}

// `gradient` has been unscaled and clipped.
template <class Real>
MIXPREC_INLINE void adamw_update(const AdamCoefficients& c, Real gradient, Real& weight, Real& first, Real& second) {
  first = first + (gradient - first) * c.one_minus_beta1;
  second = second * c.beta2 + gradient * c.one_minus_beta2 * gradient;
  weight = weight * c.decay - c.step_size * (first / (square_root(second) * c.root_correction + c.eps));
}

// Writes one 64-bit word, in stream order.
struct StoreWordOp {
  uint64_t* target;
  uint64_t word;
};

}  // namespace mixprec
