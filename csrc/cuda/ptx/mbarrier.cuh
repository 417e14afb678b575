// mbarriers: a phase ends when its arrivals and its expected bytes have both come in.
#pragma once

#include "cuda/ptx/shared.cuh"

namespace mixprec::ptx {

__device__ __forceinline__ void mbarrier_init(SmemAddress barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier.bytes), "r"(arrivals) : "memory");
}

// Call this after mbarrier_init, and before the cluster barrier after which other CTAs use the mbarrier.
__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
}

// Arrivals are predicated. After a branch around one, ptxas may no longer know that the warp is converged, and would
// give up its uniform registers.
__device__ __forceinline__ void mbarrier_arrive_if(bool wanted, SmemAddress barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               :
               : "r"(barrier.bytes), "r"(uint32_t(wanted))
               : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expect_tx(SmemAddress barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier.bytes), "r"(bytes) : "memory");
}

// Returns the address of the same smem offset in CTA `rank` of this cluster.
__device__ __forceinline__ SmemAddress mapa(SmemAddress local, uint32_t rank) {
  SmemAddress remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote.bytes) : "r"(local.bytes), "r"(rank));
  return remote;
}

// `barrier` comes from mapa. The default scope is on purpose: giving a stage back publishes nothing,
// and .release.cluster would cost a GPU-wide memory barrier each time.
__device__ __forceinline__ void mbarrier_arrive_cluster_if(bool wanted, SmemAddress barrier) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }"
               :
               : "r"(barrier.bytes), "r"(uint32_t(wanted))
               : "memory");
}

// Returns once the phase of this parity has ended. A fresh barrier counts as having ended phase 1.
__device__ __forceinline__ void mbarrier_wait(SmemAddress barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "  retry:\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "  @!done bra retry; }"
      :
      : "r"(barrier.bytes), "r"(parity)
      : "memory");
}

}  // namespace mixprec::ptx
