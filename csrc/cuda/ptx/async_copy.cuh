// Asynchronous copies between global memory and shared memory (smem): TMA and cp.async.
#pragma once

#include <cuda.h>

#include "cuda/ptx/shared.cuh"

namespace mixprec::ptx {

__device__ __forceinline__ void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" : : "l"(&map) : "memory");
}

// A box's first element, innermost axis first.
struct TmaCoord {
  int x, y, outer[3];
};

#define MIXPREC_CORNER(c) "r"(c.x), "r"(c.y), "r"(c.outer[0]), "r"(c.outer[1]), "r"(c.outer[2])

// What lies outside the tensor arrives as zeros, and still counts toward the barrier's bytes.
__device__ __forceinline__ void tma_load(SmemAddress to, const CUtensorMap& map, TmaCoord corner, SmemAddress barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
      :
      : "r"(to.bytes), "l"(&map), MIXPREC_CORNER(corner), "r"(barrier.bytes)
      : "memory");
}

// Writes the same smem offset, and signals the same barrier offset, in each CTA of the mask.
__device__ __forceinline__ void tma_load_multicast(SmemAddress to, const CUtensorMap& map, TmaCoord corner,
                                                   SmemAddress barrier, uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;"
      :
      : "r"(to.bytes), "l"(&map), MIXPREC_CORNER(corner), "r"(barrier.bytes), "h"(blocks)
      : "memory");
}

// Copies contiguous bytes, which count toward the barrier's. The addresses and the size are multiples of 16.
__device__ __forceinline__ void bulk_load(SmemAddress to, const void* from, uint32_t bytes, SmemAddress barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to.bytes), "l"(from), "r"(bytes), "r"(barrier.bytes)
               : "memory");
}

// Prefetches a box into L2.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, TmaCoord corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];"
               :
               : "l"(&map), MIXPREC_CORNER(corner)
               : "memory");
}

// The store is clipped to the tensor only in whole 16-byte pieces, so a row must end on such a boundary.
__device__ __forceinline__ void tma_store(const CUtensorMap& map, TmaCoord corner, SmemAddress from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];"
               :
               : "l"(&map), MIXPREC_CORNER(corner), "r"(from.bytes)
               : "memory");
}

__device__ __forceinline__ void bulk_commit_group() { asm volatile("cp.async.bulk.commit_group;" : : : "memory"); }

// Waits until all but this thread's kPending newest bulk groups have finished reading smem.
template <int kPending>
__device__ __forceinline__ void bulk_wait_group_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(kPending) : "memory");
}

// Every thread that wrote smem runs this before TMA or wgmma may read it.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }

__device__ __forceinline__ void cp_async_4(SmemAddress to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(to.bytes), "l"(from) : "memory");
}

// The copy is predicated, so that it stays in one basic block with the MMAs around it.
__device__ __forceinline__ void cp_async_16_if(bool wanted, SmemAddress to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
               :
               : "r"(to.bytes), "l"(from), "r"(uint32_t(wanted))
               : "memory");
}

// Reads only `bytes`, and writes zeros after them.
__device__ __forceinline__ void cp_async_16_padded(SmemAddress to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(to.bytes), "l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void cp_async_commit_group() { asm volatile("cp.async.commit_group;" : : : "memory"); }

template <int kPending>
__device__ __forceinline__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Arrives on the barrier once this thread's earlier cp.async copies have landed. The barrier's count must include it.
__device__ __forceinline__ void cp_async_mbarrier_arrive_noinc(SmemAddress barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(barrier.bytes) : "memory");
}

// Copies 8 or 16 bytes. Only the 16-byte form can bypass L1.
template <int kBytes>
__device__ __forceinline__ void cp_async(SmemAddress to, const void* from) {
  if constexpr (kBytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(to.bytes), "l"(from) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" : : "r"(to.bytes), "l"(from) : "memory");
}

// Reads only `bytes`, and writes zeros after them.
__device__ __forceinline__ void cp_async_8_padded(SmemAddress to, const void* from, uint32_t bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" : : "r"(to.bytes), "l"(from), "r"(bytes) : "memory");
}

}  // namespace mixprec::ptx
