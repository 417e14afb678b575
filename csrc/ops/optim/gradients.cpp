#include "ops/optim/gradients.hpp"

#include "ops/cast.hpp"
#include "ops/optim/fields.hpp"
#include "ops/optim/loss_scaler.hpp"

namespace mixprec::ops {

TensorView unscale_check_norm(OpContext& ctx, const std::vector<TensorEntry>& entries,
                              const GradStatsOptions& options) {
  const TensorList<TensorEntry> list = list_of(entries);
  TensorView stats = ctx.scratch({int64_t(sizeof(GradStats) + list.count * sizeof(int32_t))}, kByteItem);
  stats.library = &ctx.library();  // Copies of its fields are arrays of the gradients' library.
  ctx.launch(UnscaleCheckNormOp{list, options.scaler ? &options.scaler->scale : options.scale, options.scaler,
                                options.first_number, options.alarm, options.other_squares, options.max_norm,
                                ctx.scratch({list.tiles()}, DType::kFp64).as<double>(), stats.as<GradStats>()});
  return stats;
}

TensorView grad_stats_field(const TensorView& stats, std::string_view name) {
  if (name != "flags")
    return field_of(stats, name,
                    {MIXPREC_FIELD(GradStats, squares), MIXPREC_FIELD(GradStats, norm),
                     MIXPREC_FIELD(GradStats, unscale), MIXPREC_FIELD(GradStats, found)});
  constexpr int64_t kHeaderBytes = sizeof(GradStats), kFlagBytes = sizeof(int32_t);
  TensorView flags = stats.restrided({(stats.size() - kHeaderBytes) / kFlagBytes}, {kFlagBytes}, kHeaderBytes);
  flags.item = &kInt32Item;
  return flags;
}

bool can_write_in_place(OpContext& ctx, const ListArgument& gradients) {
  const auto is_writable = [](const TensorView& view) { return view.writable && view.is_disjoint(); };
  return std::ranges::all_of(gradients.views, is_writable) && !any_overlap(ctx, gradients);
}

TensorView clip_grad_norm(OpContext& ctx, const ListArgument& gradients, double max_norm) {
  check_written_types(ctx, gradients);
  check_writable(ctx, gradients);
  check_apart(ctx, gradients);
  const StagedList staged(ctx, gradients.views, {}, StagedList::kWrittenInPlace);
  TensorView stats = unscale_check_norm(ctx, staged.entries_without_targets(), {.max_norm = max_norm});
  for (const TensorView& view : gradients.views) ctx.mark_written(view);
  ctx.launch(MultiTensorScaleOp{list_of(staged.entries()), stats.as<GradStats>(), 1}, CtrlC::kWaits);
  staged.deliver_gradients();
  return stats;
}

void accumulate(OpContext& ctx, const ListArgument& totals, const ListArgument& gradients, double weight,
                std::optional<Rounding> rounding) {
  check_written_types(ctx, totals);
  for (size_t i = 0; i < totals.views.size() && !rounding; ++i)
    if (totals.views[i].dtype() != DType::kFp32)
      ctx.fail<TypeError>(totals.label(i), " has dtype ", *totals.views[i].item,
                          ", in which small terms round away; pass rounding='stochastic' or 'nearest', or keep the "
                          "total in float32");
  check_writable(ctx, totals);
  check_shapes(ctx, gradients, totals);
  check_apart(ctx, totals, gradients);
  const StagedList staged(ctx, gradients.views, totals.views);
  const Rounding mode = rounding.value_or(Rounding::kNearest);
  std::vector<PhiloxState> philox(mode == Rounding::kNearest ? 0 : totals.views.size());
  for (PhiloxState& state : philox) state = ctx.random_bits(mode);
  for (const TensorView& view : totals.views) ctx.mark_written(view);
  ctx.launch(MultiTensorScaleOp{list_of(staged.entries()), nullptr, to_float32(weight), mode, philox.data()},
             CtrlC::kWaits);
  staged.deliver_targets();
}

std::pair<std::vector<TensorView>, TensorView> unscale(OpContext& ctx, const ListArgument& gradients, Handle scaler,
                                                       int first_number) {
  check_floats(ctx, gradients);
  std::vector<TensorView> unscaled;
  for (const TensorView& view : gradients.views) unscaled.push_back(ctx.output({}, view.shape, DType::kFp32));
  const StagedList staged(ctx, gradients.views, unscaled);
  const GradStatsOptions options{.scaler = scaler_state(ctx, scaler), .first_number = first_number};
  return {std::move(unscaled), unscale_check_norm(ctx, staged.entries(), options)};
}

}  // namespace mixprec::ops
