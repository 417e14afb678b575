// Products whose groups cut the summed axis. A GPU takes all the groups in one launch, and the CPU one at a time.
#include <utility>

#include "ops/matmul/weight_panels.hpp"
#include "ops/memory.hpp"

namespace mixprec::ops {
namespace {

// The columns of one group. An operand that is not padded has no scales that vary along K.
GemmOperand slice_of(const GemmOperand& operand, int group, int begin, int end) {
  if (!operand.is_padded) return panel_of(operand, -1, begin, end);
  const int64_t first = int64_t(KGroups::first_block(group, begin)) * kScaleBlockK;
  GemmOperand slice = panel_of(operand, -1, first, first + end - begin);
  if (operand.has_one_scale_per_group) {
    slice.scales = slice.scales->sliced(-1, 0, 1);
    slice.block->columns = BlockShape::kWholeAxis;
  }
  slice.is_padded = slice.has_one_scale_per_group = false;
  return slice;
}

void multiply_each(OpContext& ctx, GemmProblem& problem, const std::function<void(GemmProblem&)>& multiply) {
  for (GemmOperand* operand : {&problem.a, &problem.b})
    if (!operand->is_padded && (operand->scales_vary_along_k() || operand->packing.axis))
      operand->decode(ctx, problem.compute.value_or(DType::kFp32));

  // Ctrl-C must not leave the sums added to only some of the groups.
  const TensorView target = problem.out, staged = ctx.stage(target, !problem.accumulate);
  if (problem.accumulate) copy(ctx, target, staged);
  const KGroups groups = *std::exchange(problem.k_groups, std::nullopt);
  for (int group = 0, begin = 0; group < groups.count; ++group) {
    const OpContext::ScratchScope scope(ctx);
    const int end = std::max<int>(groups.end(group, groups.length), begin);
    GemmProblem part = problem;
    part.out = staged.at(group);
    if (end == begin) {
      part.sum_nothing(ctx);
    } else {
      part.a = slice_of(problem.a, group, begin, end);
      part.b = slice_of(problem.b, group, begin, end);
    }
    multiply(part);
    begin = end;
  }
  ctx.deliver(staged, target);
}

// 16-bit operands are loaded by columns, so their groups may start anywhere. Any others are padded.
void lay_out_groups(OpContext& ctx, GemmProblem& problem) {
  GemmOperand &a = problem.a, &b = problem.b;
  KGroups& groups = *problem.k_groups;
  const bool has_columns = std::min({a.rows(), b.rows(), a.k()}) > 1;
  groups.is_padded = a.is_padded || b.is_padded || !problem.compute || !is_half(*problem.compute) || !has_columns;
  for (GemmOperand* operand : {&a, &b}) {
    const bool needs_padding = groups.is_padded && !operand->is_padded;
    if (problem.compute) operand->decode(ctx, *problem.compute);
    if (!needs_padding) continue;
    operand->data = pad_groups(ctx, operand->data, groups);
    if (operand->block) operand->block->columns = BlockShape::kWholeAxis;
  }
}

}  // namespace

void multiply_k_groups(OpContext& ctx, GemmProblem& problem, const std::function<void(GemmProblem&)>& multiply) {
  if (!ctx.on_gpu()) return multiply_each(ctx, problem, multiply);
  lay_out_groups(ctx, problem);
  multiply(problem);
}

}  // namespace mixprec::ops
