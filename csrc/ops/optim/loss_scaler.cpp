#include "ops/optim/loss_scaler.hpp"

#include "ops/cast.hpp"
#include "ops/optim/fields.hpp"

namespace mixprec::ops {

ScalerState new_scaler_state(double scale, double min_scale, double growth_factor, double backoff_factor,
                             int growth_interval, int growth_tracker) {
  return {.scale = to_float32(scale),
          .min_scale = to_float32(min_scale),
          .growth_factor = growth_factor,
          .backoff_factor = backoff_factor,
          .growth_interval = growth_interval,
          .growth_tracker = growth_tracker,
          .culprit = ScalerState::kNobody};
}

TensorView scaler_field(const TensorView& state, std::string_view name) {
  return field_of(state, name,
                  {MIXPREC_FIELD(ScalerState, scale), MIXPREC_FIELD(ScalerState, growth_factor),
                   MIXPREC_FIELD(ScalerState, backoff_factor), MIXPREC_FIELD(ScalerState, growth_interval),
                   MIXPREC_FIELD(ScalerState, growth_tracker), MIXPREC_FIELD(ScalerState, culprit),
                   MIXPREC_FIELD(ScalerState, loss_not_finite)});
}

std::vector<ScaleChange> scale_history(const ScalerState& state) {
  std::vector<ScaleChange> changes;
  for (int64_t i = std::max<int64_t>(state.changes - ScalerState::kHistory, 0); i < state.changes; ++i)
    changes.push_back(state.history[i % ScalerState::kHistory]);
  return changes;
}

TensorView scale_loss(OpContext& ctx, const TensorView& loss, Handle scaler, const Out& out) {
  const DType dtype = ctx.dtype_of("loss", loss);
  const TensorView target = ctx.output(out, loss.shape, DType::kFp32), staged = ctx.stage(target);
  const TensorView source = dtype == DType::kFp32 ? ctx.dense(loss) : convert(ctx, loss, DType::kFp32);
  ctx.launch(ScaleLossOp{scaler_state(ctx, scaler), source.as<float>(), staged.as<float>(), loss.size()});
  ctx.deliver(staged, target);
  return target;
}

}  // namespace mixprec::ops
