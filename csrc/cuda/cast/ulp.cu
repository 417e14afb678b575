// The unit in the last place of each element, in a given format. Each CTA takes one flat tile.
#include "cuda/common/vec.cuh"
#include "cuda/cuda.hpp"
#include "cuda/runtime/launch.cuh"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 256, kVecs = 4;

template <DType kSource, DType kTarget, int kCount>
__global__ void __launch_bounds__(kThreads) ulp_kernel(const UlpOp op, bool aligned) {
  const FlatTile<kThreads, kVecs, kCount> tile(blockIdx.x, op.count);
  Vec<kSource, kCount> vecs[kVecs];
  load_vecs(vecs, op.source.data, aligned && tile.whole_vecs, tile);
#pragma unroll
  for (int c = 0; c < kVecs; ++c) {
    struct {
      typename Vec<kTarget, kCount>::Real values[kCount];
    } gaps;
#pragma unroll
    for (int i = 0; i < kCount; ++i) gaps.values[i] = unit_in_last_place(vecs[c][i], op.format);
    store_vec(bit_cast<Vec<kTarget, kCount>>(gaps), op.target, aligned && tile.whole_vecs, tile(c));
  }
}

}  // namespace

void ulp(const UlpOp& op, Stream stream) {
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    constexpr DType kTarget = kSource == DType::kFp64 ? DType::kFp64 : DType::kFp32;
    constexpr int kCount = vec_elements(kSource, kTarget);
    launch(ulp_kernel<kSource, kTarget, kCount>, {ceil_div(op.count, kThreads * kVecs * kCount), kThreads}, stream, op,
           is_aligned(op.source.data, kCount * size_of(kSource)) && is_aligned(op.target, 16));
  });
}

}  // namespace mixprec::cuda
