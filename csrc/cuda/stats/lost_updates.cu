// Counts the updates that are not zero, and those of them that rounding the weight would lose. Each thread counts in
// registers, and each warp adds to the result once.
#include "cuda/cuda.hpp"
#include "cuda/stats/counting.cuh"
#include "numerics/stats.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kVecs = 2;

template <DType kWeight, DType kUpdate, int kCount>
__global__ void __launch_bounds__(kCountingThreads, kCountingCtasPerSm)
    lost_updates_kernel(const LostUpdatesOp op, bool aligned) {
  using Tile = FlatTile<kCountingThreads, kVecs, kCount>;
  uint32_t nonzero = 0, lost = 0;
  for (int64_t index = blockIdx.x; index * Tile::kElements < op.count; index += gridDim.x) {
    const Tile tile(index, op.count);
    Vec<kWeight, kCount> weights[kVecs];
    Vec<kUpdate, kCount> updates[kVecs];
    load_vecs(weights, op.weights.data, aligned && tile.whole_vecs, tile);
    load_vecs(updates, op.updates.data, aligned && tile.whole_vecs, tile);
#pragma unroll
    for (int c = 0; c < kVecs; ++c) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        nonzero += updates[c][i] != 0, lost += is_lost(weights[c][i], updates[c][i], op.to);
    }
  }
  add_warp_count(op.counts->nonzero, nonzero);
  add_warp_count(op.counts->lost, lost);
}

}  // namespace

void lost_updates(const LostUpdatesOp& op, Stream stream) {
  WideTypes::visit(op.weights.type, [&]<DType kWeight>() {
    WideTypes::visit(op.updates.type, [&]<DType kUpdate>() {
      constexpr int kCount = vec_elements(kWeight, kUpdate);
      launch(lost_updates_kernel<kWeight, kUpdate, kCount>,
             counting_shape(op.count, kCountingThreads * kVecs * kCount, stream), stream, op,
             is_aligned(op.weights.data, kCount * size_of(kWeight)) &&
                 is_aligned(op.updates.data, kCount * size_of(kUpdate)));
    });
  });
}

}  // namespace mixprec::cuda
