// The order in which a grid visits the output tiles. The host and the device share this code.
#pragma once

#include "ops/params/matmul.hpp"

namespace mixprec::cuda::gemm {

// The shape of a cluster, in CTAs. Its CTAs compute neighbouring tiles, which together form a cluster tile. Neighbours
// along M share their tile of B, and neighbours along N share their tile of A.
struct Cluster {
  int m = 1, n = 1;
  MIXPREC_INLINE constexpr int size() const { return m * n; }
  constexpr bool operator==(const Cluster&) const = default;
};

// The elements of K to sum. The range is empty for the rows after the last group, and for an empty group of K.
struct KRange {
  int first, size;
};

// One CTA's unit of work. At a ragged edge a tile may lie outside the output. Its CTA still runs the mainloop, because
// the other CTA of the cluster needs its multicast loads.
struct alignas(16) WorkTile {
  int row, row_end;  // Rows from `row_end` on belong to another group, or lie outside the output.
  KRange range;
  int column;
  BatchCoord batch_coord;

  MIXPREC_INLINE static WorkTile invalid() { return {0, 0, {0, -1}}; }
  MIXPREC_INLINE bool is_valid() const { return range.size >= 0; }
};

// The output is cut along N into raster groups that are `raster_width` cluster tiles wide (CUTLASS's swizzle), and the
// grid works through one raster group at a time. The tiles in flight then form a rough square, and reuse each other's
// operands in L2. Odd raster groups run from the bottom up, to start on the rows of A that the previous one left in L2.
// Each matrix of a batch, or group of a grouped GEMM, is finished before the next begins.
struct RasterOrder {
  int tile_m, tile_n;
  Cluster cluster;
  int cluster_tiles_n, raster_width;
  int cluster_tiles;  // For a grouped GEMM this is an upper bound, since only the device knows the groups' sizes.

  MIXPREC_INLINE unsigned cluster_tiles_m(unsigned rows) const {
    return (rows + tile_m * cluster.m - 1) / (tile_m * cluster.m);
  }

  // The tile that CTA `rank` of a cluster computes. `cluster_tile` counts among the cluster tiles that cover rows [row,
  // row_end) of every matrix in the batch.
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
    return {row + (m * cluster.m + (cluster.m > 1 ? rank : 0)) * tile_m,
            row_end,
            {k, int(op.k_per_split ? min(op.k_per_split, op.k - k) : op.k)},
            (n * cluster.n + (cluster.n > 1 ? rank : 0)) * tile_n,
            batch_coord};
  }
};

}  // namespace mixprec::cuda::gemm
