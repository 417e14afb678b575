// Maps the index of a cluster tile to a WorkTile. For a grouped GEMM it reads the groups' ends on the device.
#pragma once

#include "cuda/common/groups.cuh"
#include "cuda/gemm/raster_order.hpp"
#include "numerics/tf32x3.hpp"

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
    if (op_.k_groups.count) narrow_to_k_group(tile);
    return tile;
  }

 private:
  __device__ __forceinline__ void narrow_to_k_group(WorkTile& tile) const {
    const int group = tile.batch_coord.index[kGroupAxis];
    const auto [begin, end] = bounds_of(op_.k_groups, group);
    tile.range = {begin, end - begin};
    if (!op_.k_groups.is_padded) return;
    const int block = tile.batch_coord.index[kPlaceAxis] = KGroups::first_block(group, begin);
    tile.range.first = block * kScaleBlockK;
    if (op_.a.values.type == DType::kFp32) tile.range = {2 * tile.range.first, int(tf32x3::words_in(tile.range.size))};
  }

  // Finds the group that holds `cluster_tile`, and makes `cluster_tile` relative to that group's first tile. The rows
  // after the last group count as one more group.
  __device__ __forceinline__ bool find_group(int& cluster_tile, int& group, int& row, int& row_end) {
    for (; first_group_ <= op_.groups.count; first_group_ += 32) {
      const auto [start, end] = bounds_by_lane(op_.groups, op_.m, first_group_, first_row_);
      const int cluster_tiles = order_.cluster_tiles_m(end - start) * order_.cluster_tiles_n * op_.batch[kSplitAxis];
      int tiles_end = first_cluster_tile_ + warp_scan(cluster_tiles, [](int a, int b) { return a + b; });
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
