// What each family of GPUs offers to the code that is built for it. This header needs no CUDA toolkit.
#pragma once

namespace mixprec::cuda {

struct ArchSpec {
  const char* name;
  int code;  // The compute capability that its kernels are written for.
  bool has_fp8_mma;
  bool has_tma;  // TMA also rounds float32 to tf32 as it loads.
};

inline constexpr ArchSpec kAmpere{"ampere", 80, false, false};
inline constexpr ArchSpec kAda{"ada", 89, true, false};
inline constexpr ArchSpec kHopper{"hopper", 90, true, true};

// Hopper's instructions exist on Hopper alone, so later GPUs run Ada's kernels.
constexpr const ArchSpec& arch_of(int capability) {
  return capability == kHopper.code ? kHopper : capability >= kAda.code ? kAda : kAmpere;
}

}  // namespace mixprec::cuda
