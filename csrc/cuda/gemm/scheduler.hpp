// The order in which a persistent grid visits the output's tiles.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec::cuda::gemm {

// The blocks of a cluster take neighbouring tiles: along M they share B, along N they share A.
struct Cluster {
  int m = 1, n = 1;
  MIXPREC_INLINE constexpr int size() const { return m * n; }
};

struct TileIndex {
  int m, n;
};

// Counts in patches, a cluster's tiles each. Patches go down bands a few columns wide, so that those
// in flight at once form a rough square and reuse each other's operands in L2. Every other band runs
// upward, and starts on the rows of A that the last one left there.
struct TileOrder {
  Cluster cluster;
  int patches_m, patches_n;
  int band_width;

  MIXPREC_INLINE int patches() const { return patches_m * patches_n; }

  // At a ragged edge the tile may lie outside the output; its block still keeps step with its partner.
  MIXPREC_INLINE TileIndex tile(int patch, int rank) const {
    const unsigned band = unsigned(patch) / (band_width * patches_m), within = patch - band * band_width * patches_m;
    const unsigned width = lesser<int>(band_width, patches_n - band * band_width);
    const int down = within / width, across = within % width;
    const int m = band % 2 ? patches_m - 1 - down : down, n = band * band_width + across;
    return {m * cluster.m + (cluster.m > 1 ? rank : 0), n * cluster.n + (cluster.n > 1 ? rank : 0)};
  }
};

}  // namespace mixprec::cuda::gemm
