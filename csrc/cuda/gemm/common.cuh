// Device helpers that the GEMM kernels of every family use: smem layouts, mainloop dispatch, and loads of scales and
// bias.
#pragma once

#include "cuda/common/convert.cuh"
#include "cuda/common/vec.cuh"
#include "cuda/gemm/configs.hpp"
#include "cuda/gemm/raster_order.hpp"
#include "cuda/ptx/shared.cuh"

namespace mixprec::cuda::gemm {

using ptx::SmemAddress;

// A tile in smem, in TMA's swizzled layout. The tile is cut into boxes that lie one after another; each box has
// kSmemRows rows and is at most 128 bytes wide. The 16-byte units of each row are permuted, so that reading the same
// unit of eight rows touches every bank once.
template <int kSmemRows, int kSmemRowBytes>
struct Swizzled {
  static constexpr int kWidth = min(kSmemRowBytes, 128), kBoxes = kSmemRowBytes / kWidth,
                       kBoxBytes = kSmemRows * kWidth;

  __device__ __forceinline__ static uint32_t offset(uint32_t smem_row, uint32_t byte) {
    const uint32_t plain = smem_row * kWidth + byte % kWidth;
    return byte / kWidth * kBoxBytes + (plain ^ plain / 128 % (kWidth / 16) * 16);
  }

  // Moves a swizzled offset by whole rows and bytes without swizzling it again. `smem_rows` must be a multiple of 8,
  // and `bytes` must have no bit in common with the byte position that `offset` was made from.
  __device__ __forceinline__ static uint32_t moved(uint32_t offset, int smem_rows, int bytes) {
    return (offset ^ bytes % kWidth) + bytes / kWidth * kBoxBytes + smem_rows * kWidth;
  }
};

// The layout of one operand in one stage. A K-major operand has one smem row for each row of the matrix. A transposed
// (MN-major) operand, whose elements are always 16 bits wide, has one smem row for each k.
template <int kRows, int kTileKBytes, bool kTransposed>
using StageLayout = Swizzled<kTransposed ? kTileKBytes / 2 : kRows, kTransposed ? 2 * kRows : kTileKBytes>;

template <auto kConfig, bool kHasFp8Mma, int kIndex, class Body>
__device__ __forceinline__ void visit_instruction_from(int index, Body& body) {
  if constexpr (kIndex == kInstructionCount) {
    __builtin_unreachable();
  } else {
    constexpr Instruction kInstruction = kInstructions[kIndex];
    if constexpr (kConfig.has_mainloop_for(kInstruction, kHasFp8Mma))
      if (index == kIndex) return body.template operator()<kInstruction>();
    visit_instruction_from<kConfig, kHasFp8Mma, kIndex + 1>(index, body);
  }
}

// Calls body.template operator()<kInstructions[index]>(). The kernel must have a mainloop for that instruction.
template <auto kConfig, bool kHasFp8Mma, class Body>
__device__ __forceinline__ void visit_instruction(int index, Body body) {
  visit_instruction_from<kConfig, kHasFp8Mma, 0>(index, body);
}

// A block-scaled mainloop always loads scales. It loads this one if the operand has no scales or the tile's K is empty.
__device__ const float kUnitScale = 1;

// The address of the scale for `row` at the start of the tile's K range. A row past the edge uses the last row's scale.
__device__ __forceinline__ const char* first_scale(const Operand& operand, const WorkTile& tile, int row, int rows) {
  if (!operand.scales.data || !tile.range.size) return reinterpret_cast<const char*>(&kUnitScale);
  return operand.scale_address(tile.batch_coord, unsigned(min(row, rows - 1)), tile.range.first);
}

// Loads the scales of kCount rows that are `step` apart, for an operand whose scales are constant along K. A row past
// the edge uses the last row's scale.
template <int kCount>
__device__ __forceinline__ void load_scales(float (&values)[kCount], const Operand& operand,
                                            const BatchCoord& batch_coord, int row, int step, int rows) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = operand.scale(batch_coord, unsigned(min(row + i * step, rows - 1)));
}

template <int kCount>
__device__ __forceinline__ void load_bias(float (&values)[kCount], const MatmulOp& op, const BatchCoord& batch_coord,
                                          int column, int step) {
  visit_wide(op.bias.type, [&]<DType kType>() {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = Vec<kType, 1>::load(op.bias.address(batch_coord, 0, min<int>(column + i * step, op.n - 1)), 0)[0];
  });
}

}  // namespace mixprec::cuda::gemm
