// The order in which a grid visits the output's tiles.
#pragma once

#include "ops/params/matmul.hpp"

namespace mixprec::cuda::gemm {

// The blocks of a cluster take neighbouring tiles, a patch: along M they share B, along N they share A.
struct Cluster {
  int m = 1, n = 1;
  MIXPREC_INLINE constexpr int size() const { return m * n; }
  constexpr bool operator==(const Cluster&) const = default;
};

// At a ragged edge a tile may lie outside the output; its block still keeps step with its partner.
struct alignas(16) WorkTile {
  int row, row_end;  // Rows from `row_end` on belong to another group, or to nothing.
  int column;
  int k, k_size;  // The stretch of K to sum. It is empty in the rows after the last group.
  BatchCoord batch_coord;

  MIXPREC_INLINE static WorkTile invalid() { return {0, 0, 0, 0, -1}; }
  MIXPREC_INLINE bool is_valid() const { return k_size >= 0; }
};

// Patches go down bands a few columns wide, so that those in flight at once form a rough square and
// reuse each other's operands in L2. Every other band runs upward, and starts on the rows of A that
// the last one left there. One matrix or group is finished before the next begins.
struct RasterOrder {
  int tile_m, tile_n;
  Cluster cluster;
  int cluster_tiles_n, raster_width;
  int cluster_tiles;  // With groups, the most that there can be.

  MIXPREC_INLINE unsigned cluster_tiles_m(unsigned rows) const {
    return (rows + tile_m * cluster.m - 1) / (tile_m * cluster.m);
  }

  // Among the patches that cover rows [row, row_end) of every matrix. `rank` is the block's in its cluster.
  MIXPREC_INLINE WorkTile tile(const MatmulOp& op, int row, int row_end, unsigned cluster_tile, int rank) const {
    const unsigned tiles_m = cluster_tiles_m(row_end - row), matrix = cluster_tile / (tiles_m * cluster_tiles_n);
    cluster_tile -= matrix * tiles_m * cluster_tiles_n;
    const unsigned raster_group = cluster_tile / (raster_width * tiles_m),
                   within = cluster_tile - raster_group * raster_width * tiles_m;
    const unsigned width = min<int>(raster_width, cluster_tiles_n - raster_group * raster_width);
    const int group_m = within / width, group_n = within % width;
    const int m = raster_group % 2 ? tiles_m - 1 - group_m : group_m, n = raster_group * raster_width + group_n;
    const BatchCoord batch_coord = matrix ? op.batch_coord(matrix) : BatchCoord{};
    const int k = batch_coord.index[kSplitAxis] * op.k_per_split;
    return {row + (m * cluster.m + (cluster.m > 1 ? rank : 0)) * tile_m, row_end,
            (n * cluster.n + (cluster.n > 1 ? rank : 0)) * tile_n,       k,
            int(op.k_per_split ? min(op.k_per_split, op.k - k) : op.k),  batch_coord};
  }
};

}  // namespace mixprec::cuda::gemm
