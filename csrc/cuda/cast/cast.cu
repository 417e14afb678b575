// Casts between dtypes, with the bits of numerics/rounding.hpp.
//
// Each CTA converts one flat tile, and each thread kVecs vectors of it. A thread issues all its loads first, and
// computes its random bits while they are in flight. If the target is not aligned, a small launch of its own casts the
// first elements. An element's random bits depend only on its index, so that split does not change the result.
#include "cuda/common/convert.cuh"
#include "cuda/cuda.hpp"
#include "cuda/runtime/launch.cuh"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kVecs = 4;

template <DType kSource, DType kTarget>
using CastTile = FlatTile<kThreads, kVecs, vec_elements(kSource, kTarget)>;

// The target is aligned to a vector, or is shorter than one. `skipped` elements of the array come before it.
template <DType kSource, DType kTarget, bool kNearest>
__global__ void __launch_bounds__(kThreads) cast_kernel(const CastOp op, bool source_aligned, int skipped) {
  constexpr int kCount = vec_elements(kSource, kTarget);
  using Source = Vec<kSource, kCount>;
  const CastTile<kSource, kTarget> tile(blockIdx.x, op.count);
  Source vecs[kVecs];
  load_vecs(vecs, op.source.data, source_aligned && tile.whole_vecs, tile);

  VecRandomBits<kCount> rand_bits[kVecs] = {};
  if (!kNearest) RandomBitsSource(op.rule.rounding, op.philox).fill(rand_bits, tile, skipped);
#pragma unroll
  for (int c = 0; c < kVecs; ++c) {
    typename Source::Real values[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = vecs[c][i];
    store_vec(convert<kTarget, kNearest>(values, op.rule, rand_bits[c]), op.target.data, tile.whole_vecs, tile(c));
  }
}

template <DType kSource, DType kTarget>
void launch_cast(CastOp op, Stream stream) {
  constexpr int kCount = vec_elements(kSource, kTarget);
  if (is_exact(kSource, kTarget)) op.rule.rounding = Rounding::kNearest;
  const auto kernel = op.rule.rounding == Rounding::kNearest
                          ? cast_kernel<kSource, kTarget, true>
                          : cast_kernel<kSource, kTarget, is_exact(kSource, kTarget)>;
  const auto cast_range = [&](int first, int64_t end) {
    CastOp part = op;
    part.source.data += first * size_of(kSource), part.target.data += first * size_of(kTarget),
        part.count = end - first;
    if (part.count > 0)
      launch(kernel, {ceil_div(part.count, CastTile<kSource, kTarget>::kElements), kThreads}, stream, part,
             is_aligned(part.source.data, kCount * size_of(kSource)), first);
  };
  // L1 coalesces narrow loads, but every narrow store goes to L2 by itself. So the target is the side to align.
  const int head = -reinterpret_cast<uintptr_t>(op.target.data) / size_of(kTarget) % kCount;
  cast_range(0, min<int64_t>(head, op.count));
  cast_range(head, op.count);
}

__global__ void next_philox_offset_kernel(unsigned long long* counter, uint64_t* offset) {
  *offset = atomicAdd(counter, 1);
}

}  // namespace

void cast(const CastOp& op, Stream stream) {
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    CastTargets::visit(op.target.type, [&]<DType kTarget>() { launch_cast<kSource, kTarget>(op, stream); });
  });
}

void next_philox_offset(uint64_t* counter, uint64_t* offset, Stream stream) {
  launch(next_philox_offset_kernel, {1, 1}, stream, reinterpret_cast<unsigned long long*>(counter), offset);
}

}  // namespace mixprec::cuda
