// The AdamW update of a list of parameters.
#pragma once

#include "numerics/adamw.hpp"
#include "ops/optim/multi_tensor.hpp"

namespace mixprec::ops {

// Each parameter takes Parameter::kSlots of Philox's 2^24 subsequences.
constexpr int64_t kMostParameters = (1 << 24) / Parameter::kSlots;

// The settings that a group of parameters shares. Parameter describes them.
struct AdamSettings {
  double lr, beta1, beta2, eps, weight_decay;
  const double *lr_address, *beta1_address, *beta2_address;
  Parameter::Update update;
  DType moments;
};

// One parameter's optimiser state. The caller has checked that its arrays are dense, and fit the weights.
struct ParameterState {
  const AdamSettings* settings;
  int64_t number;
  int64_t* steps;
  char *first_moment, *second_moment, *extra;
};

// Some libraries let an array be given other memory, so every call checks the weights afresh. `originals` has the
// weights as the optimiser first saw them, or is empty.
void check_weights(OpContext& ctx, const ListArgument& weights, const std::vector<TensorView>& originals);

// Checks the gradients, and that no two weights overlap. `tie_hint` ends the message if two do.
StagedList stage_parameters(OpContext& ctx, const ListArgument& weights, const ListArgument& gradients,
                            std::string_view tie_hint);

// The update of one list. Its constructor does all that can fail or run Python code. A step with lists on several
// devices constructs all the updates before it runs the first, so that it is never left half done.
class AdamUpdate {
 public:
  AdamUpdate(const StagedList& staged, const std::vector<ParameterState>& states, const TensorView& stats);

  // With `stores_gradients`, a step that is not skipped leaves the gradients unscaled.
  void run(uint64_t seed, bool stores_gradients) const;

 private:
  const StagedList& staged_;
  const GradStats* stats_;
  AdamCoefficients* coefficients_;
  std::vector<Parameter> parameters_;
};

// Sets a float32 master to its weights, or clears a bf16 Kahan remainder.
void reset_extra(OpContext& ctx, const TensorView& weights, const TensorView& extra);

}  // namespace mixprec::ops
