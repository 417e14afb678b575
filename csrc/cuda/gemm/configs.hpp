// The one list of GEMM kernels that are instantiated, and what follows from an entry.
//
// A kernel is a tile and a way of summing. Types and layouts change only its main loop, which is
// short, so a kernel holds one loop for each instruction that it can run, around one epilogue.
#pragma once

#include <iterator>
#include <numeric>

#include "ops/params/matmul.hpp"

namespace mixprec::cuda::gemm {

// What the tensor core is given. A transposed operand is contiguous along M or N instead of K.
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
};
// clang-format on
constexpr int kInstructionCount = std::size(kInstructions);

// Its index in kInstructions, or kInstructionCount.
inline int instruction_of(const MatmulOp& op) {
  const Matrices &a = op.a.values, &b = op.b.values;
  const Instruction wanted{a.type, b.type, !a.has_contiguous_rows(), !b.has_contiguous_rows()};
  int index = 0;
  while (index < kInstructionCount && kInstructions[index] != wanted) ++index;
  return index;
}

enum class Family : int { kSm90, kSm80 };  // wgmma on Hopper, and mma.sync on every other GPU.

// In each stage, kBlockScaled1D2D has one scale of B for 64 or 128 columns; kBlockScaled1D1D has one for each column.
enum class AccumMode : int { kChained, kPromoted, kBlockScaled1D2D, kBlockScaled1D1D };

constexpr int kSubtileRows = 64;               // One wgmma's.
constexpr int kBoxBytes = kSubtileRows * 128;  // One buffer of Hopper's epilogue.
constexpr int kTileQueueSlots = 4, kWorkTileBytes = 32, kBarrierPairBytes = 16;
constexpr int kScaleSlots = 8;  // Of an sm80 kernel: more than its stages.

struct KernelConfig {
  Family family;
  AccumMode accum_mode;
  int tile_m, tile_n;
  int tile_k_bytes;  // Of K in a stage.
  int stages;
  int atoms_m, atoms_n;    // The warpgroups (sm90) or warps (sm80) that share a tile.
  bool ping_pong = false;  // sm90: with two, each takes every other tile, and stores while the other multiplies.
  int store_buffers = 0;   // sm90: boxes for each consumer.

  constexpr bool scales_along_k() const { return accum_mode >= AccumMode::kBlockScaled1D2D; }
  constexpr int a_bytes() const { return tile_m * tile_k_bytes; }
  constexpr int operand_bytes() const { return (tile_m + tile_n) * tile_k_bytes; }
  constexpr int columns_per_scale() const {
    return accum_mode == AccumMode::kBlockScaled1D1D ? 1 : std::gcd(tile_n, 128);
  }
  constexpr int column_scales() const { return tile_n / columns_per_scale(); }
  constexpr int scale_bytes() const { return scales_along_k() ? round_up(4 * (tile_m + column_scales()), 16) : 0; }

  constexpr int tiles_in_flight() const { return ping_pong ? 2 : 1; }
  constexpr int consumers() const { return atoms_m * tiles_in_flight(); }
  constexpr int subtiles() const { return tile_m / atoms_m / kSubtileRows; }
  // The stages that a lone consumer multiplies before it waits to promote any.
  constexpr int stages_in_flight() const {
    return accum_mode != AccumMode::kChained && consumers() == 1 ? min(4, 128 / tile_n) : 1;
  }
  constexpr int store_bytes() const { return consumers() * store_buffers * kBoxBytes; }
  constexpr int vector_bytes() const { return 4 * (tile_m + 2 * tile_n); }  // Both sides' scales, and the bias.
  constexpr int unswizzled_bytes() const {
    const int barriers = (stages + kTileQueueSlots + tiles_in_flight() + 1) * kBarrierPairBytes;
    return round_up(
        stages * scale_bytes() + tiles_in_flight() * vector_bytes() + kTileQueueSlots * kWorkTileBytes + barriers,
        1024);
  }

  constexpr int threads() const { return family == Family::kSm90 ? 128 * (1 + consumers()) : 32 * atoms_m * atoms_n; }
  constexpr int smem_bytes() const {
    if (family == Family::kSm80) return stages * operand_bytes() + kScaleSlots * scale_bytes();
    return unswizzled_bytes() + stages * operand_bytes() + store_bytes();
  }

  // A GPU with no fp8 tensor cores gets fp8 widened to fp16, and promotes that instead.
  constexpr bool has_mainloop_for(Instruction instruction, bool has_fp8) const {
    if (size_of(instruction.a) == 1) return has_fp8;
    return accum_mode == AccumMode::kChained || (!has_fp8 && instruction == Instruction{DType::kFp16, DType::kFp16});
  }
};

