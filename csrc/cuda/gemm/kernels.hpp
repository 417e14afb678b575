// The one list of GEMM kernels that are instantiated, and what follows from an entry.
#pragma once

#include "numerics/operations.hpp"

namespace mixprec::cuda::gemm {

constexpr int kStageRowBytes = 128;         // Of K: one swizzle row, four tensor-core steps.
constexpr int kConsumers = 2;               // Warpgroups, each with an equal share of the tile's rows.
constexpr int kSlabRows = 64;               // One wgmma's.
constexpr int kBoxBytes = kSlabRows * 128;  // One buffer of the epilogue.
constexpr int kSharedLimitBytes = 227 * 1024;

struct Kernel {
  Type a, b;
  Accumulation accumulation;
  int tile_m, tile_n;
  int store_buffers;  // Boxes per consumer. The rest of shared memory goes to stages.

  constexpr bool block_scaled() const { return accumulation == Accumulation::kBlockScaled; }
  constexpr int stage_k() const { return kStageRowBytes / size_of(a); }
  constexpr int slabs() const { return tile_m / kConsumers / kSlabRows; }
  constexpr int a_bytes() const { return tile_m * kStageRowBytes; }
  constexpr int b_bytes() const { return tile_n * kStageRowBytes; }
  constexpr int a_scale_bytes() const { return block_scaled() ? tile_m * 4 : 0; }
  // B's one scale follows A's, in a slot that keeps the next stage's aligned for TMA.
  constexpr int scale_bytes() const { return block_scaled() ? a_scale_bytes() + 128 : 0; }
  constexpr int store_bytes() const { return kConsumers * store_buffers * kBoxBytes; }
  constexpr int stage_bytes() const { return a_bytes() + b_bytes() + scale_bytes() + 16; }  // With its barriers.
  constexpr int stages() const { return (kSharedLimitBytes - store_bytes()) / stage_bytes(); }
  constexpr int shared_bytes() const { return store_bytes() + stages() * stage_bytes(); }
  constexpr bool serves(const MatmulOp& op) const {
    return a == op.a.type && b == op.b.type && accumulation == op.accumulation;
  }
};

// A promoting consumer needs a slab of scratch beside its totals, so its large tile is tall, not wide.
// clang-format off
constexpr Kernel kKernels[] = {
    {Type::kBf16, Type::kBf16, Accumulation::kChained,     128, 256, 2},
    {Type::kBf16, Type::kBf16, Accumulation::kChained,     128, 128, 2},
    {Type::kFp16, Type::kFp16, Accumulation::kChained,     128, 256, 2},
    {Type::kFp16, Type::kFp16, Accumulation::kChained,     128, 128, 2},
    {Type::kE4m3, Type::kE4m3, Accumulation::kChained,     128, 256, 2},
    {Type::kE4m3, Type::kE4m3, Accumulation::kChained,     128, 128, 2},
    {Type::kE4m3, Type::kE4m3, Accumulation::kPromoted,    256, 128, 2},
    {Type::kE4m3, Type::kE4m3, Accumulation::kPromoted,    128, 128, 2},
    {Type::kE4m3, Type::kE4m3, Accumulation::kBlockScaled, 256, 128, 4},
    {Type::kE4m3, Type::kE4m3, Accumulation::kBlockScaled, 128, 128, 2},
};
// clang-format on
constexpr int kKernelCount = sizeof kKernels / sizeof kKernels[0];

}  // namespace mixprec::cuda::gemm
