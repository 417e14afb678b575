// The largest magnitude in an array.
//
// A few persistent CTAs per SM stride over flat tiles. Each reduces to one value, and merges it into the zeroed result
// with an integer atomicMax, which propagates NaN and does not depend on order.
#include "cuda/common/warp_reduce.cuh"
#include "cuda/cuda.hpp"
#include "cuda/runtime/launch.cuh"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kThreads = 512, kVecs = 4, kCtasPerSm = 3;

template <DType kSource, int kCount>
__global__ void __launch_bounds__(kThreads, kCtasPerSm)
    amax_kernel(const AmaxOp op, const AmaxHistory* history, int64_t tiles, bool aligned) {
  if (remembered_amax(history)) return;
  __shared__ int32_t scratch[32];
  RunningAmax<kSource> largest;
  for (int64_t index = blockIdx.x; index < tiles; index += gridDim.x) {
    const FlatTile<kThreads, kVecs, kCount> tile(index, op.count);
    Vec<kSource, kCount> vecs[kVecs];
    load_vecs(vecs, op.source.data, aligned && tile.whole_vecs, tile);
#pragma unroll
    for (const auto& vec : vecs) largest.add(vec);
  }
  const float result = canonicalize_nan(__int_as_float(thread_group_max(largest.bits(), kThreads, scratch)));
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<int32_t*>(op.result), __float_as_int(result));
}

}  // namespace

void amax(const AmaxOp& op, Stream stream) { amax_unless_remembered(op, nullptr, stream); }

void amax_unless_remembered(const AmaxOp& op, const AmaxHistory* history, Stream stream) {
  fill_zero(op.result, sizeof(float), stream);
  if (op.count == 0) return;
  StoredTypes::visit(op.source.type, [&]<DType kSource>() {
    constexpr int kCount = 16 / size_of(kSource);
    const int64_t tiles = ceil_div(op.count, kThreads * kVecs * kCount);
    launch(amax_kernel<kSource, kCount>, {min<int64_t>(tiles, kCtasPerSm * device_info(stream.device).sms), kThreads},
           stream, op, history, tiles, is_aligned(op.source.data, 16));
  });
}

}  // namespace mixprec::cuda
