// Maps the index of a cluster tile to a WorkTile. For a grouped GEMM it reads the groups' ends on the device.
#pragma once

#include "cuda/gemm/raster_order.hpp"
#include "cuda/ptx/control.cuh"

namespace mixprec::cuda::gemm {

// A whole warp must call find() together, and with rising indices, because the search resumes where it last stopped.
// The lanes examine 32 groups at a time.
class TileScheduler {
 public:
  __device__ __forceinline__ TileScheduler(const MatmulOp& op, const RasterOrder& order) : op_(op), order_(order) {}

  __device__ __forceinline__ WorkTile find(int cluster_tile, int rank) {
    int row = 0, row_end = op_.m, group = 0;
    if (cluster_tile >= order_.cluster_tiles || (op_.groups.ends && !find_group(cluster_tile, group, row, row_end)))
      return WorkTile::invalid();
    WorkTile tile = order_.tile(op_, row, row_end, cluster_tile, rank);
    if (op_.groups.ends && group == op_.groups.count)
      tile.range.size = 0;
    else
      tile.batch_coord.index[kGroupAxis] += group;
    return tile;
  }

 private:
  template <class Combine>
  __device__ __forceinline__ static int scan(int value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(ptx::kAllLanes, value, distance);
      if (threadIdx.x % 32 >= distance) value = combine(earlier, value);
    }
    return value;
  }

  // Finds the group that holds `cluster_tile`, and makes `cluster_tile` relative to that group's first tile. The rows
  // after the last group count as one more group.
  __device__ __forceinline__ bool find_group(int& cluster_tile, int& group, int& row, int& row_end) {
    const int lane = threadIdx.x % 32;
    for (; first_group_ <= op_.groups.count; first_group_ += 32) {
      const int given = max<int>(op_.groups.end(first_group_ + lane, op_.m), first_row_);
      int end = scan(given, [](int a, int b) { return max(a, b); });
      const int previous_end = __shfl_up_sync(ptx::kAllLanes, end, 1), start = lane ? previous_end : first_row_;
      const int cluster_tiles = order_.cluster_tiles_m(end - start) * order_.cluster_tiles_n * op_.batch[kSplitAxis];
      int tiles_end = first_cluster_tile_ + scan(cluster_tiles, [](int a, int b) { return a + b; });
      if (const unsigned beyond = __ballot_sync(ptx::kAllLanes, cluster_tile < tiles_end)) {
        const int owner = __ffs(beyond) - 1;
        cluster_tile -= __shfl_sync(ptx::kAllLanes, tiles_end - cluster_tiles, owner);
        group = first_group_ + owner, row = __shfl_sync(ptx::kAllLanes, start, owner),
        row_end = __shfl_sync(ptx::kAllLanes, end, owner);
        return true;
      }
      first_row_ = __shfl_sync(ptx::kAllLanes, end, 31),
      first_cluster_tile_ = __shfl_sync(ptx::kAllLanes, tiles_end, 31);
    }
    return false;
  }

  const MatmulOp& op_;
  const RasterOrder& order_;
  int first_group_ = 0, first_row_ = 0, first_cluster_tile_ = 0;
};

}  // namespace mixprec::cuda::gemm
