// The ring of stages between the producer and the consumers, and the rest of shared memory.
#pragma once

#include "cuda/gemm/kernels.hpp"
#include "cuda/gemm/scheduler.hpp"
#include "cuda/ptx/mbarrier.cuh"

namespace mixprec::cuda::gemm {

using ptx::SharedAddress;

// Everything swizzled comes first, in multiples of 1024 bytes.
template <Kernel kKernel>
struct SharedLayout {
  static constexpr int kStages = kKernel.stages(), kOperandBytes = kKernel.a_bytes() + kKernel.b_bytes();
  static constexpr int kScalesStart = kKernel.store_bytes() + kStages * kOperandBytes;
  static constexpr int kBarriersStart = kScalesStart + kStages * kKernel.scale_bytes();
  static_assert(kStages >= 3 && kBarriersStart + 16 * kStages == kKernel.shared_bytes());

  SharedAddress base;

  __device__ __forceinline__ SharedAddress store_buffers(int consumer) const {
    return base + consumer * kKernel.store_buffers * kBoxBytes;
  }
  __device__ __forceinline__ SharedAddress a(int stage) const {
    return base + kKernel.store_bytes() + stage * kOperandBytes;
  }
  __device__ __forceinline__ SharedAddress b(int stage) const { return a(stage) + kKernel.a_bytes(); }
  __device__ __forceinline__ SharedAddress a_scales(int stage) const {
    return base + kScalesStart + stage * kKernel.scale_bytes();
  }
  __device__ __forceinline__ SharedAddress b_scale(int stage) const {
    return a_scales(stage) + kKernel.a_scale_bytes();
  }
  __device__ __forceinline__ SharedAddress full(int stage) const { return base + kBarriersStart + 8 * stage; }
  __device__ __forceinline__ SharedAddress empty(int stage) const { return full(kStages + stage); }

  // By one thread, ahead of a cluster barrier. Multicast fills a stage in every block of the cluster,
  // so it is empty only when the consumer warps of all of them have left it.
  __device__ __forceinline__ void init_barriers(Cluster cluster) const {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(full(stage), kKernel.block_scaled() ? 2 : 1);
      ptx::mbarrier_init(empty(stage), 4 * kConsumers * cluster.size());
    }
    ptx::fence_mbarrier_init();
  }
};

// A place in the ring. It carries on from one tile to the next.
template <int kStages>
struct RingPosition {
  int stage = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

// A consumer warp's view of the ring.
template <Kernel kKernel>
class ConsumerRing {
 public:
  __device__ __forceinline__ ConsumerRing(SharedLayout<kKernel> shared, Cluster cluster)
      : shared_(shared),
        signals_(threadIdx.x % 32 < cluster.size()),
        empty_(ptx::mapa(shared.empty(0), signals_ ? threadIdx.x % 32 : 0)) {}

  // Waits for the next stage to fill, and returns it.
  __device__ __forceinline__ int acquire() {
    const int stage = position_.stage;
    ptx::mbarrier_wait(shared_.full(stage), position_.parity);
    position_.advance();
    return stage;
  }

  // Lane r tells block r, for the whole warp.
  __device__ __forceinline__ void release(int stage) const {
    __syncwarp();
    if (signals_) ptx::mbarrier_arrive_cluster(empty_ + 8 * stage);
  }

 private:
  SharedLayout<kKernel> shared_;
  bool signals_;
  SharedAddress empty_;
  RingPosition<kKernel.stages()> position_;
};

}  // namespace mixprec::cuda::gemm
