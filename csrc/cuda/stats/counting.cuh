// Helpers for kernels that count. Persistent CTAs stride over the array, and add to 64-bit totals once, at the end.
#pragma once

#include "cuda/common/warp_reduce.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda {

constexpr int kCountingThreads = 512, kCountingCtasPerSm = 2;

// No CTA sees 2^31 elements, so its own counts fit 32 bits.
inline LaunchShape counting_shape(int64_t count, int tile_elements, Stream stream) {
  const int64_t resident = kCountingCtasPerSm * device_info(stream.device).sms;
  return {min(ceil_div(count, tile_elements), max(resident, ceil_div(count, 1 << 30))), kCountingThreads};
}

__device__ __forceinline__ void add_count(int64_t& total, uint32_t count) {
  if (count) atomicAdd(reinterpret_cast<unsigned long long*>(&total), count);
}

// The whole warp must call it.
__device__ __forceinline__ void add_warp_count(int64_t& total, uint32_t count) {
  count = __reduce_add_sync(kAllLanes, count);
  if (threadIdx.x % 32 == 0) add_count(total, count);
}

}  // namespace mixprec::cuda
