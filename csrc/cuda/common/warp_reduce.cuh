// Amax reductions over a thread, a warp and a CTA. Magnitudes travel as float32 bits, because an integer maximum of
// those bits propagates NaN and does not depend on order.
#pragma once

#include "cuda/common/vec.cuh"
#include "cuda/ptx/arithmetic.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime/runtime.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::cuda {

using ptx::kAllLanes;

// The largest magnitude in the vectors that a thread has seen.
template <DType kType>
class RunningAmax {
 public:
  template <int kCount>
  __device__ __forceinline__ void add(const Vec<kType, kCount>& vec) {
    if constexpr (kPacked) {
#pragma unroll
      for (uint32_t word : vec.words) word_ = ptx::max_nan_abs<kType>(word_, word);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) word_ = ptx::max_nan_abs<DType::kFp32>(word_, __float_as_uint(float(vec[i])));
    }
  }

  __device__ __forceinline__ int32_t bits() const {
    if constexpr (!kPacked) return word_;
    const Vec<kPacked ? kType : DType::kBf16, 2> pair{word_};
    return max(magnitude_bits(pair[0]), magnitude_bits(pair[1]));
  }

 private:
  static constexpr bool kPacked = is_half(kType);
  uint32_t word_ = 0;
};

// Reduces over each aligned group of `threads` threads, a power of two, and returns the maximum to all of them. The
// whole CTA must call it. Two calls with the same `scratch` need a barrier between them.
__device__ __forceinline__ int32_t thread_group_max(int32_t bits, int threads, int32_t (&scratch)[32]) {
  if (threads < 32) {
    for (int distance = threads / 2; distance > 0; distance /= 2)
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
    return bits;
  }
  bits = __reduce_max_sync(kAllLanes, bits);
  if (threads == 32) return bits;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, others = threads / 32 - 1;
  if (lane == 0) scratch[warp] = bits;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, scratch[(warp & ~others) | (lane & others)]);
}

// Merges the CTA's amax into the history's current step, if there is a history. The whole CTA must call it, once.
__device__ __forceinline__ void record_amax(AmaxHistory* history, int32_t bits, int threads) {
  __shared__ int32_t scratch[32];
  if (!history) return;
  bits = thread_group_max(bits, threads, scratch);
  if (threadIdx.x == 0) atomicMax(&history->current, bits);
}

// Computes the amax unless the history holds one. Only the GPU knows that, so the kernel is launched either way.
void amax_unless_remembered(const AmaxOp& op, const AmaxHistory* history, Stream stream);

}  // namespace mixprec::cuda
