// Lays a product out for the CPU kernels that read 16-bit and quantised weights as they are stored.
#include <cstring>

#include "cpu/gemm/native/packed_matmul.hpp"
#include "ops/matmul/weight_panels.hpp"
#include "ops/memory.hpp"

namespace mixprec::ops {
namespace {

// Codes that the kernels cannot read as they lie are copied to run along K, this many bytes at a time.
constexpr int64_t kPanelBytes = 8 << 20;
constexpr size_t kBandsPerLaunch = 4096;

bool has_contiguous_rows(const TensorView& view) {
  return view.shape[-1] == 1 || view.strides[-1] == view.item_bytes();
}

TensorView with_contiguous_rows(OpContext& ctx, const TensorView& stack) {
  if (has_contiguous_rows(stack)) return stack;
  return once_per_matrix(stack, [&](const TensorView& distinct) { return ctx.pack(distinct); });
}

float tensor_scale_of(const GemmOperand& b) {
  float scale = 1;
  if (b.tensor_scale) std::memcpy(&scale, b.tensor_scale->data, sizeof scale);
  return scale;
}

// Whether the kernels can decode its rows, once those are contiguous.
bool has_decodable_rows(const GemmOperand& b) {
  if (!b.format) return true;
  if (b.packing.axis == -2) return false;
  const int64_t block_k = block_side(b, -1);
  if (b.format->scale != ScaleType::kFp32) return block_k == std::min<int64_t>(b.format->block_columns, b.k());
  return block_k == b.k() || block_k % cpu::kPackedStep == 0;
}

// With so few rows of A, codes that run along N are read as they lie.
bool goes_crosswise(const GemmOperand& b, int64_t rows) {
  return rows <= cpu::kMostCrosswiseRows && b.rows() >= cpu::kPackedStep && !has_contiguous_rows(b.data) &&
         b.data.strides[-2] == b.data.item_bytes() && has_decodable_rows(b.transposed());
}

bool shares_one_weight(const GemmProblem& problem) {
  return !problem.ends && problem.b.data.shape.without_last(2).product() == 1;
}

bool kernels_take(const GemmProblem& problem) {
  constexpr int64_t kLeastStackedWeights = 256;  // NumPy loops over smaller matrices faster.
  const GemmOperand& b = problem.b;
  const DType compute = problem.compute.value_or(DType::kFp32);
  if (problem.k_per_split || compute == DType::kFp64) return false;
  if (b.format ? compute == DType::kTf32 : size_of(b.dtype) > 2 || !is_exact(b.dtype, compute)) return false;
  if (shares_one_weight(problem)) return has_decodable_rows(b) || goes_crosswise(b, problem.out.size() / b.rows());
  if (!problem.ends && b.rows() * b.k() < kLeastStackedWeights) return false;
  return has_decodable_rows(b) || goes_crosswise(b, problem.out.shape[-2]);
}

// Gathers matrices that have the same strides and widths, so that the threads share all their tiles.
class Launcher {
 public:
  Launcher(OpContext& ctx, bool may_round_b) : ctx_(ctx), may_round_b_(may_round_b) {}

  void add(const GemmViews& views) {
    const TensorView& codes = views.b.data;
    const bool is_readable = has_contiguous_rows(codes) || goes_crosswise(views.b, views.out.shape[-2]);
    const int64_t most_codes = kPanelBytes / codes.item_bytes();
    if (!is_readable && codes.size() <= most_codes) return add_copy(views);
    if (views.out.ndim() > 2) {
      const int64_t count = views.out.shape[0], step = is_readable ? 1 : views.matrices_within(most_codes);
      for (int64_t begin = 0; begin < count; begin += step) add(views.matrices(begin, std::min(begin + step, count)));
    } else if (is_readable) {
      add_bands(views, true);
    } else {
      for (int64_t begin = 0, end; begin < codes.shape[0]; begin = end) {
        end = panel_end(views.b, -2, begin, 2 * ceil_div(most_codes, 2 * codes.shape[1]));
        add_copy(views.columns(begin, end));
      }
    }
  }

  // Bands are of one height, in whole vectors, so that tiles take the same time.
  void add_bands(const GemmViews& views, bool has_weights) {
    static constexpr float kOne = 1;
    const auto& [a, b, bias, c, out] = views;
    const char* const scales = b.scales ? b.scales->data : reinterpret_cast<const char*>(&kOne);
    const int64_t rows = out.shape[0];
    if (rows == 0) return;
    const int64_t height = round_up(ceil_div(rows, ceil_div(rows, cpu::kMostBandRows)), 32);
    for (int64_t top = 0; top < rows; top += height) {
      if (bands_.empty()) describe(views);
      bands_.push_back({std::min(height, rows - top), a.data + top * a.strides[0], has_weights ? b.data.data : nullptr,
                        scales, bias && has_weights ? bias->data : nullptr, c ? c->data + top * c->strides[0] : nullptr,
                        out.data + top * out.strides[0]});
      if (bands_.size() == kBandsPerLaunch) launch();
    }
  }

