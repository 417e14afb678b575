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

__device__ __forceinline__ void mbarrier_expect_tx(SmemAddress barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" : : "r"(barrier.bytes), "r"(bytes) : "memory");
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

// Whether the phase of this parity has ended. It does not block.
__device__ __forceinline__ bool mbarrier_test_wait(SmemAddress barrier, uint32_t parity) {
  uint32_t done;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(done)
               : "r"(barrier.bytes), "r"(parity)
               : "memory");
  return done;
}

// The same as mbarrier_wait, but it returns at once if a test has already seen the phase end.
__device__ __forceinline__ void mbarrier_wait_unless(bool seen, SmemAddress barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "  setp.ne.u32 done, %2, 0;\n"
      "  @done bra end;\n"
      "  retry:\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "  @!done bra retry;\n"
      "  end: }"
      :
      : "r"(barrier.bytes), "r"(parity), "r"(uint32_t(seen))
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
