#include "ops/stats.hpp"

#include "ops/cast.hpp"
#include "ops/memory.hpp"

namespace mixprec::ops {
namespace {

constexpr int64_t kWordBytes = sizeof(int64_t);

TensorView zeroed_words(OpContext& ctx, const Dims& shape) {
  TensorView words = ctx.scratch(shape, kInt64Item);
  ctx.clear(words);
  return words;
}

TensorView on_host(OpContext& ctx, const TensorView& view) {
  return ctx.on_gpu() ? transfer(ctx, view, ctx.numpy(), kCpu) : view;
}

int64_t bin_count(DType dtype) { return dtype == DType::kFp64 ? kHistogramBins<double> : kHistogramBins<float>; }

// `words` is on the host, and holds an ExponentHistogram and its bins.
Histogram read_histogram(const TensorView& words, DType dtype) {
  constexpr int64_t kColumns = HistogramLimits::kCuts + 1, kRowBytes = kColumns * kWordBytes;
  ExponentHistogram& header = *words.as<ExponentHistogram>();
  const int64_t binades = bin_count(dtype) / kColumns;
  const int64_t magnitude_mask = dtype == DType::kFp64 ? Ieee<double>::kMagnitudeMask : Ieee<float>::kMagnitudeMask;
  // The first binade holds the zeros, and the last holds the infinities and NaNs.
  Histogram histogram{
      .reaching = std::to_array(header.reaching),
      .smallest = -header.least_negated & magnitude_mask,
      .largest = header.largest,
      .bins = words.restrided({binades - 2, kColumns}, {kRowBytes, kWordBytes}, sizeof header + kRowBytes)};
  for (int column = 0; column < kColumns; ++column)
    histogram.nonfinite += header.bins()[(binades - 1) * kColumns + column];
  return histogram;
}

Elements wide_elements(OpContext& ctx, const TensorView& view) {
  return (WideTypes::contains(view.dtype()) ? ctx.dense(view) : convert(ctx, view, DType::kFp32)).elements();
}

}  // namespace

std::vector<Histogram> exponent_histograms(OpContext& ctx, const std::vector<HistogramInput>& inputs) {
  int64_t bins = 0;
  for (const auto& [name, x, limits] : inputs) bins = std::max(bins, bin_count(ctx.dtype_of(name, x)));
  const int64_t count = inputs.size();
  const TensorView words = zeroed_words(ctx, {count, int64_t(sizeof(ExponentHistogram)) / kWordBytes + bins});
  for (int64_t i = 0; i < count; ++i) {
    const auto& [name, x, limits] = inputs[i];
    if (x.size() == 0) continue;
    const OpContext::ScratchScope scope(ctx);
    ctx.launch(ExponentHistogramOp{ctx.dense(x.in_any_order()).elements(), x.size(), limits,
                                   words.at(i).as<ExponentHistogram>()});
  }
  const TensorView host = on_host(ctx, words);
  std::vector<Histogram> histograms;
  for (int64_t i = 0; i < count; ++i) histograms.push_back(read_histogram(host.at(i), inputs[i].x.dtype()));
  return histograms;
}

UpdateCounts lost_updates(OpContext& ctx, const ListArgument& weight_list, const ListArgument& update_list,
                          ValueFormat format) {
  check_floats(ctx, weight_list);
  check_shapes(ctx, update_list, weight_list);
  const auto &weights = weight_list.views, &updates = update_list.views;
  const TensorView counts = zeroed_words(ctx, {sizeof(UpdateCounts) / kWordBytes});
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i].size() == 0) continue;
    const OpContext::ScratchScope scope(ctx);
    // The kernel rounds the weights to the format. Narrowing float64 to float32 before that would round them twice.
    const TensorView weight =
        weights[i].dtype() == DType::kFp64 ? round_to(ctx, weights[i], format, {}, {}) : weights[i];
    ctx.launch(LostUpdatesOp{wide_elements(ctx, weight), wide_elements(ctx, updates.at(i)), weight.size(),
                             value_rule(format, format, {}), counts.as<UpdateCounts>()});
  }
  return *on_host(ctx, counts).as<UpdateCounts>();
}

UpdateCounts lost_updates(OpContext& ctx, const ListArgument& weights, const TensorView& scalar, ValueFormat format) {
  const TensorView update = convert(ctx, scalar, DType::kFp32);
  ListArgument updates;
  for (const TensorView& weight : weights.views)
    updates.views.push_back(update.restrided(weight.shape, Dims::zeros(weight.ndim())));
  return lost_updates(ctx, weights, updates, format);
}

TensorView magnitudes(OpContext& ctx, const TensorView& x) {
  const DType dtype = ctx.dtype_of("x", x);
  const TensorView source = ctx.dense(x.in_any_order()), target = ctx.output({}, source.shape, dtype);
  if (x.size()) ctx.launch(AbsOp{source.elements(), target.data, x.size()});
  return target;
}

}  // namespace mixprec::ops