  // Returns whether every launch so far has succeeded.
  bool launch() {
    op_.bands = bands_.data();
    op_.band_count = bands_.size();
    if (is_sound_ && !bands_.empty()) ctx_.unlocked([&] { is_sound_ = cpu::packed_matmul(op_); });
    bands_.clear();
    return is_sound_;
  }

 private:
  void add_copy(GemmViews views) {
    launch();  // The copy has other strides.
    const OpContext::ScratchScope scope(ctx_);
    views.b.data = with_contiguous_rows(ctx_, views.b.data);
    add(views);
    launch();
  }

  void describe(const GemmViews& views) {
    const auto& [a, b, bias, c, out] = views;
    // Plain fp8 is taken as codes under a scale of 1.
    const QuantFormat* const unscaled =
        is_fp8(b.dtype) ? &kQuantFormats[int(b.dtype == DType::kE4m3 ? Scheme::kE4m3 : Scheme::kE5m2)] : nullptr;
    const bool is_crosswise = goes_crosswise(b, out.shape[0]);
    op_ = {.n = out.shape[1],
           .k = a.shape[1],
           .a_type = a.dtype(),
           .bias_type = bias ? bias->dtype() : DType::kFp32,
           .out_type = out.dtype(),
           .a_stride = a.strides[0],
           .code_stride = b.data.strides[is_crosswise ? -1 : -2],
           .c_stride = c ? c->strides[0] : 0,
           .out_stride = out.strides[0],
           .format = b.format ? b.format : unscaled,
           .b_type = b.dtype,
           .block_rows = block_side(b, -2),
           .block_k = block_side(b, -1),
           .scale_row_stride = b.block ? b.scales->strides[-2] : 0,
           .scale_k_stride = b.block ? b.scales->strides[-1] : 0,
           .tensor_scale = tensor_scale_of(b),
           .is_crosswise = is_crosswise,
           .may_round_b = may_round_b_};
  }

  OpContext& ctx_;
  const bool may_round_b_;
  bool is_sound_ = true;
  cpu::PackedMatmulOp op_{};
  std::vector<cpu::Band> bands_;
};

// A stack of activations that share one weight is one matrix, which reads the weight once.
void merge_rows(OpContext& ctx, GemmViews& views) {
  const int64_t n = views.out.shape[-1], k = views.a.shape[-1], rows = views.out.size() / n;
  const std::optional<TensorView> merged = views.a.reshaped({rows, k});
  views.a = merged && has_contiguous_rows(*merged) ? *merged : *ctx.pack(views.a).reshaped({rows, k});
  views.out = *views.out.reshaped({rows, n});
  if (views.c) views.c = views.c->reshaped({rows, n});
  while (views.b.data.ndim() > 2) views.b = views.b.of_group(0);
}

// Whether `a` is the weight, as in w @ x, so that the transposed product suits the kernels better.
bool is_better_transposed(const GemmProblem& problem) {
  constexpr int64_t kFewColumns = 8, kLeastBytes = 1 << 14;  // Less does not pay for transposing the result.
  const GemmOperand &a = problem.a, &b = problem.b;
  if (problem.ends || problem.bias || b.format || b.rows() >= a.rows()) return false;
  if (a.data.size() * a.data.item_bytes() < kLeastBytes) return false;
  return a.format || b.dtype == DType::kFp32 || b.rows() <= kFewColumns;
}

bool multiply_as_given(OpContext& ctx, const GemmProblem& problem) {
  if (!kernels_take(problem)) return false;
  const OpContext::ScratchScope scope(ctx);
  GemmOperand a = problem.a;
  a.decode(ctx, problem.compute.value_or(DType::kFp32));

  // The sum is added to `out` only once it is whole, since Ctrl-C or an overflow may stop the kernels.
  const TensorView& target = problem.out;
  GemmViews views{a.data, problem.b, {}, {}, ctx.stage(target, target.is_dense() && !problem.accumulate)};
  if (problem.bias) views.bias = with_contiguous_rows(ctx, *problem.bias);
  if (problem.accumulate) views.c = target.is_dense() ? target : views.out;
  if (problem.accumulate && !target.is_dense()) copy(ctx, target, views.out);

  if (shares_one_weight(problem) && target.ndim() > 2) merge_rows(ctx, views);
  views.a = with_contiguous_rows(ctx, views.a);

  Launcher launcher(ctx, problem.compute == DType::kBf16);
  if (problem.ends) {
    launcher.add_bands(for_each_group(views, *problem.ends, [&](const GemmViews& group) { launcher.add(group); }),
                       false);
  } else {
    launcher.add(views);
  }
  if (!launcher.launch()) return false;
  ctx.deliver(*views.out.reshaped(target.shape), target);
  return true;
}

}  // namespace

bool multiply_packed(OpContext& ctx, const GemmProblem& problem) {
  if (size_of(problem.a.dtype) <= 2 && is_better_transposed(problem)) {
    GemmProblem transposed = problem;
    std::swap(transposed.a, transposed.b);
    transposed.out = problem.out.transposed();
    if (multiply_as_given(ctx, transposed)) return true;
  }
  return multiply_as_given(ctx, problem);
}

}  // namespace mixprec::ops
