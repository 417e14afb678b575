#include "ops/optim/adamw.hpp"

#include "ops/cast.hpp"

namespace mixprec::ops {

void check_weights(OpContext& ctx, const ListArgument& weights, const std::vector<TensorView>& originals) {
  for (size_t i = 0; i < originals.size(); ++i)
    if (const TensorView &now = weights.views.at(i), &before = originals[i];
        now.shape != before.shape || now.item != before.item || now.device != before.device)
      ctx.fail(weights.label(i), " has changed its shape, dtype or device; make a new AdamW");
  check_written_types(ctx, weights);
  check_writable(ctx, weights);
}

StagedList stage_parameters(OpContext& ctx, const ListArgument& weights, const ListArgument& gradients,
                            std::string_view tie_hint) {
  check_shapes(ctx, gradients, weights);
  if (!any_overlap(ctx, weights, gradients)) return {ctx, gradients.views, weights.views};
  check_apart(ctx, weights, {}, tie_hint);
  // A gradient may be another parameter's weights, as the gradients of a * b are, and must be read before they change.
  return {ctx, gradients.views, weights.views, StagedList::kReadFromCopies};
}

AdamUpdate::AdamUpdate(const StagedList& staged, const std::vector<ParameterState>& states, const TensorView& stats)
    : staged_(staged),
      stats_(stats.as<GradStats>()),
      coefficients_(
          reinterpret_cast<AdamCoefficients*>(staged.ctx().workspace(states.size() * sizeof(AdamCoefficients)))) {
  parameters_.reserve(states.size());
  for (const TensorEntry& entry : staged.entries()) {
    const ParameterState& state = states.at(parameters_.size());
    const AdamSettings& group = *state.settings;
    const Parameter::Update update = entry.target_type == DType::kFp32 ? Parameter::kNearest : group.update;
    parameters_.push_back({entry, state.extra, state.first_moment, state.second_moment, state.steps, group.lr,
                           group.beta1, group.beta2, group.eps, group.weight_decay, group.lr_address,
                           group.beta1_address, group.beta2_address, update, group.moments, state.number});
  }
}

void AdamUpdate::run(uint64_t seed, bool stores_gradients) const {
  staged_.ctx().launch(AdamOp{list_of(parameters_), stats_, seed, stores_gradients, coefficients_}, CtrlC::kWaits);
  staged_.deliver_targets();
  if (stores_gradients) staged_.deliver_gradients();
}

void reset_extra(OpContext& ctx, const TensorView& weights, const TensorView& extra) {
  if (extra.dtype() == DType::kFp32)
    convert_into(ctx, weights, DType::kFp32, extra);
  else
    ctx.clear(extra);
}

}  // namespace mixprec::ops
