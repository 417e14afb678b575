#include "ops/matmul/quantized_weights.hpp"

#include <numeric>

#include "ops/matmul/weight_panels.hpp"

namespace mixprec::ops {
namespace {

namespace widening = cuda::gemm::widening;

// Large enough that a panel's product fills an H100 for a wave or two at a few thousand rows.
constexpr int64_t kPanelBytes = 128 << 20;
constexpr int64_t kWidestGemmTile = 256;

// Plain fp8 is the fp8 scheme with a scale of 1.
const QuantFormat& quant_format_of(const GemmOperand& operand) {
  if (operand.format) return *operand.format;
  return kQuantFormats[int(operand.dtype == DType::kE4m3 ? Scheme::kE4m3 : Scheme::kE5m2)];
}

int64_t matrices_in(const TensorView& stack) { return stack.shape.without_last(2).product(); }

int64_t rows_per_block(const GemmOperand& operand) {
  return operand.block && operand.block->rows < operand.rows() ? operand.block->rows : BlockShape::kWholeAxis;
}

// Panels are about equal. They are whole GEMM tiles if that fits, and otherwise as narrow as 16-byte rows of the output
// and B's blocks allow.
int64_t panel_rows(const GemmOperand& b, DType compute) {
  const int value_bytes = size_of(compute) * (compute == DType::kFp32 ? 3 : 1);  // Float32 is then split in two.
  const int64_t limit = widening::forced.panel_bytes ? widening::forced.panel_bytes : kPanelBytes;
  const int64_t most = limit / (value_bytes * matrices_in(b.data) * b.k());
  if (most >= b.rows()) return b.rows();
  const int64_t block = std::max<int64_t>(rows_per_block(b), 1), wide = std::lcm(block, kWidestGemmTile);
  const int64_t unit = wide <= most ? wide : std::lcm<int64_t>(block, kVectorBytes);
  const int64_t units = ceil_div(b.rows(), unit), panels = ceil_div(units, std::max<int64_t>(most / unit, 1));
  return ceil_div(units, panels) * unit;
}

}  // namespace

bool must_widen(const GemmProblem& problem, const GemmOperand& operand) {
  return problem.compute && is_half(*problem.compute) && is_fp8(operand.dtype);
}

std::optional<widening::Weights> widening_weights([[maybe_unused]] const GemmProblem& problem) {
  if constexpr (kHasCuda) {
    const GemmOperand& b = problem.b;
    const QuantFormat& format = quant_format_of(b);
    int64_t block_k = b.block ? b.block->columns : BlockShape::kWholeAxis;
    if (block_k == BlockShape::kWholeAxis || (block_k >= b.k() && format.scale == ScaleType::kFp32)) block_k = 0;
    const int64_t all_rows = problem.out.shape.without_last(1).product();
    if (b.packing.axis != -2 && (!b.tensor_scale || b.tensor_scale->is_aligned()) &&
        widening::takes_blocks(format, block_k) && widening::beats_panels(ceil_div(all_rows, matrices_in(b.data))))
      return widening::Weights{format.scheme, int(block_k), b.tensor_scale ? b.tensor_scale->as<float>() : nullptr};
  }
  return std::nullopt;
}

void for_each_panel(OpContext& ctx, const GemmProblem& problem, const std::function<void(GemmProblem&)>& multiply) {
  const int64_t n = problem.b.rows(), step = panel_rows(problem.b, *problem.compute);
  for (int64_t begin = 0; begin < n; begin += step) {
    const OpContext::ScratchScope scope(ctx);
    const int64_t end = std::min(begin + step, n);
    GemmProblem part = problem;
    part.b = panel_of(problem.b, -2, begin, end);
    part.b.decode(ctx, *problem.compute);
    part.out = problem.out.sliced(-1, begin, end);
    if (problem.bias) part.bias = problem.bias->sliced(-1, begin, end);
    multiply(part);
  }
}

}  // namespace mixprec::ops
