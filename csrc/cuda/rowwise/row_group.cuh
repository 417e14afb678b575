// The threads that share a row, and their reductions. A warp reduces by shuffles, and a CTA through smem. Several CTAs
// exchange messages, through distributed smem in a cluster and through global memory otherwise.
//
// Every thread reduces the same values in the same order, so all get the same bits and take the same branches. The
// slots are double-buffered by round. No thread can write round r + 2 until all have sent round r + 1, by which time
// they have read round r.
#pragma once

#include "cuda/common/warp_reduce.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/rowwise/plan.cuh"
#include "numerics/rowwise/row.hpp"

namespace mixprec::cuda {

// Reduces over each aligned group of `lanes` lanes, where `lanes` is rounded up to a power of two.
template <class ReduceOp, int kSize>
__device__ __forceinline__ Terms<float, kSize> reduce_lanes(Terms<float, kSize> mine, int lanes) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= lanes) break;
#pragma unroll
    for (float& value : mine.values) value = ReduceOp::combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return mine;
}

// Reduces over a whole warp, but lane l gets only term l % kSize. The first steps each halve the terms that a lane has,
// so four terms take 6 shuffles and not 20.
template <class ReduceOp, int kSize, int kDistance = 1>
__device__ __forceinline__ float reduce_scatter(Terms<float, kSize> mine) {
  if constexpr (kDistance == 32) {
    return mine[0];
  } else if constexpr (kSize == 1) {
    return reduce_scatter<ReduceOp, 1, 2 * kDistance>(
        {ReduceOp::combine(mine[0], __shfl_xor_sync(kAllLanes, mine[0], kDistance))});
  } else {
    const bool odd = threadIdx.x & kDistance;
    Terms<float, kSize / 2> half;
#pragma unroll
    for (int t = 0; t < kSize / 2; ++t) {
      const float kept = odd ? mine[2 * t + 1] : mine[2 * t], given = odd ? mine[2 * t] : mine[2 * t + 1];
      half[t] = ReduceOp::combine(kept, __shfl_xor_sync(kAllLanes, given, kDistance));
    }
    return reduce_scatter<ReduceOp, kSize / 2, 2 * kDistance>(half);
  }
}

// Gives every lane all of the terms, when lane l has term l % kSize.
template <int kSize>
__device__ __forceinline__ Terms<float, kSize> all_gather_terms(float mine) {
  Terms<float, kSize> all;
#pragma unroll
  for (int t = 0; t < kSize; ++t) all[t] = kSize == 1 ? mine : __shfl_sync(kAllLanes, mine, t);
  return all;
}

class RowGroup {
 public:
  struct SharedStorage {
    float from_warps[2][4 * kMaxRowWarps];  // Each is [pair of warps][term][warp of the pair].
    float4 from_ctas[2][kMaxClusterCtas];
    uint64_t barriers[2];
  };

  __device__ __forceinline__ RowGroup(const RowPlan& plan, SharedStorage& smem) : plan_(plan), smem_(smem) {
    int cta = blockIdx.x;
    rank_ = plan.by_ctas.divmod(cta);
    index_ = cta * int64_t(plan.row_groups_per_cta) + (plan.shares_cta() ? threadIdx.x >> plan.lane_bits : 0);
    warp_ = plan.shares_cta() ? 0 : rank_ * plan.warps + threadIdx.x / 32;
  }

  __device__ __forceinline__ int64_t index() const { return index_; }
  __device__ __forceinline__ int warp() const { return warp_; }  // The index among all of the row group's warps.
  __device__ __forceinline__ int lane() const { return threadIdx.x & (plan_.lanes() - 1); }

  // Call this once, before the first reduction, and preferably while loads are in flight.
  __device__ __forceinline__ void init_barriers() const {
#if __CUDA_ARCH__ >= 900
    if (!plan_.clustered) return;
    if (threadIdx.x == 0) {
      for (uint64_t& barrier : smem_.barriers) ptx::mbarrier_init(ptx::smem_address(&barrier), plan_.ctas);
      ptx::fence_mbarrier_init();
    }
    __syncwarp();
    ptx::barrier_cluster_sync_relaxed();
#endif
  }

  // Every thread of the CTA must call this, whether or not its row group has a row.
  template <class ReduceOp, int kSize>
  __device__ __forceinline__ Terms<float, kSize> reduce(Terms<float, kSize> mine) {
    if (plan_.lane_bits < 5) return reduce_lanes<ReduceOp>(mine, plan_.lanes());
    const float term = reduce_scatter<ReduceOp>(mine);
    if (plan_.shares_cta()) return all_gather_terms<kSize>(term);
    const int buffer = round_ % 2;
    mine = all_gather_terms<kSize>(reduce_warps<ReduceOp, kSize>(term, smem_.from_warps[buffer]));
    if (plan_.ctas > 1) mine = reduce_ctas<ReduceOp>(mine, buffer);
    ++round_;
    return mine;
  }

