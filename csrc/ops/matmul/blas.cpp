// The CPU's products that its own kernels do not take: decode the operands, then call NumPy's BLAS. Weights are decoded
// a panel at a time.
#include "cpu/runtime/thread_pool.hpp"
#include "ops/cast.hpp"
#include "ops/matmul/weight_panels.hpp"
#include "ops/memory.hpp"

namespace mixprec::ops {
namespace {

// The size of a panel of weights, and of the sums that go with it.
constexpr int64_t kPanelElements = 1 << 20;

// BLAS cannot be stopped by Ctrl-C, so it gets pieces of under a second: 34 GFLOP of float32 for each thread.
constexpr int64_t kMostWorkPerThread = int64_t(1) << 36;
int64_t forced_work = 0;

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
    TensorView a = views.a, b = decoded(ctx_, views.b, problem_.compute).transposed(), sums = views.out;
    const int64_t k = a.shape[-1], step = problem_.k_per_split ? problem_.k_per_split : k;
    if (b.ndim() == 2 && a.ndim() > 2) {  // One large product is faster than a loop over small ones.
      const int64_t rows = a.shape.without_last(1).product();
      const std::optional<TensorView> tall = a.reshaped({rows, k});
      a = tall ? *tall : *ctx_.pack(a).reshaped({rows, k});
      sums = sums.reshaped({rows, sums.shape[-1]}).value();
    }
    const TensorView partial = step < k ? ctx_.scratch(sums.shape, sums.dtype()) : sums;
    for (int64_t begin = 0; begin < k; begin += step) {
      const int64_t end = std::min(begin + step, k);
      multiply_in_pieces(a.sliced(-1, begin, end), b.sliced(-2, begin, end), begin ? partial : sums);
      if (begin) blas_.add(sums, partial);
    }
    if (views.bias) blas_.add(views.out, decoded(ctx_, *views.bias));
  }

  // Halves the result along its first long batch axis, or else along the longer side of its matrix.
  void multiply_in_pieces(const TensorView& a, const TensorView& b, const TensorView& result) {
    const double most = forced_work ? forced_work : double(kMostWorkPerThread) * cpu::get_num_threads();
    if (result.size() == 1 || double(result.size()) * a.shape[-1] * result.item_bytes() <= most)
      return blas_.multiply(a, b, result);
    int axis = -result.ndim();
    while (axis < -2 && result.shape[axis] == 1) ++axis;
    if (axis == -2 && result.shape[-2] < result.shape[-1]) axis = -1;
    const int64_t length = result.shape[axis];
    for (const auto& [begin, end] : {std::pair<int64_t, int64_t>(0, length / 2), {length / 2, length}}) {
      const auto part = [&, begin = begin, end = end](const TensorView& side, int summed_axis) {
        const bool is_cut = axis != summed_axis && -axis <= side.ndim() && side.shape[axis] > 1;
        return is_cut ? side.sliced(axis, begin, end) : side;
      };
      multiply_in_pieces(part(a, -1), part(b, -2), result.sliced(axis, begin, end));
    }
  }

  OpContext& ctx_;
  const GemmProblem& problem_;
  Blas& blas_;
};

}  // namespace

void force_blas_work(int64_t most) { forced_work = most; }

void multiply_by_blas(OpContext& ctx, const GemmProblem& problem, Blas& blas) { BlasProduct(ctx, problem, blas).run(); }

}  // namespace mixprec::ops
