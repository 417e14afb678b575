// Transposes a matrix, and transforms each run of 16 values of a column on the way.
//
// A thread takes one run of four neighbouring columns, so the transform and the transposition stay in its registers. A
// warp takes four runs of 32 columns, and so writes 128 contiguous bytes to each of 32 rows of the target.
#include "cuda/quantize/hadamard.hpp"

#include "cuda/common/convert.cuh"
#include "cuda/common/fast_divmod.cuh"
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
  if (row >= op.rows || column >= op.columns) return;
  const int height = min<int64_t>(op.rows - row, kHadamardSize), width = min<int64_t>(op.columns - column, kColumns);

  Vec<kSource, kColumns> lines[kHadamardSize];
  load_vecs(lines, op.source.data, vectorised,
            [&](int i) { return VecRange{(row + i) * op.columns + column, i < height ? width : 0}; });
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    if (c >= width) break;
    float values[kHadamardSize];
#pragma unroll
    for (int i = 0; i < kHadamardSize; ++i) values[i] = lines[i][c];
    hadamard(values);
    const auto codes = convert<DType::kBf16, true>(values, {Rounding::kNearest, false});
    uint4* const to = reinterpret_cast<uint4*>(op.target_run(column + c, run));
    to[0] = {codes.words[0], codes.words[1], codes.words[2], codes.words[3]};
    to[1] = {codes.words[4], codes.words[5], codes.words[6], codes.words[7]};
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
