// Balances the last wave of a persistent GEMM without changing the order of any sum. The host and the device share it.
//
// The tiles of the last two waves are laid end to end, and cut into one run of stages for each cluster. A cut that
// falls inside a tile makes two pieces. The cluster before the cut computes the start of that tile first, and suspends
// it: it stores its float32 accumulators. The cluster after the cut resumes from those, as the last thing that it does.
// Stream-K cuts in the same places, but adds two separate sums, which gives other bits.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec::cuda::gemm {

// Some consecutive stages of one cluster tile.
struct Piece {
  int cluster_tile, first_stage, stages;
};

struct BalancedWave {
  int whole_tiles;  // The cluster tiles before the last two waves.
  int tile_stages;  // The stages of one tile, or 0 if the wave is not balanced.
  int run_stages;   // The stages of one run. It is at least tile_stages, so no tile is cut twice.
  int longer_runs;  // The first runs take one more stage each.

  static constexpr int64_t kMostTileStages = 1 << 20;  // This keeps the stages of two waves within an int.

  static constexpr bool is_possible(int64_t cluster_tiles, int64_t clusters, int64_t tile_stages) {
    return cluster_tiles > clusters && cluster_tiles % clusters && tile_stages > 1 && tile_stages <= kMostTileStages;
  }

  static constexpr BalancedWave none(int cluster_tiles) { return {cluster_tiles}; }

  static constexpr BalancedWave of(int cluster_tiles, int clusters, int64_t tile_stages) {
    if (!is_possible(cluster_tiles, clusters, tile_stages)) return none(cluster_tiles);
    const int cut_tiles = clusters + cluster_tiles % clusters, stages = cut_tiles * tile_stages;
    return {cluster_tiles - cut_tiles, int(tile_stages), stages / clusters, stages % clusters};
  }

  // The stage at which a cluster's run starts, and the previous cluster's ends.
  MIXPREC_INLINE int run_start(int cluster) const { return cluster * run_stages + min(cluster, longer_runs); }

  MIXPREC_INLINE bool cuts_tile_before(int cluster) const { return unsigned(run_start(cluster)) % tile_stages; }

  // The last piece of the stages from `start` to `end`.
  MIXPREC_INLINE Piece last_piece(int start, int end) const {
    const int tile = unsigned(end - 1) / tile_stages, first = max(start, tile * tile_stages);
    return {whole_tiles + tile, first - tile * tile_stages, end - first};
  }
};

}  // namespace mixprec::cuda::gemm
