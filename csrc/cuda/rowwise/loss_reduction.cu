#include "cuda/rowwise/loss_reduction.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kRowsPerThread = 16;

__global__ void __launch_bounds__(kLossThreads) finalize_loss_kernel(const LossReduction reduction, int ctas) {
  LossPartial mine{};
  for (int cta = threadIdx.x; cta < ctas; cta += kLossThreads)
    mine.sum += reduction.partials[cta].sum, mine.count += reduction.partials[cta].count;
  reduction.add(mine);
}

__global__ void __launch_bounds__(kLossThreads)
    reduce_row_losses_kernel(const CrossEntropyArguments loss, int64_t rows, const LossReduction reduction) {
  LossPartial mine{};
#pragma unroll 4
  for (int64_t row = blockIdx.x * kLossThreads + threadIdx.x; row < rows; row += gridDim.x * kLossThreads) {
    if (reduction.kind != LossReduction::Kind::kCount) mine.sum += loss.row_losses[row];
    mine.count += loss.target(row) != loss.ignore_index;
  }
  reduction.add(mine);
}

}  // namespace

void LossReduction::finish(int ctas, Stream stream) const {
  if (ctas > 1) launch(finalize_loss_kernel, {1, kLossThreads}, stream, *this, ctas);
}

void reduce_row_losses(const CrossEntropyArguments& loss, int64_t rows, const LossReduction& reduction, Stream stream) {
  const int ctas = min<int64_t>(ceil_div(rows, kLossThreads * kRowsPerThread), kMaxLossCtas);
  launch(reduce_row_losses_kernel, {ctas, kLossThreads}, stream, loss, rows, reduction);
  reduction.finish(ctas, stream);
}

}  // namespace mixprec::cuda
