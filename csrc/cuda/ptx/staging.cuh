// Asynchronous ways into shared memory for the row kernels: narrow copies, and messages from a cluster's other blocks.
#pragma once

#include "cuda/ptx/shared.cuh"

namespace mixprec::ptx {

// `value`, in a form that keeps what is derived from it from being hoisted out of a rare branch.
__device__ __forceinline__ int here(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Of 8 or 16 bytes. Only the wider can bypass L1.
template <int kBytes>
__device__ __forceinline__ void cp_async(SharedAddress to, const void* from) {
  if constexpr (kBytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(to.bytes), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" : : "r"(to.bytes), "l"(from) : "memory");
}

// Reads only `bytes`, and writes zeros after them.
__device__ __forceinline__ void cp_async_8_padded(SharedAddress to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" : : "r"(to.bytes), "l"(from), "r"(bytes) : "memory");
}

// `barrier` comes from mapa.
__device__ __forceinline__ void mbarrier_arrive_expect_tx_cluster(SharedAddress barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;"
               :
               : "r"(barrier.bytes), "r"(bytes)
               : "memory");
}

// Both addresses come from mapa. The barrier counts the 16 bytes as they land, so no fence is needed.
__device__ __forceinline__ void st_async(SharedAddress to, float4 values, SharedAddress barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               :
               : "r"(to.bytes), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier.bytes)
               : "memory");
}

// Orders nothing by itself, and so costs no GPU-wide memory barrier. It follows fence_mbarrier_init.
__device__ __forceinline__ void barrier_cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" : : : "memory");
}

}  // namespace mixprec::ptx
