// A ring of slots in shared memory between writers and readers. A slot has a barrier for full and one for empty.
#pragma once

#include "cuda/common/fast_divmod.cuh"
#include "cuda/gemm/common.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda::gemm::sm90 {

// Each party keeps its own place in the ring, which carries on from one tile to the next.
class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(SmemAddress barriers, int slots) : barriers_(barriers), slots_(slots) {}

  __device__ __forceinline__ SmemAddress full(int slot) const { return barriers_ + slot * kBarrierPairBytes; }
  __device__ __forceinline__ SmemAddress empty(int slot) const { return full(slot) + 8; }

  // With the arrivals that each side makes on a slot.
  __device__ __forceinline__ void init(int producer_arrivals, int consumer_arrivals) const {
    for (int slot = 0; slot < slots_; ++slot) {
      ptx::mbarrier_init(full(slot), producer_arrivals);
      ptx::mbarrier_init(empty(slot), consumer_arrivals);
    }
  }

  // Each waits for the next slot, to be empty or to be full, and returns it.
  __device__ __forceinline__ int producer_acquire() { return next(empty(slot_), phase_ ^ 1); }
  __device__ __forceinline__ int consumer_wait() { return next(full(slot_), phase_); }

  // Each is one arrival for the whole warp.
  __device__ __forceinline__ void producer_commit(int slot) const { arrive(full(slot)); }
  __device__ __forceinline__ void consumer_release(int slot) const { arrive(empty(slot)); }

  // Passes slots that other readers take. A barrier tells only two laps apart, so all of those slots must have
  // filled before the next is awaited.
  __device__ __forceinline__ void skip(unsigned count) { move(count, (slot_ + count) / slots_); }
  // Likewise, where the ring's length is not a constant.
  __device__ __forceinline__ void skip(int count, const FastDivmod& slots) {
    move(count, slots.quotient(slot_ + count));
  }

 private:
  __device__ __forceinline__ void move(unsigned count, unsigned laps) {
    slot_ += count - laps * slots_, phase_ ^= laps % 2;
  }

  __device__ __forceinline__ int next(SmemAddress barrier, uint32_t phase) {
    ptx::mbarrier_wait(barrier, phase);
    const int slot = slot_;
    if (++slot_ == slots_) slot_ = 0, phase_ ^= 1;
    return slot;
  }

  __device__ __forceinline__ static void arrive(SmemAddress barrier) {
    __syncwarp();
    ptx::mbarrier_arrive_if(threadIdx.x % 32 == 0, barrier);
  }

  SmemAddress barriers_;
  int slots_, slot_ = 0;
  uint32_t phase_ = 0;
};

// A consumer warp's view of the stages. Multicast fills a stage in every block of the cluster, so all must hear
// that it is free.
class StageConsumer : public Pipeline {
 public:
  __device__ __forceinline__ StageConsumer(Pipeline pipeline, Cluster cluster)
      : Pipeline(pipeline),
        signals_(threadIdx.x % 32 < cluster.size()),
        empty_(ptx::mapa(pipeline.empty(0), signals_ ? threadIdx.x % 32 : 0)) {}

  // Lane r tells block r.
  __device__ __forceinline__ void consumer_release(int slot) const {
    __syncwarp();
    ptx::mbarrier_arrive_cluster_if(signals_, empty_ + slot * kBarrierPairBytes);
  }

 private:
  bool signals_;
  SmemAddress empty_;
};

}  // namespace mixprec::cuda::gemm::sm90
