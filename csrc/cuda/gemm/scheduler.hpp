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
struct alignas(16) Tile {
  int row, row_end;  // Rows from `row_end` on belong to another group, or to nothing.
  int column;
  int k, depth;  // The stretch of K to sum. It is empty in the rows after the last group.
  BatchCoord place;

  MIXPREC_INLINE static Tile none() { return {0, 0, 0, 0, -1}; }
  MIXPREC_INLINE bool exists() const { return depth >= 0; }
};

// Patches go down bands a few columns wide, so that those in flight at once form a rough square and
// reuse each other's operands in L2. Every other band runs upward, and starts on the rows of A that
// the last one left there. One matrix or group is finished before the next begins.
struct TileOrder {
  int tile_m, tile_n;
  Cluster cluster;
  int patches_n, band_width;
  int patches;  // With groups, the most that there can be.

  MIXPREC_INLINE unsigned patches_down(unsigned rows) const {
    return (rows + tile_m * cluster.m - 1) / (tile_m * cluster.m);
  }

  // Among the patches that cover rows [row, row_end) of every matrix. `rank` is the block's in its cluster.
  MIXPREC_INLINE Tile tile(const MatmulOp& op, int row, int row_end, unsigned patch, int rank) const {
    const unsigned patches_m = patches_down(row_end - row), matrix = patch / (patches_m * patches_n);
    patch -= matrix * patches_m * patches_n;
    const unsigned band = patch / (band_width * patches_m), within = patch - band * band_width * patches_m;
    const unsigned width = min<int>(band_width, patches_n - band * band_width);
    const int down = within / width, across = within % width;
    const int m = band % 2 ? patches_m - 1 - down : down, n = band * band_width + across;
    const BatchCoord place = matrix ? op.place(matrix) : BatchCoord{};
    const int k = place.index[kSplitAxis] * op.k_per_split;
    return {row + (m * cluster.m + (cluster.m > 1 ? rank : 0)) * tile_m, row_end,
            (n * cluster.n + (cluster.n > 1 ? rank : 0)) * tile_n,       k,
            int(op.k_per_split ? min(op.k_per_split, op.k - k) : op.k),  place};
  }
};

}  // namespace mixprec::cuda::gemm