// The width of a box of Hopper's output or addend.
constexpr int output_box_bytes(const KernelConfig& config, DType type) {
  return min(128, config.tile_n * size_of(type));
}

// How many of those boxes lie across a tile.
constexpr int boxes_n(const KernelConfig& config, DType type) {
  return config.tile_n * size_of(type) / output_box_bytes(config, type);
}

// A consumer's boxes that must wait for an earlier one's buffer. None do if unused stages make room for them all.
constexpr int waiting_boxes(const KernelConfig& config, DType type, int stages) {
  const int extra = config.subtiles() * boxes_n(config, type) - config.store_buffers;
  return config.consumers() * extra * kBoxBytes <= (config.stages - stages) * config.operand_bytes() ? 0 : extra;
}

// Stages take whatever shared memory is left.
constexpr KernelConfig hopper(AccumMode accum_mode, int tile_m, int tile_n, int store_buffers = 2,
                              bool ping_pong = false) {
  const int atoms_m = tile_m > kSubtileRows ? (ping_pong ? 1 : 2) : 1;
  KernelConfig config{Family::kSm90, accum_mode, tile_m, tile_n, 128, 20, atoms_m, 1, ping_pong, store_buffers};
  while (config.smem_bytes() > 227 * 1024) --config.stages;
  return config;
}

constexpr KernelConfig ampere(AccumMode accum_mode, int tile_m, int tile_n, int warps_m, int warps_n, int tile_k_bytes,
                              int stages) {
  return {Family::kSm80, accum_mode, tile_m, tile_n, tile_k_bytes, stages, warps_m, warps_n};
}

// Promotion needs scratch registers beside the totals, so its largest tile is tall, not wide.
// clang-format off
constexpr KernelConfig kKernels[] = {
    hopper(AccumMode::kChained,     128, 256),
    hopper(AccumMode::kChained,     128, 192, 3, true),
    hopper(AccumMode::kChained,     128, 128, 3, true),
    hopper(AccumMode::kChained,     128,  64),
    hopper(AccumMode::kChained,      64,  64),
    hopper(AccumMode::kChained,      64,  32),
    hopper(AccumMode::kChained,      64,  16),
    hopper(AccumMode::kPromoted,    256, 128),
    hopper(AccumMode::kPromoted,    128, 192, 3),
    hopper(AccumMode::kPromoted,    128, 128),
    hopper(AccumMode::kPromoted,    128,  64),
    hopper(AccumMode::kPromoted,     64,  64),
    hopper(AccumMode::kPromoted,     64,  32),
    hopper(AccumMode::kPromoted,     64,  16),
    hopper(AccumMode::kBlockScaled1D2D,   256, 128, 4),
    hopper(AccumMode::kBlockScaled1D2D,   128, 192, 3),
    hopper(AccumMode::kBlockScaled1D2D,   128, 128, 3),
    hopper(AccumMode::kBlockScaled1D2D,   128,  64),
    hopper(AccumMode::kBlockScaled1D1D, 128, 128, 3),
    hopper(AccumMode::kBlockScaled1D1D, 128,  64),
    hopper(AccumMode::kBlockScaled1D1D,  64,  64),
    hopper(AccumMode::kBlockScaled1D1D,  64,  32),
    hopper(AccumMode::kBlockScaled1D1D,  64,  16),

    ampere(AccumMode::kChained,     128, 256, 2, 4,  64, 4),
    ampere(AccumMode::kChained,     128, 128, 2, 2,  64, 3),
    ampere(AccumMode::kChained,      64, 128, 2, 2,  64, 4),
    ampere(AccumMode::kChained,      64,  32, 2, 2, 128, 4),
    ampere(AccumMode::kChained,      16,  32, 1, 2, 128, 7),
    ampere(AccumMode::kPromoted,    128, 128, 2, 4,  64, 5),
    ampere(AccumMode::kPromoted,     64, 128, 2, 4,  64, 5),
    ampere(AccumMode::kPromoted,     64,  64, 2, 2,  64, 5),
    ampere(AccumMode::kPromoted,     16,  32, 1, 2, 128, 7),
    ampere(AccumMode::kBlockScaled1D1D, 128, 128, 2, 4,  64, 5),
    ampere(AccumMode::kBlockScaled1D1D,  64, 128, 2, 4,  64, 5),
    ampere(AccumMode::kBlockScaled1D1D,  64,  64, 2, 2,  64, 5),
    ampere(AccumMode::kBlockScaled1D1D,  16,  32, 1, 2, 128, 7),
};
// clang-format on
constexpr int kKernelCount = std::size(kKernels);

}  // namespace mixprec::cuda::gemm
