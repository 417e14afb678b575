// The absolute value of any dtype, computed by clearing sign bits. Each CTA takes one flat tile.
#include "cuda/common/vec.cuh"
#include "cuda/cuda.hpp"
#include "cuda/runtime/launch.cuh"
#include "numerics/stats.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kVecs = 4;

template <DType kSource, int kCount>
__global__ void __launch_bounds__(kThreads) abs_kernel(const AbsOp op, bool aligned) {
  const FlatTile<kThreads, kVecs, kCount> tile(blockIdx.x, op.count);
  Vec<kSource, kCount> vecs[kVecs];
  load_vecs(vecs, op.source.data, aligned && tile.whole_vecs, tile);
#pragma unroll
  for (int c = 0; c < kVecs; ++c) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (kSource != DType::kFp64 || i % 2) vecs[c].words[i] &= magnitude_mask(kSource);
    store_vec(vecs[c], op.target, aligned && tile.whole_vecs, tile(c));
  }
}

}  // namespace

void elementwise_abs(const AbsOp& op, Stream stream) {
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    constexpr int kCount = 16 / size_of(kSource);
    launch(abs_kernel<kSource, kCount>, {ceil_div(op.count, kThreads * kVecs * kCount), kThreads}, stream, op,
           is_aligned(op.source.data, 16) && is_aligned(op.target, 16));
  });
}

}  // namespace mixprec::cuda
