// What the kernels for the block and integer formats share: a strip's values, its random bits and its scale.
#pragma once

#include "cuda/common/warp_reduce.cuh"
#include "cuda/quantize/quant_store.cuh"
#include "ops/params/block_quantize.hpp"

namespace mixprec::cuda {

static_assert(kStrip == CodedStack::kNarrowestBlock);

template <Scheme kScheme>
constexpr int kBlockColumnsOf = kQuantFormats[int(kScheme)].block_columns;

// Quantises with blocks of any shape, and makes the transposed result if there is one.
void block_quantize_tiles(const BlockQuantizeOp& op, Stream stream);

template <DType kSource>
struct SourceStrip {
  static constexpr int kCount = 16 / size_of(kSource), kVecs = kStrip / kCount;

  // Values from `count` on are zero. With `vectorised`, the strip is aligned, and is either whole or absent. The whole
  // warp must call it, and an odd lane's strip must follow that of the lane before it.
  __device__ __forceinline__ void load(const char* data, int64_t first, int count, bool vectorised) {
    const char* const own = data + first * size_of(kSource);
    if (!vectorised)
      return load_vecs(vecs, own, false, [&](int v) { return VecRange{v * kCount, count - v * kCount}; });
    // A sector holds two vectors, so two lanes read both of their strips together, and each takes half of every sector.
    const int odd = threadIdx.x % 2, others_count = __shfl_xor_sync(kAllLanes, count, 1);
    load_vecs(vecs, own - odd * (kStrip - kCount) * size_of(kSource), true, [&](int v) {
      return VecRange{v % 2 * kStrip + v / 2 * 2 * kCount, v % 2 == odd ? count : others_count};
    });
  }

  // Completes a vectorised load, in which each lane has read half of its neighbour's strip.
  __device__ __forceinline__ void exchange() {
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int v = 0; v < kVecs; v += 2)
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        uint32_t &low = vecs[v].words[w], &high = vecs[v + 1].words[w];
        const uint32_t received = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
        low = odd ? received : low, high = odd ? high : received;
      }
  }

  __device__ __forceinline__ float operator[](int i) const { return vecs[i / kCount][i % kCount]; }

  __device__ __forceinline__ int32_t amax_bits() const {
    RunningAmax<kSource> largest;
#pragma unroll
    for (const auto& vec : vecs) largest.add(vec);
    return largest.bits();
  }

  Vec<kSource, kCount> vecs[kVecs];
};

// `aligned` says that `position` is a multiple of 8.
__device__ __forceinline__ VecRandomBits<kStrip> strip_rand_bits(const RandomBitsSource& source, int64_t position,
                                                                 bool aligned) {
  const struct {
    VecRandomBits<8> low, high;
  } halves{source.at<8>(position, aligned), source.at<8>(position + 8, aligned)};
  return bit_cast<VecRandomBits<kStrip>>(halves);
}

template <Scheme kScheme>
__device__ __forceinline__ void store_scale(char* to, int32_t stored) {
  *reinterpret_cast<Unit<size_of(kScaleOf<kScheme>)>*>(to) = stored;
}

// One thread of the grid also stores the scale, in each result.
template <Scheme kScheme>
__device__ __forceinline__ TensorScale publish_tensor_scale(const BlockQuantizeOp& op) {
  const TensorScale tensor = TensorScale::from<kScheme>(op.tensor_amax);
  if (kHasTensorScale<kScheme> && blockIdx.x == 0 && threadIdx.x == 0) {
    *op.direct.tensor_scale = tensor.scale;
    if (op.transposed.codes) *op.transposed.tensor_scale = tensor.scale;
  }
  return tensor;
}

}  // namespace mixprec::cuda
