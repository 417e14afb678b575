// Passes the accumulators of a suspended tile to the CTA of the same rank in the next cluster. See balanced_wave.hpp.
//
// The consumers only store and load. The scheduler warp, which has finished by then, makes the GPU-wide release and
// acquire, and a named barrier orders each against the consumers' accesses. A CTA waits only for one with a lower
// number. That one has started, and stores its accumulators before it waits for anything.
#pragma once

#include "cuda/gemm/sm90/mainloop.cuh"
#include "cuda/ptx/global.cuh"

namespace mixprec::cuda::gemm::sm90 {

template <Config kConfig>
class Handoff {
 public:
  __device__ __forceinline__ explicit Handoff(const Arguments& arguments) : arguments_(arguments) {}

  // The consumers of the tile call these two.
  __device__ __forceinline__ void suspend(const Accumulators<kConfig>& acc) const {
    float4* const to = accumulators_of(blockIdx.x);
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      const float* four = &acc[4 * i / kRegs][4 * i % kRegs];
      __stcg(to + i * kThreads, float4{four[0], four[1], four[2], four[3]});
    }
    ptx::bar_arrive(kStoredBarrier, kThreads + 32);
  }

  __device__ __forceinline__ void resume(Accumulators<kConfig>& acc) const {
    ptx::bar_sync(kAcquiredBarrier, kThreads + 32);
    const float4* const from = accumulators_of(previous_cta());
#pragma unroll
    for (int i = 0; i < kVecs; ++i) {
      const float4 loaded = __ldcg(from + i * kThreads);
      float* four = &acc[4 * i / kRegs][4 * i % kRegs];
      four[0] = loaded.x, four[1] = loaded.y, four[2] = loaded.z, four[3] = loaded.w;
    }
  }

  // The scheduler warp calls these two, in this order.
  __device__ __forceinline__ void release() const {
    ptx::bar_sync(kStoredBarrier, kThreads + 32);
    if (threadIdx.x % 32 == 0) ptx::st_release_gpu(arguments_.flags + blockIdx.x, arguments_.token);
    __syncwarp();
  }

  __device__ __forceinline__ void acquire() const {
    constexpr int kPollNanoseconds = 200;
    if (threadIdx.x % 32 == 0) {
      uint64_t* const flag = arguments_.flags + previous_cta();
      while (ptx::ld_acquire_gpu(flag) != arguments_.token) __nanosleep(kPollNanoseconds);
      *flag = 0;  // The next replay of a graph has the same token.
    }
    __syncwarp();
    ptx::bar_arrive(kAcquiredBarrier, kThreads + 32);
  }

 private:
  // Barriers 1 and 2 belong to TileStore.
  static constexpr int kStoredBarrier = 3, kAcquiredBarrier = 4;
  static constexpr int kThreads = 128 * kConfig.atoms_m, kRegs = kConfig.tile_n / 2;
  static constexpr int kVecs = kConfig.subtiles() * kRegs / 4;

  __device__ __forceinline__ int previous_cta() const { return blockIdx.x - arguments_.order.cluster.size(); }
  __device__ __forceinline__ float4* accumulators_of(int cta) const {
    return arguments_.suspended + (cta * kVecs * kThreads + (ptx::fresh_thread_index() - 128) % kThreads);
  }

  const Arguments& arguments_;
};

}  // namespace mixprec::cuda::gemm::sm90
