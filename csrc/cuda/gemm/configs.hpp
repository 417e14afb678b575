// What the GEMM kernels of every family have in common. Each family lists its kernels in smXX/configs.hpp.
//
// A kernel is one tile shape and one accumulation mode. The operands' dtypes and layouts change only the mainloop,
// which is short, so a kernel holds one mainloop for each instruction that it can run, followed by a single epilogue.
#pragma once

#include <iterator>
#include <numeric>

#include "ops/params/matmul.hpp"

namespace mixprec::cuda::gemm {

// The dtypes and layouts of an MMA's operands. A transposed operand is MN-major: contiguous along M or N instead of K.
// Float32 operands have been split into tf32 terms, and their K counts words.
struct Instruction {
  DType a, b;
  bool a_transposed = false, b_transposed = false;

  constexpr bool operator==(const Instruction&) const = default;
};

// clang-format off
constexpr Instruction kInstructions[] = {
    {DType::kBf16, DType::kBf16},              {DType::kBf16, DType::kBf16, false, true},
    {DType::kBf16, DType::kBf16, true, false}, {DType::kBf16, DType::kBf16, true, true},
    {DType::kFp16, DType::kFp16},              {DType::kFp16, DType::kFp16, false, true},
    {DType::kFp16, DType::kFp16, true, false}, {DType::kFp16, DType::kFp16, true, true},
    {DType::kTf32, DType::kTf32},
    {DType::kE4m3, DType::kE4m3},              {DType::kE4m3, DType::kE5m2},
    {DType::kE5m2, DType::kE4m3},              {DType::kE5m2, DType::kE5m2},
    {DType::kFp32, DType::kFp32},
};
// clang-format on
constexpr int kInstructionCount = std::size(kInstructions);

// The index in kInstructions of the instruction that `op` needs, or kInstructionCount if there is none.
inline int instruction_of(const MatmulOp& op) {
  const Matrices &a = op.a.values, &b = op.b.values;
  const Instruction wanted{a.type, b.type, !a.has_contiguous_rows(), !b.has_contiguous_rows()};
  int index = 0;
  while (index < kInstructionCount && kInstructions[index] != wanted) ++index;
  return index;
}

// How a kernel carries out an Accumulation. The block-scaled modes have DeepGEMM's names for the shapes of the scale
// blocks: A's blocks are 1D (one scale for each row), and B's are 2D or 1D.
enum class AccumMode : int {
  kChained,
  kPromoted,
  kTf32x3,           // Promotes two partial sums at a time, as numerics/tf32x3.hpp says.
  kBlockScaled1D2D,  // In each stage, one scale of B serves 64 or 128 columns.
  kBlockScaled1D1D,  // In each stage, every column has its own scale of B.
};
constexpr const char* kAccumModeNames[] = {"chained", "promoted", "3xtf32", "block-scaled-1d2d", "block-scaled-1d1d"};

// The base of each family's Config, which must add threads(), smem_bytes(), tiles_in_flight(),
// loops_per_instruction() and name_suffix(), which tells apart its kernels with the same mode and tile.
struct KernelConfig {
  AccumMode accum_mode;
  int tile_m, tile_n;
  int tile_k_bytes;  // The bytes of K in one stage.
  int stages;
  int atoms_m, atoms_n;  // CUTLASS's atom layout: the warps (mma.sync) or warpgroups (wgmma) that share one tile.

  constexpr bool scales_along_k() const { return accum_mode >= AccumMode::kBlockScaled1D2D; }
  constexpr int columns_per_scale() const {
    return accum_mode == AccumMode::kBlockScaled1D1D ? 1 : std::gcd(tile_n, 128);
  }
  constexpr int column_scales() const { return tile_n / columns_per_scale(); }

  // The sizes in smem of one stage's A, of its A and B together, and of its block scales.
  constexpr int a_bytes() const { return tile_m * tile_k_bytes; }
  constexpr int operand_bytes() const { return (tile_m + tile_n) * tile_k_bytes; }
  constexpr int scale_bytes() const { return scales_along_k() ? round_up(4 * (tile_m + column_scales()), 16) : 0; }

  // 3xTF32 has three MMAs for each two steps of 32 bytes, which hold the high and the low terms of the same values.
  constexpr bool is_tf32x3() const { return accum_mode == AccumMode::kTf32x3; }
  constexpr double mmas_per_step() const { return is_tf32x3() ? 1.5 : 1; }

  // Float32 has kernels of its own, and the others promote only fp8. A GPU with no fp8 tensor cores receives fp8
  // widened to fp16, and promotes that instead.
  constexpr bool has_mainloop_for(Instruction instruction, bool has_fp8_mma) const {
    if (instruction.a == DType::kFp32 || is_tf32x3()) return instruction.a == DType::kFp32 && is_tf32x3();
    if (is_fp8(instruction.a)) return has_fp8_mma;
    if (accum_mode == AccumMode::kChained) return true;
    return !has_fp8_mma && instruction == Instruction{DType::kFp16, DType::kFp16};
  }
};

}  // namespace mixprec::cuda::gemm
