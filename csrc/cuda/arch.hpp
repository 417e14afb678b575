// What each family of GPUs offers to the code that is built for it. Host code asks this table for a feature, and never
// compares compute capabilities. Python reads the same table. This header needs no CUDA toolkit.
#pragma once

namespace mixprec::cuda {

struct ArchSpec {
  const char* name;
  int code;  // The compute capability that its kernels are written for.
  bool has_fp8_mma = false;
  bool has_tma = false;  // TMA also rounds float32 to tf32 as it loads.
  bool has_clusters = false;
  bool has_pdl = false;         // Programmatic dependent launch.
  bool is_portable = false;     // Whether later GPUs can run its code. Code for an "a" target, such as sm_90a, is not.
  const char* gemm_family;      // The folder of cuda/gemm that holds its GEMM kernels.
  const char* mma_instruction;  // The tensor-core instruction that those kernels use.
};

inline constexpr ArchSpec kAmpere{
    .name = "ampere",
    .code = 80,
    .is_portable = true,
    .gemm_family = "sm80",
    .mma_instruction = "mma.sync",
};
inline constexpr ArchSpec kAda{
    .name = "ada",
    .code = 89,
    .has_fp8_mma = true,
    .is_portable = true,
    .gemm_family = "sm80",
    .mma_instruction = "mma.sync",
};
inline constexpr ArchSpec kHopper{
    .name = "hopper",
    .code = 90,
    .has_fp8_mma = true,
    .has_tma = true,
    .has_clusters = true,
    .has_pdl = true,
    .gemm_family = "sm90",
    .mma_instruction = "wgmma",
};

// Oldest first.
inline constexpr const ArchSpec* kArchSpecs[] = {&kAmpere, &kAda, &kHopper};

// The newest family whose code a GPU can run. Hopper's code is not portable, so later GPUs run Ada's. A GPU that is too
// old for every family gets the oldest, which the caller can detect by `capability < code`.
constexpr const ArchSpec& arch_of(int capability) {
  const ArchSpec* newest = kArchSpecs[0];
  for (const ArchSpec* arch : kArchSpecs)
    if (arch->code == capability || (arch->is_portable && arch->code < capability)) newest = arch;
  return *newest;
}

}  // namespace mixprec::cuda
