// Products on the CPU at its full speed: decode the operands, then call NumPy's BLAS.
#include "ops/cast.hpp"
#include "ops/matmul/problem.hpp"

namespace mixprec::ops {
namespace {

// Rounded to the compute type, and then held in float32 or float64.
TensorView decoded(OpContext& ctx, GemmOperand operand, std::optional<DType> compute) {
  if (compute && compute != DType::kFp64) operand.decode(ctx, *compute);
  if (operand.dtype != DType::kFp64 && operand.dtype != DType::kTf32) operand.decode(ctx, DType::kFp32);
  return operand.data;
}

TensorView decoded(OpContext& ctx, const TensorView& term) { return decoded(ctx, {"", term, term.dtype()}, {}); }

TensorView rows_of(const TensorView& matrix, int64_t begin, int64_t end) {
  return matrix.restrided({end - begin, matrix.shape[1]}, matrix.strides, begin * matrix.strides[0]);
}

}  // namespace

void multiply_by_blas(OpContext& ctx, const GemmProblem& problem, Blas& blas) {
  const TensorView& target = problem.out;
  const DType sum_type = problem.compute == DType::kFp64 ? DType::kFp64 : DType::kFp32;
  const bool in_place = target.dtype() == sum_type && !problem.accumulate;
  const TensorView sums = in_place ? ctx.stage(target) : ctx.scratch(target.shape, sum_type);
  const auto multiply = [&](const TensorView& a, const GemmOperand& b, std::optional<TensorView> bias,
                            const TensorView& result) {
    const OpContext::ScratchScope scope(ctx);
    if (bias) bias = decoded(ctx, *bias);
    blas.multiply(a, decoded(ctx, b, problem.compute).transposed(), bias ? &*bias : nullptr, result,
                  problem.k_per_split);
  };

  if (const OpContext::ScratchScope scope(ctx); !problem.ends) {
    multiply(decoded(ctx, problem.a, problem.compute), problem.b, problem.bias, sums);
  } else {
    const TensorView a = decoded(ctx, problem.a, problem.compute);
    const Groups groups{problem.ends->data, int(problem.ends->item_bytes()), int(problem.ends->size())};
    const bool has_bias_per_group = problem.bias && problem.bias->ndim() > 2;
    const int64_t rows = sums.shape[0];
    int64_t begin = 0;
    for (int group = 0; group < groups.count; ++group)
      if (const int64_t end = groups.end(group, rows); end > begin) {
        multiply(rows_of(a, begin, end), problem.b.of_group(group),
                 has_bias_per_group ? problem.bias->at(group) : problem.bias, rows_of(sums, begin, end));
        begin = end;
      }
    ctx.clear(rows_of(sums, begin, rows));
  }
  if (problem.accumulate) blas.add(sums, decoded(ctx, target));
  if (target.dtype() == sum_type) return ctx.deliver(sums, target);

  // Ctrl-C must not leave the sum added to a part of `out`.
  const TensorView rounded = ctx.stage(target, target.is_dense() && !problem.accumulate);
  convert_into(ctx, sums, target.dtype(), rounded);
  ctx.deliver(rounded, target);
}

}  // namespace mixprec::ops
