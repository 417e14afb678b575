// Quantises to the block and integer formats where blocks are one row high, which is each format's default.
//
// A group of 1 to 1024 threads takes each block, with a strip for each thread, so the block stays in registers between
// finding its amax and casting. Each group takes two blocks, to keep enough loads in flight.
#include "cuda/common/fast_divmod.cuh"
#include "cuda/cuda.hpp"
#include "cuda/quantize/strip.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kBlocksPerGroup = 2, kMinThreads = 256, kMaxThreads = 1024;

struct RowPlan {
  FastDivmod across;
  uint32_t blocks;
  int group_shift;  // log2 of the number of threads that share a scale block.
};

template <DType kSource, Scheme kScheme, bool kNearest>
__global__ void __launch_bounds__(kMaxThreads)
    block_quantize_rows_kernel(const BlockQuantizeOp op, const RowPlan plan) {
  constexpr CodeType kCode = kCodeOf<kScheme>;
  // Only the formats with float32 scales have a choice of width.
  constexpr int kFixedShift = kScaleOf<kScheme> == ScaleType::kFp32 ? -1 : ceil_log2(kBlockColumnsOf<kScheme> / kStrip);
  __shared__ int32_t scratch[kBlocksPerGroup][32];
  const CodedStack& stack = op.direct;
  const int shift = kFixedShift < 0 ? plan.group_shift : kFixedShift, member = threadIdx.x & ((1 << shift) - 1);

  SourceStrip<kSource> strips[kBlocksPerGroup];
  int32_t rows[kBlocksPerGroup], across[kBlocksPerGroup];
  int64_t first[kBlocksPerGroup];
  bool exists[kBlocksPerGroup];
#pragma unroll
  for (int b = 0; b < kBlocksPerGroup; ++b) {
    const uint32_t block = (blockIdx.x * kBlocksPerGroup + b) * (blockDim.x >> shift) + (threadIdx.x >> shift);
    rows[b] = block, across[b] = plan.across.divmod(rows[b]);
    const int32_t width = stack.block_columns, column = across[b] * width + member * kStrip;
    exists[b] = block < plan.blocks && member * kStrip < width && column < int32_t(stack.columns);
    first[b] = int64_t(rows[b]) * int32_t(stack.columns) + column;
    strips[b].load(op.source.data, first[b], exists[b], true);
  }

  const TensorScale tensor = publish_tensor_scale<kScheme>(op);
  const RandomBitsSource source(kNearest ? Rounding::kNearest : op.rounding, op.philox);
#pragma unroll
  for (int b = 0; b < kBlocksPerGroup; ++b) {
    strips[b].exchange();
    const int32_t amax = thread_group_max(strips[b].amax_bits(), 1 << shift, scratch[b]);
    if (!exists[b]) continue;
    const BlockScale<float> scale = block_scale<kScheme, float>(amax, op.choice, tensor);
    if (member == 0) store_scale<kScheme>(stack.scale(0, rows[b], across[b]), scale.stored);
    store_strip<kCode, kNearest>(stack.codes + (first[b] >> (bits_of(kCode) == 4)), kStrip, true, strips[b],
                                 strip_rand_bits(source, first[b], true), scale.multiplier);
  }
}

bool suits_rows_kernel(const BlockQuantizeOp& op) {
  const CodedStack& stack = op.direct;
  constexpr int64_t kMostIndex = INT32_MAX / 2;  // The last CTA's indices pass the end.
  return !op.transposed.codes && stack.batches == 1 && stack.block_rows == 1 && stack.columns % kStrip == 0 &&
         stack.block_columns % kStrip == 0 && stack.block_columns <= kStrip * kMaxThreads &&
         max(stack.blocks(), stack.columns) <= kMostIndex && is_aligned(op.source.data, 16) &&
         is_aligned(stack.codes, 16);
}

}  // namespace

void block_quantize(const BlockQuantizeOp& op, Stream stream) {
  if (!suits_rows_kernel(op)) return block_quantize_tiles(op, stream);
  const CodedStack& stack = op.direct;
  const QuantFormat& format = kQuantFormats[int(op.scheme)];
  const int shift = ceil_log2((format.scale == ScaleType::kFp32 ? stack.block_columns : format.block_columns) / kStrip);
  const int threads = max(1 << shift, kMinThreads);
  const RowPlan plan{stack.blocks_across(), uint32_t(stack.blocks()), shift};
  WideTypes::visit(op.source.type, [&]<DType kSource>() {
    visit_scheme<kFirstBlockScheme>(op.scheme, [&]<Scheme kScheme>() {
      launch(op.rounding == Rounding::kNearest ? block_quantize_rows_kernel<kSource, kScheme, true>
                                               : block_quantize_rows_kernel<kSource, kScheme, false>,
             {ceil_div(stack.blocks() << shift, threads * kBlocksPerGroup), threads}, stream, op, plan);
    });
  });
}

}  // namespace mixprec::cuda
