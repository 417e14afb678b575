// The planner's rules for the wgmma kernels.
#pragma once

#include <string_view>

#include "cuda/gemm/cost_model.hpp"
#include "cuda/gemm/raster_order.hpp"
#include "cuda/gemm/sm90/configs.hpp"

namespace mixprec::cuda::gemm::sm90 {

struct Family {
  using Config = sm90::Config;

  static constexpr std::string_view kName = "sm90";
  static constexpr auto& kKernels = kConfigs;
  // The cluster shapes that every kernel can run in.
  static constexpr Cluster kClusters[] = {{1, 1}, {2, 1}, {1, 2}};

  // The rates to assume for a GPU of this compute capability. These are fitted to an H100's times.
  static constexpr Rates rates(int) {
    return {.tensor = 4096,
            .l2_bytes = 50,
            .memory_bytes = 11,
            .smem_capacity = 228 * 1024,
            .fetch_bytes = 52,
            .epilogue_bytes = 16,
            .load_latency = 2100,
            .l2_weight = 0.19,
            .memory_weight = 0.28};
  }

  // Whether a partial sum can span several stages. Subtiles take turns with one set of registers for partial sums, so a
  // consumer with two subtiles cannot keep a partial sum from one stage to the next.
  static constexpr bool supports_long_partials(const Config& config) { return config.subtiles() < 2; }

  // Whether the kernel can balance its last wave.
  static constexpr bool can_balance(const Config& config) { return config.can_balance(); }

  // Whether a 16-bit output is stored during the next tile's mainloop.
  static constexpr bool defers_stores(const Config& config) { return config.defers_stores(); }

  // How many times a stage's B is read from smem. Each wgmma reads all of B for its 64 rows.
  static constexpr int b_reads(const Config& config) { return config.tile_m / kSubtileRows; }

  // The clocks that one warp or warpgroup needs for a step of K, if its work cannot overlap its own MMAs. A consumer
  // that promotes waits for its wgmmas, and only then adds the partial sums.
  static constexpr double serial_clocks(const Config& config, double tensor_clocks) {
    constexpr double kDrainClocks = 120;  // The latency of waiting for a wgmma.
    if (config.accum_mode == AccumMode::kChained) return 0;
    const double additions = (config.accum_mode == AccumMode::kBlockScaled1D1D ? 4.1 : 0.5) * config.tile_n;
    return tensor_clocks / config.atoms_m + config.subtiles() * (kDrainClocks / config.stages_in_flight() + additions);
  }

  // The fewest stages that the kernel can run with.
  static constexpr int min_stages(const Config&) { return 2; }

  // The stages to use when each SM computes several tiles. The kernel gives up one stage if the smem that this frees
  // spares the consumers from waiting for their stores, and the wait would cost more than the lost stage.
  static constexpr int stages_for(const Config& config, const Problem& problem, double mainloop_clocks) {
    constexpr double kStoreBytes = 16;    // What one SM writes in a clock when all SMs are writing.
    constexpr double kStageWorth = 0.02;  // The fraction by which losing one stage lengthens the mainloop.
    const int fewer = config.stages - 1;
    if (config.ping_pong || config.defers_stores() || !problem.aligned) return config.stages;
    if (fewer < (problem.has_c ? 4 : 3) || waiting_boxes(config, problem.output, fewer)) return config.stages;
    const int waiting_bytes = config.consumers() * waiting_boxes(config, problem.output, config.stages) * kBoxBytes;
    return waiting_bytes / kStoreBytes > kStageWorth * mainloop_clocks ? fewer : config.stages;
  }
};

}  // namespace mixprec::cuda::gemm::sm90
