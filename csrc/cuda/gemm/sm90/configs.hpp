// The wgmma kernels that are built for Hopper, and the sizes that follow from each one's config.
#pragma once

#include "cuda/gemm/configs.hpp"

namespace mixprec::cuda::gemm::sm90 {

constexpr int kSubtileRows = 64;               // The M of one wgmma.
constexpr int kBoxBytes = kSubtileRows * 128;  // The size of a store buffer, which holds one TMA box of the output.
constexpr int kTileQueueSlots = 4, kWorkTileBytes = 32;
constexpr int kBarrierPairBytes = 16;  // A pipeline slot's full and empty mbarriers.
constexpr int kMaxSmemBytes = 227 * 1024;

struct Config : KernelConfig {
  bool ping_pong;     // Whether two consumer warpgroups take alternate tiles, instead of sharing each tile.
  int store_buffers;  // The smem buffers through which each consumer warpgroup stores the output.

  constexpr const char* name_suffix() const { return ping_pong ? "-ping-pong" : ""; }
  // Whether there are registers to hold a tile's 16-bit output while the next tile's mainloop starts.
  constexpr bool defers_stores() const {
    return accum_mode == AccumMode::kChained && !ping_pong && tile_m * tile_n == 128 * 256;
  }
  // The small tiles are for products that have only one wave. A cut must not fall inside a partial sum.
  constexpr bool can_balance() const { return tile_m * tile_n >= 128 * 128 && !is_tf32x3(); }
  // Whether a consumer tests the next stage's barrier before it promotes. On an H100 that gains 2 to 3%, but it loses
  // 1% where the loop also branches on the length of its partial sums.
  constexpr bool polls_early() const { return consumers() > 1 && (subtiles() > 1 || scales_along_k()); }
  // A chained mainloop normally holds a stage until it has issued the next one's wgmmas. With three stages that would
  // leave TMA only one to fill, and the other consumer keeps the tensor cores busy while this one waits.
  constexpr bool can_release_early() const { return atoms_m > 1 && tile_m * tile_n >= 128 * 256; }
  constexpr bool releases_early(int stages_in_use) const { return can_release_early() && stages_in_use <= 3; }
  constexpr int tiles_in_flight() const { return ping_pong ? 2 : 1; }
  constexpr int consumers() const { return atoms_m * tiles_in_flight(); }
  constexpr int threads() const { return 128 * (1 + consumers()); }
  // The m64 subtiles that each consumer warpgroup computes.
  constexpr int subtiles() const { return tile_m / atoms_m / kSubtileRows; }
  // The stages whose wgmmas a consumer issues before it waits to promote the first. Only a lone consumer needs several.
  constexpr int stages_in_flight() const {
    return accum_mode != AccumMode::kChained && !is_tf32x3() && consumers() == 1 ? min(4, 128 / tile_n) : 1;
  }
  // A mainloop that takes several stages at a time is followed by a second loop, for the stages left over.
  constexpr int loops_per_instruction() const { return stages_in_flight() > 1 ? 2 : 1; }

  // The parts of smem, which SmemLayout arranges. The vectors are the constant scales of A and B, and the bias.
  constexpr int vector_bytes() const { return 4 * (tile_m + 2 * tile_n); }
  constexpr int unswizzled_bytes() const {
    const int barriers = (stages + kTileQueueSlots + tiles_in_flight() + 1) * kBarrierPairBytes;
    const int tile_queue = kTileQueueSlots * kWorkTileBytes;
    return round_up(stages * scale_bytes() + tiles_in_flight() * vector_bytes() + tile_queue + barriers, 1024);
  }
  constexpr int store_bytes() const { return consumers() * store_buffers * kBoxBytes; }
  constexpr int smem_bytes() const { return unswizzled_bytes() + stages * operand_bytes() + store_bytes(); }
};

// The width of one TMA box of the output or of C.
constexpr int output_box_bytes(const Config& config, DType type) { return min(128, config.tile_n * size_of(type)); }

// The number of such boxes along a tile's N.
constexpr int boxes_n(const Config& config, DType type) {
  return config.tile_n * size_of(type) / output_box_bytes(config, type);
}

// How many of a consumer's output boxes must wait for an earlier box to leave its store buffer. None must wait if the
// kernel runs with so few `stages` that the spare smem holds a buffer for every box.
constexpr int waiting_boxes(const Config& config, DType type, int stages) {
  const int extra = config.subtiles() * boxes_n(config, type) - config.store_buffers;
  return config.consumers() * extra * kBoxBytes <= (config.stages - stages) * config.operand_bytes() ? 0 : extra;
}

constexpr bool kPingPong = true;

// The kernel gets as many stages as fit in smem, up to 20.
constexpr Config make_config(AccumMode mode, int tile_m, int tile_n, int store_buffers = 2, bool ping_pong = false) {
  const int atoms_m = tile_m > kSubtileRows && !ping_pong ? 2 : 1;
  Config config{{mode, tile_m, tile_n, 128, 20, atoms_m, 1}, ping_pong, store_buffers};
  while (config.smem_bytes() > kMaxSmemBytes) --config.stages;
  return config;
}

// Promotion needs registers for a subtile's partial sums beside the accumulators. Its largest tile is therefore tall
// (two subtiles, which share those registers) instead of wide. 3xTF32 has two partial sums, and so a smaller tile.
// clang-format off
inline constexpr Config kConfigs[] = {
    make_config(AccumMode::kChained,         128, 256),
    make_config(AccumMode::kChained,         256, 192, 3),
    make_config(AccumMode::kChained,         128, 192, 3, kPingPong),
    make_config(AccumMode::kChained,         128, 128, 3, kPingPong),
    make_config(AccumMode::kChained,         128, 128),
    make_config(AccumMode::kChained,         128,  64),
    make_config(AccumMode::kChained,          64,  64),
    make_config(AccumMode::kChained,          64,  32),
    make_config(AccumMode::kChained,          64,  16),
    make_config(AccumMode::kPromoted,        256, 128),
    make_config(AccumMode::kPromoted,        128, 192, 3),
    make_config(AccumMode::kPromoted,        128, 128),
    make_config(AccumMode::kPromoted,        128,  64),
    make_config(AccumMode::kPromoted,         64,  64),
    make_config(AccumMode::kPromoted,         64,  32),
    make_config(AccumMode::kPromoted,         64,  16),
    make_config(AccumMode::kBlockScaled1D2D, 256, 128, 4),
    make_config(AccumMode::kBlockScaled1D2D, 128, 192, 3),
    make_config(AccumMode::kBlockScaled1D2D, 128, 128, 3),
    make_config(AccumMode::kBlockScaled1D2D, 128,  64),
    make_config(AccumMode::kBlockScaled1D1D, 256, 128, 4),
    make_config(AccumMode::kBlockScaled1D1D, 128, 128, 3),
    make_config(AccumMode::kBlockScaled1D1D, 128,  64),
    make_config(AccumMode::kBlockScaled1D1D,  64,  64),
    make_config(AccumMode::kBlockScaled1D1D,  64,  32),
    make_config(AccumMode::kBlockScaled1D1D,  64,  16),
    make_config(AccumMode::kTf32x3,          128, 128),
    make_config(AccumMode::kTf32x3,           64,  64),
};
// clang-format on

}  // namespace mixprec::cuda::gemm::sm90
