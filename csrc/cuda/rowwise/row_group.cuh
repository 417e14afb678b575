// The threads that share a row, and their reductions: by shuffles within a warp, through shared memory within a block,
// and between blocks by messages, which go to each other's shared memory in a cluster and to global memory otherwise.
//
// Every thread folds the same values in the same order, so all get the same bits and take the same branches.
// Rounds alternate between two sets of slots. Nobody can write round r + 2 before all have sent round r + 1, and
// so have read round r.
#pragma once

#include "cuda/common/warp_reduce.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/mbarrier.cuh"
#include "cuda/rowwise/plan.cuh"
#include "numerics/rowwise/row.hpp"

namespace mixprec::cuda {

// Over each aligned group of `lanes`, rounded up to a power of two.
template <class Fold, int kSize>
__device__ __forceinline__ Terms<float, kSize> fold_lanes(Terms<float, kSize> mine, int lanes) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= lanes) break;
#pragma unroll
    for (float& value : mine.values) value = Fold::of(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return mine;
}

// The same over a whole warp, but lane l gets only term l % kSize. The first steps each halve the terms that a lane
// has, so four terms take 6 shuffles and not 20.
template <class Fold, int kSize, int kDistance = 1>
__device__ __forceinline__ float fold_apart(Terms<float, kSize> mine) {
  if constexpr (kDistance == 32) {
    return mine[0];
  } else if constexpr (kSize == 1) {
    return fold_apart<Fold, 1, 2 * kDistance>({Fold::of(mine[0], __shfl_xor_sync(kAllLanes, mine[0], kDistance))});
  } else {
    const bool odd = threadIdx.x & kDistance;
    Terms<float, kSize / 2> half;
#pragma unroll
    for (int t = 0; t < kSize / 2; ++t) {
      const float kept = odd ? mine[2 * t + 1] : mine[2 * t], given = odd ? mine[2 * t] : mine[2 * t + 1];
      half[t] = Fold::of(kept, __shfl_xor_sync(kAllLanes, given, kDistance));
    }
    return fold_apart<Fold, kSize / 2, 2 * kDistance>(half);
  }
}

// All of the terms, where lane l has term l % kSize.
template <int kSize>
__device__ __forceinline__ Terms<float, kSize> gather_terms(float mine) {
  Terms<float, kSize> all;
#pragma unroll
  for (int t = 0; t < kSize; ++t) all[t] = kSize == 1 ? mine : __shfl_sync(kAllLanes, mine, t);
  return all;
}

class Team {
 public:
  struct Shared {
    float from_warps[2][4 * kMostRowWarps];  // Each is [pair of warps][term][warp of the pair].
    float4 from_blocks[2][kMostClusterBlocks];
    uint64_t barriers[2];
  };

  __device__ __forceinline__ Team(const RowPlan& plan, Shared& shared) : plan_(plan), shared_(shared) {
    int block = blockIdx.x;
    rank_ = plan.by_blocks.divmod(block);
    index_ = block * int64_t(plan.block_teams) + (plan.shares_blocks() ? threadIdx.x >> plan.lane_bits : 0);
    warp_ = plan.shares_blocks() ? 0 : rank_ * plan.warps + threadIdx.x / 32;
  }

  __device__ __forceinline__ int64_t index() const { return index_; }
  __device__ __forceinline__ int warp() const { return warp_; }  // Among all of the team's.
  __device__ __forceinline__ int lane() const { return threadIdx.x & (plan_.lanes() - 1); }

  // Once, before the first fold. It is best done with the loads under way.
  __device__ __forceinline__ void assemble() const {
#if __CUDA_ARCH__ >= 900
    if (!plan_.clustered) return;
    if (threadIdx.x == 0) {
      for (uint64_t& barrier : shared_.barriers) ptx::mbarrier_init(ptx::smem_address(&barrier), plan_.blocks);
      ptx::fence_mbarrier_init();
    }
    __syncwarp();
    ptx::barrier_cluster_sync_relaxed();
#endif
  }

