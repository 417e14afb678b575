// Messages and barriers between the CTAs of a cluster.
#pragma once

#include "cuda/ptx/shared.cuh"

namespace mixprec::ptx {

// `barrier` comes from mapa.
__device__ __forceinline__ void mbarrier_arrive_expect_tx_cluster(SmemAddress barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;"
               :
               : "r"(barrier.bytes), "r"(bytes)
               : "memory");
}

// Both addresses come from mapa. The barrier counts the 16 bytes as they land, so no fence is needed.
__device__ __forceinline__ void st_async(SmemAddress to, float4 values, SmemAddress barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(to.bytes), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier.bytes)
               : "memory");
}

// A cluster barrier that orders no memory, and so costs no GPU-wide fence. Call it after fence_mbarrier_init.
__device__ __forceinline__ void barrier_cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" : : : "memory");
}

}  // namespace mixprec::ptx
