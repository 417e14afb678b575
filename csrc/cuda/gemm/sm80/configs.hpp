// The mma.sync kernels that are built for every GPU but Hopper, and the sizes that follow from each one's config.
#pragma once

#include "cuda/gemm/configs.hpp"

namespace mixprec::cuda::gemm::sm80 {

constexpr int kScaleSlots = 8;  // The smem slots for block scales. There must be more of them than stages.
// All that a CTA can have on sm_86 and sm_89, and on an A100.
constexpr int kMaxSmemBytes = 99 * 1024, kMaxA100SmemBytes = 163 * 1024;

struct Config : KernelConfig {
  constexpr int tiles_in_flight() const { return 1; }
  constexpr int threads() const { return 32 * atoms_m * atoms_n; }
  constexpr int loops_per_instruction() const { return 1; }
  constexpr const char* name_suffix() const { return needs_a100() ? "-deep" : ""; }
  constexpr int smem_bytes() const { return stages * operand_bytes() + kScaleSlots * scale_bytes(); }
  constexpr bool needs_a100() const { return smem_bytes() > kMaxSmemBytes; }

  // No GPU that runs the code with fp8 MMAs has an A100's smem.
  constexpr bool has_mainloop_for(Instruction instruction, bool has_fp8_mma) const {
    return !(needs_a100() && has_fp8_mma) && KernelConfig::has_mainloop_for(instruction, has_fp8_mma);
  }
};

constexpr Config make_config(AccumMode mode, int tile_m, int tile_n, int warps_m, int warps_n, int tile_k_bytes,
                             int stages) {
  return {{mode, tile_m, tile_n, tile_k_bytes, stages, warps_m, warps_n}};
}

// clang-format off
inline constexpr Config kConfigs[] = {
    make_config(AccumMode::kChained,         128, 256, 2, 4,  64, 4),
    make_config(AccumMode::kChained,         128, 256, 2, 4, 128, 3),
    make_config(AccumMode::kChained,         128, 128, 2, 2,  64, 3),
    make_config(AccumMode::kChained,          64, 128, 2, 2,  64, 4),
    make_config(AccumMode::kChained,          64,  32, 2, 2, 128, 4),
    make_config(AccumMode::kChained,          16,  32, 1, 2, 128, 7),
    make_config(AccumMode::kPromoted,        128, 128, 2, 4,  64, 5),
    make_config(AccumMode::kPromoted,         64, 128, 2, 4,  64, 5),
    make_config(AccumMode::kPromoted,         64,  64, 2, 2,  64, 5),
    make_config(AccumMode::kPromoted,         16,  32, 1, 2, 128, 7),
    make_config(AccumMode::kBlockScaled1D1D, 128, 128, 2, 4,  64, 5),
    make_config(AccumMode::kBlockScaled1D1D,  64, 128, 2, 4,  64, 5),
    make_config(AccumMode::kBlockScaled1D1D,  64,  64, 2, 2,  64, 5),
    make_config(AccumMode::kBlockScaled1D1D,  16,  32, 1, 2, 128, 7),
    make_config(AccumMode::kTf32x3,          128,  64, 4, 2, 128, 4),
    make_config(AccumMode::kTf32x3,           64,  32, 2, 2, 128, 4),
};
// clang-format on

}  // namespace mixprec::cuda::gemm::sm80
