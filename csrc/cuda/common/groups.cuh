// Searches of the groups' ends on the device. A whole warp calls each, and its lanes examine 32 groups at a time.
#pragma once

#include "cuda/ptx/control.cuh"
#include "ops/params/groups.hpp"

namespace mixprec::cuda {

// An inclusive scan over the lanes.
template <class Combine>
__device__ __forceinline__ int warp_scan(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(ptx::kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(earlier, value);
  }
  return value;
}

struct GroupBounds {
  int begin, end;
};

// Each lane gets the bounds of group `first_group + lane`. The first of those groups starts at `begin`.
__device__ __forceinline__ GroupBounds bounds_by_lane(const Groups& groups, int64_t length, int first_group,
                                                      int begin) {
  const int lane = threadIdx.x % 32;
  const int given = max<int>(groups.end(first_group + lane, length), begin);
  const int end = warp_scan(given, [](int a, int b) { return max(a, b); });
  const int previous_end = __shfl_up_sync(ptx::kAllLanes, end, 1);
  return {lane ? previous_end : begin, end};
}

__device__ __forceinline__ GroupBounds bounds_of(const KGroups& groups, int group) {
  int begin = 0;
#pragma unroll 1
  for (int first = 0; first < group; first += 32)
    if (const int earlier = first + threadIdx.x % 32; earlier < group)
      begin = max<int>(begin, groups.end(earlier, groups.length));
  begin = __reduce_max_sync(ptx::kAllLanes, begin);
  return {begin, max<int>(groups.end(group, groups.length), begin)};
}

// KGroups::find_block, for a warp.
__device__ __forceinline__ PaddedBlock find_block(const KGroups& groups, int block) {
#pragma unroll 1
  for (int first_group = 0, begin = 0;; first_group += 32) {
    const GroupBounds mine = bounds_by_lane(groups, groups.length, first_group, begin);
    const int next_block = KGroups::first_block(first_group + threadIdx.x % 32 + 1, mine.end);
    if (const unsigned beyond = __ballot_sync(ptx::kAllLanes, block < next_block)) {
      const int owner = __ffs(beyond) - 1;
      return KGroups::block_of(block, first_group + owner, __shfl_sync(ptx::kAllLanes, mine.begin, owner),
                               __shfl_sync(ptx::kAllLanes, mine.end, owner));
    }
    begin = __shfl_sync(ptx::kAllLanes, mine.end, 31);
  }
}

}  // namespace mixprec::cuda
