// Launches a row-wise operation: the row kernel, and any reduction of losses or weight gradients around it. One
// constructor lays out the workspace both for sizing it and for running, so the two cannot disagree.
#include "cuda/rowwise/loss_reduction.cuh"
#include "cuda/rowwise/plan.cuh"
#include "cuda/rowwise/wgrad_reduction.cuh"
#include "ops/params/dtype_checks.hpp"

namespace mixprec::cuda {
namespace {

class RowsJob {
 public:
  RowsJob(const RowwiseOp& op, Stream stream) : op_(op), launch_(plan_rows(op, stream)) {
    RowPlan& plan = launch_.plan;
    if (plan.ctas > 1 && !plan.clustered) {
      plan.arrivals = take<unsigned>(plan.row_groups);
      zeroed_bytes_ = bytes_;
    }
    if (op.function == RowFunction::kNormBackward) {
      sums_ = launch_.kind == RowKind::kSmemByChannel
                  ? WgradPartials{op.rows / op.norm.groups, op.channels(), plan.wgrad_slots}
                  : WgradPartials{plan.row_groups / op.norm.groups, op.channels(), op.norm.spatial};
      plan.sums = take<float2>(sums_.count());
      if (launch_.kind != RowKind::kRegister) zeroed_bytes_ = bytes_;
      split_sums_ = take<float2>(sums_.split_sum_count());
    }
    if (plan.ctas > 1 && !plan.clustered) plan.messages = take<float4>(2 * plan.grid());

    CrossEntropyArguments& loss = op_.cross_entropy;
    loss.row_losses = loss.loss;
    if (reduces_losses()) {
      loss.row_losses = take<float>(op.rows);
      reduction_ = {LossReduction::kind_of(loss.reduction), loss.loss, take<LossPartial>(kMaxLossCtas)};
    } else if (counts_rows()) {
      reduction_ = {LossReduction::Kind::kCount, take<float>(1), take<LossPartial>(kMaxLossCtas)};
      loss.counted_rows = reduction_.result;
    }
  }

  int64_t workspace_bytes() const { return bytes_; }

  void run(Stream stream) const {
    if (zeroed_bytes_) fill_zero(op_.workspace, zeroed_bytes_, stream);
    if (counts_rows()) reduce_row_losses(op_.cross_entropy, op_.rows, reduction_, stream);
    cudaLaunchAttribute attribute;
    launch(launch_.kernel, launch_.shape(attribute), stream, op_, launch_.plan);
    if (reduces_losses()) reduce_row_losses(op_.cross_entropy, op_.rows, reduction_, stream);
    if (sums_.count()) sums_.reduce(launch_.plan.sums, split_sums_, op_.norm.dweight, op_.norm.dbias, stream);
  }

 private:
  bool reduces_losses() const {
    return op_.function == RowFunction::kCrossEntropy && op_.cross_entropy.reduction != Reduction::kNone;
  }

  bool counts_rows() const {
    return op_.function == RowFunction::kCrossEntropyBackward && op_.cross_entropy.reduction == Reduction::kMean;
  }

  template <class T>
  T* take(int64_t count) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(op_.workspace) + bytes_;
    bytes_ += round_up(count * sizeof(T), 128);
    return reinterpret_cast<T*>(address);
  }

  RowwiseOp op_;
  RowLaunch launch_;
  int64_t bytes_ = 0, zeroed_bytes_ = 0;
  WgradPartials sums_{};
  float2* split_sums_ = nullptr;
  LossReduction reduction_{};
};

}  // namespace

int64_t rowwise_workspace_bytes(const RowwiseOp& op, Stream stream) { return RowsJob(op, stream).workspace_bytes(); }

void rowwise(const RowwiseOp& op, Stream stream) {
  check_dtypes(op);
  RowsJob(op, stream).run(stream);
}

}  // namespace mixprec::cuda
