#include "cuda/rowwise/total.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kRowsPerThread = 16;

__global__ void __launch_bounds__(kTotalThreads) finish_total_kernel(const Total total, int blocks) {
  Tally mine{};
  for (int block = threadIdx.x; block < blocks; block += kTotalThreads)
    mine.sum += total.tallies[block].sum, mine.count += total.tallies[block].count;
  total.add(mine);
}

__global__ void __launch_bounds__(kTotalThreads)
    total_rows_kernel(const CrossEntropyArguments loss, int64_t rows, const Total total) {
  Tally mine{};
#pragma unroll 4
  for (int64_t row = blockIdx.x * kTotalThreads + threadIdx.x; row < rows; row += gridDim.x * kTotalThreads) {
    if (total.kind != Total::Kind::kCount) mine.sum += loss.row_losses[row];
    mine.count += loss.target(row) != loss.ignore_index;
  }
  total.add(mine);
}

}  // namespace

void Total::finish(int blocks, Stream stream) const {
  if (blocks > 1) launch(finish_total_kernel, {1, kTotalThreads}, stream, *this, blocks);
}

void total_rows(const CrossEntropyArguments& loss, int64_t rows, const Total& total, Stream stream) {
  const int blocks = min<int64_t>(ceil_div(rows, kTotalThreads * kRowsPerThread), kMostTotalBlocks);
  launch(total_rows_kernel, {blocks, kTotalThreads}, stream, loss, rows, total);
  total.finish(blocks, stream);
}

}  // namespace mixprec::cuda
