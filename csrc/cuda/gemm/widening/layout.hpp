// The tiles of the widening kernels, their shared memory (smem), and their arguments.
#pragma once

#include <cuda.h>

#include "cuda/gemm/raster_order.hpp"
#include "cuda/gemm/widening/widening.hpp"
#include "cuda/runtime/context.hpp"

namespace mixprec::cuda::gemm::widening {

// A CTA has one team of consumer warps, or two that take the stages in turn as a relay.
constexpr int kConsumerWarps = 4, kProducerWarps = 4;
constexpr int kTileN = 16 * kConsumerWarps;  // The rows of weights in a tile.
constexpr int kMinTileM = 8, kMaxTileM = 64, kMaxRelayTileM = 16;
constexpr int kStageRowBytes = 128, kMaxStages = 32;

// One MMA sums a step of K. The mainloop reads smem for a pair of steps at a time, and one pair is the shortest run of
// K that may have a float32 scale of its own.
constexpr int kStepK = 16, kPairK = 2 * kStepK;

// Hopper's tensor cores add all 16 products of a step at once, so their order is free, and a lane takes four
// neighbouring values of both operands. Ampere's and Ada's add 8 and then 8 more, so there each value must keep its
// usual place.
#if __CUDA_ARCH__ == 900
constexpr bool kSumsWholeSteps = true;
#else
constexpr bool kSumsWholeSteps = false;
#endif

// Smem begins with the barriers, the table of scales, and a buffer for the accumulators of each 16 rows of weights.
// The stages follow.
constexpr int kFullBarriers = 0, kEmptyBarriers = 8 * kMaxStages, kScaleTable = 16 * kMaxStages;
constexpr int kBuffers = kScaleTable + 4 * 256, kBufferBytes = 4 * 16 * kMaxRelayTileM, kFirstStage = 6 * 1024;
static_assert(kBuffers + kConsumerWarps * kBufferBytes <= kFirstStage);

// The named barriers: one for the table of scales, and one for each consumer warp of a relay.
constexpr int kScaleTableBarrier = 1, kRelayBarriers = 2;

// A stage holds swizzled codes, then rows of activations, then slots of scales.
struct Tile {
  CodeType code;
  int m;
  int teams;

  // 8-bit codes arrive so slowly that one team keeps up.
  MIXPREC_INLINE constexpr bool can_relay() const { return bits_of(code) == 4 && m <= kMaxRelayTileM; }
  MIXPREC_INLINE constexpr int threads() const { return 32 * (teams * kConsumerWarps + kProducerWarps); }

  MIXPREC_INLINE constexpr int stage_k() const { return kStageRowBytes * 8 / bits_of(code); }
  MIXPREC_INLINE constexpr int pairs() const { return stage_k() / kPairK; }

  MIXPREC_INLINE constexpr int activations_offset() const { return kTileN * kStageRowBytes; }
  // The padding puts the rows that are read together in different banks: 32 bytes of four, or 16 bytes of eight.
  MIXPREC_INLINE constexpr int activations_pitch() const { return 2 * stage_k() + (kSumsWholeSteps ? 32 : 16); }

  // A slot has an entry for rows r and r + 8 of each warp. For e2m1 the entry holds both steps of a pair.
  MIXPREC_INLINE constexpr int scales_offset() const { return activations_offset() + m * (2 * stage_k() + 32); }
  MIXPREC_INLINE constexpr int entry_bytes() const { return code == CodeType::kE2m1 ? 16 : 8; }
  MIXPREC_INLINE constexpr int slot_bytes() const { return kTileN / 2 * entry_bytes(); }

  MIXPREC_INLINE constexpr int stage_bytes() const {
    return (scales_offset() + pairs() * slot_bytes() + 1023) / 1024 * 1024;
  }
};

struct Arguments {
  CUtensorMap codes;  // Set if `uses_tma` is.
  MatmulOp op;
  RasterOrder order;
  Weights weights;
  ScaleType scale_type;
  int slot_shift;  // A slot of scales serves 2^slot_shift pairs of steps.
  int stages;
  bool uses_tma;
};

// Launches the kernel for activations of type kType. Each type has a source file, so that they compile side by side.
template <DType kType>
void launch_kernel(const Arguments& arguments, Tile tile, const Context& context, Stream stream);

// CUDA keeps 1 KiB of an SM's smem for each CTA.
inline int smem_bytes_per_cta(int device, int ctas_per_sm) {
  return device_info(device).shared_bytes_per_sm / ctas_per_sm - 1024;
}

}  // namespace mixprec::cuda::gemm::widening
