// A ring of slots in shared memory between writers and readers. A slot has a barrier for full and one for empty.
#pragma once

#include "cuda/common/fast_divmod.cuh"
#include "cuda/gemm/common.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda::gemm::sm90 {

// Each party keeps its own place in the ring, which carries on from one tile to the next.
class Ring {
 public:
  __device__ __forceinline__ Ring(SmemAddress barriers, int slots) : barriers_(barriers), slots_(slots) {}

  __device__ __forceinline__ SmemAddress full(int slot) const { return barriers_ + slot * kRingSlotBytes; }
  __device__ __forceinline__ SmemAddress empty(int slot) const { return full(slot) + 8; }

  // With the arrivals that each side makes on a slot.
  __device__ __forceinline__ void init(int writers, int readers) const {
    for (int slot = 0; slot < slots_; ++slot) {
      ptx::mbarrier_init(full(slot), writers);
      ptx::mbarrier_init(empty(slot), readers);
    }
  }

  // Each waits for the next slot, to be empty or to be full, and returns it.
  __device__ __forceinline__ int reserve() { return next(empty(slot_), parity_ ^ 1); }
  __device__ __forceinline__ int acquire() { return next(full(slot_), parity_); }

  // Each is one arrival for the whole warp.
  __device__ __forceinline__ void publish(int slot) const { arrive(full(slot)); }
  __device__ __forceinline__ void release(int slot) const { arrive(empty(slot)); }

  // Passes slots that other readers take. A barrier tells only two laps apart, so all of those slots must have
  // filled before the next is awaited.
  __device__ __forceinline__ void skip(unsigned count) { move(count, (slot_ + count) / slots_); }
  // Likewise, where the ring's length is not a constant.
  __device__ __forceinline__ void skip(int count, const FastDivmod& slots) {
    move(count, slots.quotient(slot_ + count));
  }

 private:
  __device__ __forceinline__ void move(unsigned count, unsigned laps) {
    slot_ += count - laps * slots_, parity_ ^= laps % 2;
  }

  __device__ __forceinline__ int next(SmemAddress barrier, uint32_t parity) {
    ptx::mbarrier_wait(barrier, parity);
    const int slot = slot_;
    if (++slot_ == slots_) slot_ = 0, parity_ ^= 1;
    return slot;
  }

  __device__ __forceinline__ static void arrive(SmemAddress barrier) {
    __syncwarp();
    ptx::mbarrier_arrive_if(threadIdx.x % 32 == 0, barrier);
  }

  SmemAddress barriers_;
  int slots_, slot_ = 0;
  uint32_t parity_ = 0;
};

// A consumer warp's view of the stages. Multicast fills a stage in every block of the cluster, so all must hear
// that it is free.
class StageReader : public Ring {
 public:
  __device__ __forceinline__ StageReader(Ring ring, Cluster cluster)
      : Ring(ring),
        signals_(threadIdx.x % 32 < cluster.size()),
        empty_(ptx::mapa(ring.empty(0), signals_ ? threadIdx.x % 32 : 0)) {}

  // Lane r tells block r.
  __device__ __forceinline__ void release(int slot) const {
    __syncwarp();
    ptx::mbarrier_arrive_cluster_if(signals_, empty_ + slot * kRingSlotBytes);
  }

 private:
  bool signals_;
  SmemAddress empty_;
};

}  // namespace mixprec::cuda::gemm::sm90