 private:
  // Lane l passes its warp's term l % kSize, and gets that term reduced over the CTA.
  template <class ReduceOp, int kSize>
  __device__ __forceinline__ float reduce_warps(float term, float* slots) const {
    constexpr int kPairs = kMaxRowWarps / 2;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, slot = threadIdx.x % (kPairs * kSize);
    if (lane < kSize) slots[(warp / 2 * kSize + lane) * 2 + warp % 2] = term;
    __syncthreads();
    const float2 pair = reinterpret_cast<const float2*>(slots)[slot];
    const int first = slot / kSize * 2;
    term = ReduceOp::combine(first < plan_.warps ? pair.x : ReduceOp::kIdentity,
                             first + 1 < plan_.warps ? pair.y : ReduceOp::kIdentity);
#pragma unroll
    for (int distance = kSize; distance < kPairs * kSize; distance *= 2)
      term = ReduceOp::combine(term, __shfl_xor_sync(kAllLanes, term, distance));
    return term;
  }

  template <int kSize>
  __device__ __forceinline__ static float4 message_of(Terms<float, kSize> terms) {
    return {terms[0], terms[1 % kSize], terms[2 % kSize], terms[3 % kSize]};
  }

  template <int kSize>
  __device__ __forceinline__ static Terms<float, kSize> terms_of(float4 message) {
    Terms<float, kSize> terms;
    memcpy(terms.values, &message, sizeof terms);
    return terms;
  }

  template <class ReduceOp>
  __device__ __forceinline__ static float4 no_message() {
    return {ReduceOp::kIdentity, ReduceOp::kIdentity, ReduceOp::kIdentity, ReduceOp::kIdentity};
  }

  template <class ReduceOp, int kSize>
  __device__ __forceinline__ static Terms<float, kSize> reduce_slots(const float4* slots, int count) {
    const int slot = threadIdx.x & ~(-1 << (32 - __clz(count - 1)));
    return reduce_lanes<ReduceOp>(terms_of<kSize>(slot < count ? slots[slot] : no_message<ReduceOp>()), count);
  }

  template <class ReduceOp, int kSize>
  __device__ __forceinline__ Terms<float, kSize> reduce_ctas(Terms<float, kSize> mine, int buffer) const {
#if __CUDA_ARCH__ >= 900
    // A CTA waits for every message that is addressed to it, so no message goes to a CTA that has exited.
    if (plan_.clustered) {
      const ptx::SmemAddress barrier = ptx::smem_address(&smem_.barriers[buffer]);
      const ptx::SmemAddress slot = ptx::smem_address(&smem_.from_ctas[buffer][rank_]);
      if (threadIdx.x < plan_.ctas) {
        // The arrival also tells the receiving CTA that this one has read the previous round.
        ptx::mbarrier_arrive_expect_tx_cluster(ptx::mapa(barrier, threadIdx.x), sizeof(float4));
        ptx::st_async(ptx::mapa(slot, threadIdx.x), message_of(mine), ptx::mapa(barrier, threadIdx.x));
      }
      ptx::mbarrier_wait(barrier, round_ / 2 % 2);
      return reduce_slots<ReduceOp, kSize>(smem_.from_ctas[buffer], plan_.ctas);
    }
#endif
    const unsigned row_group = index_;
    float4* messages = plan_.messages + (2 * row_group + buffer) * plan_.ctas;
    if (threadIdx.x == 0) {
      messages[rank_] = message_of(mine);
      __threadfence();
      atomicAdd(plan_.arrivals + row_group, 1);
      while (*static_cast<volatile unsigned*>(plan_.arrivals + row_group) < (round_ + 1) * plan_.ctas) continue;
      __threadfence();
    }
    __syncthreads();
    mine = terms_of<kSize>(no_message<ReduceOp>());
#pragma unroll 1
    for (int cta = threadIdx.x % 32; cta < plan_.ctas; cta += 32) {
      const auto theirs = terms_of<kSize>(__ldcg(messages + cta));
#pragma unroll
      for (int t = 0; t < kSize; ++t) mine[t] = ReduceOp::combine(mine[t], theirs[t]);
    }
    return reduce_lanes<ReduceOp>(mine, 32);
  }

  const RowPlan& plan_;
  SharedStorage& smem_;
  int64_t index_;
  int rank_, warp_;
  unsigned round_ = 0;
};

}  // namespace mixprec::cuda
