#include "cuda/cuda.hpp"
#include "cuda/launch.cuh"
#include "cuda/narrow.cuh"
#include "numerics/operations.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kChunks = 4;

template <Type kSource, Type kTarget>
using CastTile = FlatTile<kThreads, kChunks, chunk_elements(kSource, kTarget)>;

template <Type kSource, Type kTarget, bool kNearest>
__global__ void __launch_bounds__(kThreads) cast_kernel(const CastOp op, bool source_aligned, bool target_aligned) {
  constexpr int kCount = chunk_elements(kSource, kTarget);
  using Source = Chunk<kSource, kCount>;
  const CastTile<kSource, kTarget> tile(blockIdx.x, op.count);
  Source chunks[kChunks];
  load_chunks(chunks, op.source.data, source_aligned && tile.whole_chunks, tile);

  const NoiseSource noise(kNearest ? Rounding::kNearest : op.rule.rounding, op.noise);
#pragma unroll
  for (int c = 0; c < kChunks; ++c) {
    typename Source::Real values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = chunks[c][i];
    store_chunk(narrow<kTarget, kNearest>(values, op.rule, noise.at<kCount>(tile(c).first, true)), op.target.data,
                target_aligned && tile.whole_chunks, tile(c));
  }
}

template <Type kSource, Type kTarget>
void launch_cast(CastOp op, Stream stream) {
  constexpr int kCount = chunk_elements(kSource, kTarget);
  if (is_exact(kSource, kTarget)) op.rule.rounding = Rounding::kNearest;
  launch(op.rule.rounding == Rounding::kNearest ? cast_kernel<kSource, kTarget, true>
                                                : cast_kernel<kSource, kTarget, is_exact(kSource, kTarget)>,
         {ceil_div(op.count, CastTile<kSource, kTarget>::kElements), kThreads}, stream, op,
         is_aligned(op.source.data, kCount * size_of(kSource)), is_aligned(op.target.data, kCount * size_of(kTarget)));
}

__global__ void ticket_kernel(unsigned long long* counter, uint64_t* ticket) { *ticket = atomicAdd(counter, 1); }

}  // namespace

void cast(const CastOp& op, Stream stream) {
  StoredTypes::visit(op.source.type, [&]<Type kSource>() {
    CastTargets::visit(op.target.type, [&]<Type kTarget>() { launch_cast<kSource, kTarget>(op, stream); });
  });
}

void take_ticket(uint64_t* counter, uint64_t* ticket, Stream stream) {
  launch(ticket_kernel, {1, 1}, stream, reinterpret_cast<unsigned long long*>(counter), ticket);
}

}  // namespace mixprec::cuda