  // Every thread of the block takes part, whether or not its team has a row.
  template <class Fold, int kSize>
  __device__ __forceinline__ Terms<float, kSize> fold(Terms<float, kSize> mine) {
    if (plan_.lane_bits < 5) return fold_lanes<Fold>(mine, plan_.lanes());
    const float term = fold_apart<Fold>(mine);
    if (plan_.shares_blocks()) return gather_terms<kSize>(term);
    const int side = round_ % 2;
    mine = gather_terms<kSize>(fold_warps<Fold, kSize>(term, shared_.from_warps[side]));
    if (plan_.blocks > 1) mine = fold_blocks<Fold>(mine, side);
    ++round_;
    return mine;
  }

 private:
  // Lane l brings its warp's term l % kSize, and gets the block's.
  template <class Fold, int kSize>
  __device__ __forceinline__ float fold_warps(float term, float* slots) const {
    constexpr int kPairs = kMostRowWarps / 2;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, slot = threadIdx.x % (kPairs * kSize);
    if (lane < kSize) slots[(warp / 2 * kSize + lane) * 2 + warp % 2] = term;
    __syncthreads();
    const float2 pair = reinterpret_cast<const float2*>(slots)[slot];
    const int first = slot / kSize * 2;
    term = Fold::of(first < plan_.warps ? pair.x : Fold::kIdentity, first + 1 < plan_.warps ? pair.y : Fold::kIdentity);
#pragma unroll
    for (int distance = kSize; distance < kPairs * kSize; distance *= 2)
      term = Fold::of(term, __shfl_xor_sync(kAllLanes, term, distance));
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

  template <class Fold>
  __device__ __forceinline__ static float4 no_message() {
    return {Fold::kIdentity, Fold::kIdentity, Fold::kIdentity, Fold::kIdentity};
  }

  template <class Fold, int kSize>
  __device__ __forceinline__ static Terms<float, kSize> fold_slots(const float4* slots, int count) {
    const int slot = threadIdx.x & ~(-1 << (32 - __clz(count - 1)));
    return fold_lanes<Fold>(terms_of<kSize>(slot < count ? slots[slot] : no_message<Fold>()), count);
  }

  template <class Fold, int kSize>
  __device__ __forceinline__ Terms<float, kSize> fold_blocks(Terms<float, kSize> mine, int side) const {
#if __CUDA_ARCH__ >= 900
    // A block waits for every message to it, so none is sent to a block that has gone.
    if (plan_.clustered) {
      const ptx::SmemAddress barrier = ptx::smem_address(&shared_.barriers[side]);
      const ptx::SmemAddress slot = ptx::smem_address(&shared_.from_blocks[side][rank_]);
      if (threadIdx.x < plan_.blocks) {
        // The arrival also tells that block that this one has read the last round.
        ptx::mbarrier_arrive_expect_tx_cluster(ptx::mapa(barrier, threadIdx.x), sizeof(float4));
        ptx::st_async(ptx::mapa(slot, threadIdx.x), message_of(mine), ptx::mapa(barrier, threadIdx.x));
      }
      ptx::mbarrier_wait(barrier, round_ / 2 % 2);
      return fold_slots<Fold, kSize>(shared_.from_blocks[side], plan_.blocks);
    }
#endif
    const unsigned team = index_;
    float4* messages = plan_.messages + (2 * team + side) * plan_.blocks;
    if (threadIdx.x == 0) {
      messages[rank_] = message_of(mine);
      __threadfence();
      atomicAdd(plan_.arrivals + team, 1);
      while (*static_cast<volatile unsigned*>(plan_.arrivals + team) < (round_ + 1) * plan_.blocks) continue;
      __threadfence();
    }
    __syncthreads();
    mine = terms_of<kSize>(no_message<Fold>());
#pragma unroll 1
    for (int block = threadIdx.x % 32; block < plan_.blocks; block += 32) {
      const auto theirs = terms_of<kSize>(__ldcg(messages + block));
#pragma unroll
      for (int t = 0; t < kSize; ++t) mine[t] = Fold::of(mine[t], theirs[t]);
    }
    return fold_lanes<Fold>(mine, 32);
  }

  const RowPlan& plan_;
  Shared& shared_;
  int64_t index_;
  int rank_, warp_;
  unsigned round_ = 0;
};

}  // namespace mixprec::cuda
