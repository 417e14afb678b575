// Softmax, norms and cross-entropy. Each is a program in numerics/rowwise, which row_driver.hpp runs on every row.
#include "cpu/kernel_table.hpp"
#include "cpu/rowwise/row_driver.hpp"
#include "numerics/rowwise/norm.hpp"
#include "numerics/rowwise/softmax.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

template <class Program>
void run_norm(const RowwiseOp& op) {
  if (op.norm.spatial >= ChannelWeights::kShortestChannel)
    run_rows<Program, ChannelWeights>(op);
  else
    run_rows<Program, ColumnWeights>(op);
}

int64_t count_rows(const RowwiseOp& op) {
  int64_t count = 0;
  for (int64_t row = 0; row < op.rows; ++row) count += op.cross_entropy.target(row) != op.cross_entropy.ignore_index;
  return count;
}

void cross_entropy(RowwiseOp op) {
  CrossEntropyArguments& loss = op.cross_entropy;
  const HeapArray<float> losses(loss.reduction == Reduction::kNone ? 0 : op.rows);
  loss.row_losses = losses.data() ? losses.data() : loss.loss;
  run_rows<CrossEntropy>(op);
  if (loss.reduction == Reduction::kNone) return;
  // This is a task so that it runs in the default floating-point environment.
  parallel_for(1, 1, [&](int64_t, int64_t) {
    double total = 0;
    for (int64_t row = 0; row < op.rows; ++row) total += losses[row];
    *loss.loss = canonicalize_nan(float(loss.reduction == Reduction::kMean ? total / count_rows(op) : total));
  });
}

void cross_entropy_backward(RowwiseOp op) {
  const float counted_rows = op.cross_entropy.reduction == Reduction::kMean ? count_rows(op) : 0;
  op.cross_entropy.counted_rows = &counted_rows;
  run_rows<CrossEntropyBackward>(op);
}

}  // namespace

void rowwise(const RowwiseOp& op) {
  switch (op.function) {
    case RowFunction::kSoftmax: return run_rows<Softmax>(op);
    case RowFunction::kSoftmaxBackward: return run_rows<SoftmaxBackward>(op);
    case RowFunction::kLogSoftmax: return run_rows<LogSoftmax>(op);
    case RowFunction::kLogSoftmaxBackward: return run_rows<LogSoftmaxBackward>(op);
    case RowFunction::kNorm: return run_norm<Norm>(op);
    case RowFunction::kNormBackward: return run_norm<NormBackward>(op);
    case RowFunction::kCrossEntropy: return cross_entropy(op);
    case RowFunction::kCrossEntropyBackward: return cross_entropy_backward(op);
  }
}

}  // namespace mixprec::cpu::MIXPREC_ISA
