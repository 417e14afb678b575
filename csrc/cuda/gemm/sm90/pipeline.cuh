// A producer-consumer pipeline: a circular buffer of slots in smem, each guarded by a full and an empty mbarrier.
#pragma once

#include "cuda/common/fast_divmod.cuh"
#include "cuda/gemm/common.cuh"
#include "cuda/gemm/sm90/configs.hpp"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda::gemm::sm90 {

// Every producer and consumer has its own Pipeline object, which holds its slot and phase from one tile to the next.
class Pipeline {
 public:
  __device__ __forceinline__ Pipeline(SmemAddress barriers, int slots) : barriers_(barriers), slots_(slots) {}

  __device__ __forceinline__ SmemAddress full(int slot) const { return barriers_ + slot * kBarrierPairBytes; }
  __device__ __forceinline__ SmemAddress empty(int slot) const { return full(slot) + 8; }

  // Sets how many arrivals complete each slot's full barrier and empty barrier. A whole warp calls it.
  __device__ __forceinline__ void init(int producer_arrivals, int consumer_arrivals) const {
    if (const int slot = threadIdx.x % 32; slot < slots_) {
      ptx::mbarrier_init(full(slot), producer_arrivals);
      ptx::mbarrier_init(empty(slot), consumer_arrivals);
    }
  }

  // The producer waits until the next slot is empty, and the consumer until it is full. Both return the slot's index.
  __device__ __forceinline__ int producer_acquire() { return next(empty(slot_), phase_ ^ 1); }
  __device__ __forceinline__ int consumer_wait() { return next(full(slot_), phase_); }

  // Whether the next slot is full. A consumer asks while it has other work in flight, and may then skip the wait.
  __device__ __forceinline__ bool consumer_poll() const { return ptx::mbarrier_test_wait(full(slot_), phase_); }
  __device__ __forceinline__ int consumer_wait(bool is_full) {
    ptx::mbarrier_wait_unless(is_full, full(slot_), phase_);
    return advance();
  }

  // A whole warp calls either of these, and counts as one arrival.
  __device__ __forceinline__ void producer_commit(int slot) const { arrive(full(slot)); }
  __device__ __forceinline__ void consumer_release(int slot) const { arrive(empty(slot)); }

  // Skips slots that another consumer takes. An mbarrier's phase is a single bit, so all the skipped slots must have
  // been filled before this consumer waits for its next slot.
  __device__ __forceinline__ void skip(unsigned count) { move(count, (slot_ + count) / slots_); }
  // The same, for a pipeline whose length is not a compile-time constant.
  __device__ __forceinline__ void skip(int count, const FastDivmod& slots) {
    move(count, slots.quotient(slot_ + count));
  }

 private:
  __device__ __forceinline__ void move(unsigned count, unsigned laps) {
    slot_ += count - laps * slots_, phase_ ^= laps % 2;
  }

  __device__ __forceinline__ int next(SmemAddress barrier, uint32_t phase) {
    ptx::mbarrier_wait(barrier, phase);
    return advance();
  }

  __device__ __forceinline__ int advance() {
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

// The consumer side of the operand pipeline. A multicast load fills a stage in every CTA of the cluster, so a consumer
// must release the stage to every CTA's producer.
class StageConsumer : public Pipeline {
 public:
  __device__ __forceinline__ StageConsumer(Pipeline pipeline, Cluster cluster)
      : Pipeline(pipeline),
        signals_(threadIdx.x % 32 < cluster.size()),
        empty_(ptx::mapa(pipeline.empty(0), signals_ ? threadIdx.x % 32 : 0)) {}

  // Lane r arrives on the empty barrier of CTA r.
  __device__ __forceinline__ void consumer_release(int slot) const {
    __syncwarp();
    ptx::mbarrier_arrive_cluster_if(signals_, empty_ + slot * kBarrierPairBytes);
  }

 private:
  bool signals_;
  SmemAddress empty_;
};

}  // namespace mixprec::cuda::gemm::sm90
