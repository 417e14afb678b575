// Transposes a matrix, and transforms each run of 16 values of a column on the way.
//
// A thread takes one run of four neighbouring columns, so the transform and the transposition stay in its registers. A
// warp takes four runs of 32 columns, and so writes 128 contiguous bytes to each of 32 rows of the target.
#include "cuda/quantize/hadamard.hpp"

#include "cuda/common/fast_divmod.cuh"
#include "cuda/quantize/strip.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kColumns = 4, kTileRuns = 4, kTileColumns = kThreads / kTileRuns * kColumns;

template <DType kSource>
__global__ void __launch_bounds__(kThreads)
    hadamard_transpose_kernel(const HadamardOp op, const FastDivmod tiles_across, bool vectorised) {
  int32_t tile_down = blockIdx.x;
  const int64_t column = int64_t(tiles_across.divmod(tile_down)) * kTileColumns + threadIdx.x / kTileRuns * kColumns;
  const int64_t run = int64_t(tile_down) * kTileRuns + threadIdx.x % kTileRuns, row = run * kHadamardSize;
  const int height = max<int64_t>(min<int64_t>(op.rows - row, kHadamardSize), 0);
  const int width = max<int64_t>(min<int64_t>(op.columns - column, kColumns), 0);

  Vec<kSource, kColumns> lines[kHadamardSize];
  load_vecs(lines, op.source.data, vectorised,
            [&](int i) { return VecRange{(row + i) * op.columns + column, i < height ? width : 0}; });
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    float values[kHadamardSize];
#pragma unroll
    for (int i = 0; i < kHadamardSize; ++i) values[i] = lines[i][c];
    hadamard(values);
    // A run fills a sector, so two lanes write both of their runs together, and each takes half of every sector.
    auto halves = bit_cast<SourceStrip<DType::kBf16>>(convert<DType::kBf16, true>(values, {Rounding::kNearest, false}));
    halves.exchange();
    const int odd = threadIdx.x % 2;
#pragma unroll
    for (int v = 0; v < 2; ++v)
      if (const int64_t written = run - odd + v; c < width && written < op.runs())
        reinterpret_cast<uint4*>(op.target_run(column + c, written))[odd] = bit_cast<uint4>(halves.vecs[v]);
  }
}

}  // namespace

void hadamard_transpose(const HadamardOp& op, Stream stream) {
  const int64_t across = ceil_div(op.columns, kTileColumns);
  WideTypes::visit(op.source.type, [&]<DType kSource>() {
    launch(hadamard_transpose_kernel<kSource>, {across * ceil_div(op.runs(), kTileRuns), kThreads}, stream, op, across,
           op.columns % kColumns == 0 && is_aligned(op.source.data, kColumns * size_of(kSource)));
  });
}

}  // namespace mixprec::cuda
