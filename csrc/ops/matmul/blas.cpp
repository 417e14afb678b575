// The CPU's products that its own kernels do not take: decode the operands, then call NumPy's BLAS. Weights are decoded
// a panel at a time.
#include "ops/cast.hpp"
#include "ops/matmul/weight_panels.hpp"
#include "ops/memory.hpp"

namespace mixprec::ops {
namespace {

// The size of a panel of weights, and of the sums that go with it.
constexpr int64_t kPanelElements = 1 << 20;

// Rounded to the compute type, and then held in float32 or float64.
TensorView decoded(OpContext& ctx, GemmOperand operand, std::optional<DType> compute) {
  if (compute && compute != DType::kFp64) operand.decode(ctx, *compute);
  if (operand.dtype != DType::kFp64 && operand.dtype != DType::kTf32) operand.decode(ctx, DType::kFp32);
  return operand.data;
}

TensorView decoded(OpContext& ctx, const TensorView& term) { return decoded(ctx, {"", term, term.dtype()}, {}); }

class BlasProduct {
 public:
  BlasProduct(OpContext& ctx, const GemmProblem& problem, Blas& blas) : ctx_(ctx), problem_(problem), blas_(blas) {}

  // Cuts a large product into columns.
  void run() {
    const OpContext::ScratchScope scope(ctx_);
    const TensorView& target = problem_.out;
    GemmViews views{decoded(ctx_, problem_.a, problem_.compute), problem_.b, problem_.bias, {}, target};
    if (!needs_panels(views.b)) return write_columns(views);
    // Short panels would spend their time adding partial sums, and narrow ones in BLAS's packing of `a`. Within that,
    // a panel is long in the direction that the codes run.
    const int64_t n = target.shape[-1], rows = target.size() / n;
    const bool runs_along_k = views.b.data.strides[-1] == views.b.data.item_bytes();
    const int64_t depth = std::min(runs_along_k ? 4096 : std::clamp<int64_t>(32 * rows, 128, 2048), views.b.k());
    const int64_t width = round_up(std::max<int64_t>(kPanelElements / std::max(depth, rows), 256), 2);
    if (n <= width) return write_columns(views);

    // Ctrl-C must not leave the sum added to a part of `out`.
    views.out = ctx_.stage(target, !problem_.accumulate);
    if (problem_.accumulate) copy(ctx_, target, views.out);
    for (int64_t begin = 0, end; begin < n; begin = end) {
      end = panel_end(views.b, -2, begin, width);
      write_columns(views.columns(begin, end));
    }
    ctx_.deliver(views.out, target);
  }

 private:
  bool needs_panels(const GemmOperand& b) const {
    const bool is_rounded = problem_.compute != DType::kFp32 && problem_.compute != DType::kFp64;
    return (is_rounded || size_of(b.dtype) < 4) && b.shape().product() > kPanelElements;
  }

  void write_columns(GemmViews views) {
    const OpContext::ScratchScope scope(ctx_);
    const TensorView target = views.out;
    const DType sum_type = problem_.compute == DType::kFp64 ? DType::kFp64 : DType::kFp32;
    const bool in_place = target.dtype() == sum_type && !problem_.accumulate;
    const TensorView& sums = views.out = in_place ? ctx_.stage(target) : ctx_.scratch(target.shape, sum_type);
    if (problem_.ends)
      ctx_.clear(for_each_group(views, *problem_.ends, [&](const GemmViews& group) { multiply(group); }).out);
    else
      multiply(views);
    if (problem_.accumulate) blas_.add(sums, decoded(ctx_, target));
    if (target.dtype() == sum_type) return ctx_.deliver(sums, target);

    const TensorView rounded = ctx_.stage(target, target.is_dense() && !problem_.accumulate);
    convert_into(ctx_, sums, target.dtype(), rounded);
    ctx_.deliver(rounded, target);
  }

  // Cuts a large `b` into its matrices, and those along K.
  void multiply(const GemmViews& views) {
    if (!needs_panels(views.b)) return multiply_whole(views);
    const auto& [a, b, bias, c, sums] = views;
    if (b.data.ndim() > 2) {
      const int64_t count = sums.shape[0], step = views.matrices_within(kPanelElements);
      for (int64_t begin = 0; begin < count; begin += step)
        multiply(views.matrices(begin, std::min(begin + step, count)));
      return;
    }
    const OpContext::ScratchScope scope(ctx_);
    const TensorView partial = ctx_.scratch(sums.shape, sums.dtype());
    const int64_t k = b.k(), depth = round_up(ceil_div(kPanelElements, b.rows()), 2);
    for (int64_t begin = 0, end; begin < k; begin = end) {
      end = panel_end(b, -1, begin, depth);
      multiply_whole({a.sliced(-1, begin, end), panel_of(b, -1, begin, end), end == k ? bias : std::nullopt, c,
                      begin ? partial : sums});
      if (begin) blas_.add(sums, partial);
    }
  }

  void multiply_whole(const GemmViews& views) {
    const OpContext::ScratchScope scope(ctx_);
    const auto bias = views.bias ? std::optional(decoded(ctx_, *views.bias)) : std::nullopt;
    blas_.multiply(views.a, decoded(ctx_, views.b, problem_.compute).transposed(), bias ? &*bias : nullptr, views.out,
                   problem_.k_per_split);
  }

  OpContext& ctx_;
  const GemmProblem& problem_;
  Blas& blas_;
};

}  // namespace

void multiply_by_blas(OpContext& ctx, const GemmProblem& problem, Blas& blas) { BlasProduct(ctx, problem, blas).run(); }

}  // namespace mixprec::ops
