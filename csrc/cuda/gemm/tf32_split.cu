// Splits float32 matrices into tf32 terms, with K contiguous whatever their layout was. Each thread takes a block of 4
// rows by 4 values of K, which it can load 16 bytes at a time along either axis. So a transpose needs no smem.
#include "cuda/common/convert.cuh"
#include "cuda/common/vec.cuh"
#include "cuda/gemm/tf32_split.hpp"
#include "cuda/runtime/pdl.cuh"
#include "numerics/tf32x3.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kTileSide = 64, kBlockSide = 4;
using Quad = Vec<DType::kFp32, kBlockSide>;

enum class VectorAxis { kNone, kK, kRows };

struct Arguments : Tf32SplitOp {
  unsigned row_tiles, k_tiles;
  VectorAxis vector_axis;
};

// The block is indexed by row and then by K. What lies outside the matrix is zero.
__device__ __forceinline__ void load_block(float (&block)[kBlockSide][kBlockSide], const Arguments& op,
                                           const char* from, int rows, int depth) {
  if (op.vector_axis != VectorAxis::kNone && min(rows, depth) == kBlockSide) {
    const bool along_k = op.vector_axis == VectorAxis::kK;
    Quad quads[kBlockSide];
#pragma unroll
    for (int i = 0; i < kBlockSide; ++i) quads[i] = Quad::load(from + i * (along_k ? op.row_stride : op.k_stride), 0);
#pragma unroll
    for (int i = 0; i < kBlockSide; ++i)
#pragma unroll
      for (int j = 0; j < kBlockSide; ++j) block[i][j] = along_k ? quads[i][j] : quads[j][i];
    return;
  }
#pragma unroll
  for (int i = 0; i < kBlockSide; ++i)
#pragma unroll
    for (int j = 0; j < kBlockSide; ++j)
      block[i][j] =
          i < rows && j < depth ? *reinterpret_cast<const float*>(from + i * op.row_stride + j * op.k_stride) : 0;
}

__global__ void __launch_bounds__(kThreads) tf32_split_kernel(const __grid_constant__ Arguments op) {
  pdl_wait();
  // A warp takes 16 rows by 32 values of K.
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, strip = blockIdx.x / op.k_tiles;
  const int64_t matrix = strip / op.row_tiles;
  const int64_t row = int64_t(strip % op.row_tiles) * kTileSide + (warp / 2 * 4 + lane / 8) * kBlockSide;
  const int k = blockIdx.x % op.k_tiles * kTileSide + (warp % 2 * 8 + lane % 8) * kBlockSide;
  const int in_step = unsigned(k) % tf32x3::kStepK;
  if (row >= op.rows || k - in_step >= op.k) return;

  const int rows = min<int64_t>(op.rows - row, kBlockSide);
  float block[kBlockSide][kBlockSide];
  load_block(block, op, op.values + matrix * op.matrix_stride + row * op.row_stride + k * op.k_stride, rows,
             min<int>(op.k - k, kBlockSide));
  char* const to = op.terms + (matrix * op.rows + row) * op.pitch_bytes + int64_t(2 * k - in_step) * sizeof(float);
#pragma unroll
  for (int i = 0; i < kBlockSide; ++i) {
    float high[kBlockSide], low[kBlockSide];
#pragma unroll
    for (int j = 0; j < kBlockSide; ++j) {
      const tf32x3::Terms<float> terms = tf32x3::split(block[i][j]);
      high[j] = terms.high, low[j] = terms.low;
    }
    if (i >= rows) break;
    convert_rn<DType::kFp32>(high).store(to + i * op.pitch_bytes, 0);
    convert_rn<DType::kFp32>(low).store(to + i * op.pitch_bytes, tf32x3::kStepK);
  }
}

VectorAxis vector_axis_of(const Tf32SplitOp& op) {
  constexpr int kBytes = sizeof(Quad);
  if (!is_aligned(op.values, kBytes) || (op.matrices > 1 && op.matrix_stride % kBytes)) return VectorAxis::kNone;
  if (op.k_stride == sizeof(float) && op.row_stride % kBytes == 0) return VectorAxis::kK;
  return op.row_stride == sizeof(float) && op.k_stride % kBytes == 0 ? VectorAxis::kRows : VectorAxis::kNone;
}

}  // namespace

void split_into_tf32(const Tf32SplitOp& op, Stream stream) {
  const int64_t row_tiles = ceil_div(op.rows, kTileSide), k_tiles = ceil_div(op.k, kTileSide);
  launch_pdl(tf32_split_kernel, {op.matrices * row_tiles * k_tiles, kThreads}, stream,
             Arguments{op, unsigned(row_tiles), unsigned(k_tiles), vector_axis_of(op)});
}

}  // namespace mixprec::cuda
