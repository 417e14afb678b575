// What the kernels of both families use.
#pragma once

#include "cuda/common/convert.cuh"
#include "cuda/common/vec.cuh"
#include "cuda/gemm/configs.hpp"
#include "cuda/gemm/raster_order.hpp"
#include "cuda/ptx/shared.cuh"

namespace mixprec::cuda::gemm {

using ptx::SmemAddress;

// A tile in shared memory, as TMA lays it out: boxes of kSmemRows lines, each at most 128 bytes wide, side by
// side. In each line, 16-byte chunks are permuted so that eight lines' same chunk covers all the banks.
template <int kSmemRows, int kSmemRowBytes>
struct Swizzled {
  static constexpr int kWidth = min(kSmemRowBytes, 128), kBoxes = kSmemRowBytes / kWidth,
                       kBoxBytes = kSmemRows * kWidth;

  __device__ __forceinline__ static uint32_t offset(uint32_t smem_row, uint32_t byte) {
    const uint32_t plain = smem_row * kWidth + byte % kWidth;
    return byte / kWidth * kBoxBytes + (plain ^ plain / 128 % (kWidth / 16) * 16);
  }

  // `lines` is a multiple of 8, and `bytes` has no bit in common with the byte that `offset` stands for.
  __device__ __forceinline__ static uint32_t moved(uint32_t offset, int smem_rows, int bytes) {
    return (offset ^ bytes % kWidth) + bytes / kWidth * kBoxBytes + smem_rows * kWidth;
  }
};

// A stage of an operand. The lines of a transposed one, which has 16-bit elements, are values of k.
template <int kRows, int kTileKBytes, bool kTransposed>
using StageLayout = Swizzled<kTransposed ? kTileKBytes / 2 : kRows, kTransposed ? 2 * kRows : kTileKBytes>;

template <KernelConfig kConfig, bool kHasFp8, int kIndex, class Body>
__device__ __forceinline__ void visit_instruction_from(int index, Body& body) {
  if constexpr (kIndex == kInstructionCount) {
    __builtin_unreachable();
  } else {
    constexpr Instruction kInstruction = kInstructions[kIndex];
    if constexpr (kConfig.has_mainloop_for(kInstruction, kHasFp8))
      if (index == kIndex) return body.template operator()<kInstruction>();
    visit_instruction_from<kConfig, kHasFp8, kIndex + 1>(index, body);
  }
}

// Calls body.template operator()<kInstructions[index]>(), which the kernel must be able to run.
template <KernelConfig kConfig, bool kHasFp8, class Body>
__device__ __forceinline__ void visit_instruction(int index, Body body) {
  visit_instruction_from<kConfig, kHasFp8, 0>(index, body);
}

// Stands in for scales that change along K, where an operand has none or a tile has nothing to sum.
__device__ const float kUnitScale = 1;

// The first scale that a tile needs for one of an operand's `rows`. A row past the edge borrows the last one's.
__device__ __forceinline__ const char* first_scale(const Operand& operand, const WorkTile& tile, int row, int rows) {
  if (!operand.scales.data || !tile.k_size) return reinterpret_cast<const char*>(&kUnitScale);
  return operand.scale_address(tile.batch_coord, unsigned(min(row, rows - 1)), tile.k);
}

// Scales that are constant along K, for rows `step` apart. Likewise at the edge.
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
