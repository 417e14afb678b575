// The planner's rules for the mma.sync kernels. sm90/heuristics.hpp explains each member.
#pragma once

#include <string_view>

#include "cuda/arch.hpp"
#include "cuda/gemm/cost_model.hpp"
#include "cuda/gemm/raster_order.hpp"
#include "cuda/gemm/sm80/configs.hpp"

namespace mixprec::cuda::gemm::sm80 {

struct Family {
  using Config = sm80::Config;

  static constexpr std::string_view kName = "sm80";
  static constexpr auto& kKernels = kConfigs;
  static constexpr Cluster kClusters[] = {{1, 1}};

  // Only data-centre GPUs such as the A100 have exactly Ampere's capability. Every other GPU is taken for an RTX 4090.
  static constexpr Rates rates(int capability) {
    constexpr Rates kA100{2048, 28, 12, 164 * 1024}, kRtx4090{1024, 16, 4, 100 * 1024};
    return capability == kAmpere.code ? kA100 : kRtx4090;
  }

  static constexpr bool supports_long_partials(const Config&) { return true; }

  // The kernel is not persistent, so it has no waves of its own.
  static constexpr bool can_balance(const Config&) { return false; }
  static constexpr bool defers_stores(const Config&) { return false; }

  // Each row of warps reads all of B.
  static constexpr int b_reads(const Config& config) { return config.atoms_m; }

  // Other warps hide the time that one warp spends promoting, but all of them wait at each stage's barrier.
  static constexpr double serial_clocks(const Config& config, double) {
    constexpr double kBarrierClocks = 40;
    return kBarrierClocks * kStepBytes / config.tile_k_bytes;
  }

  // The number of stages is compiled into the kernel.
  static constexpr int min_stages(const Config& config) { return config.stages; }
  static constexpr int stages_for(const Config& config, const Problem&, double) { return config.stages; }
};

}  // namespace mixprec::cuda::gemm::sm80
