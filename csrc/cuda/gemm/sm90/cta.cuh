// What the warps of a block share: the kernel's arguments, and shared memory.
#pragma once

#include <cstddef>

#include "cuda/common/fast_divmod.cuh"
#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/control.cuh"

namespace mixprec::cuda::gemm::sm90 {

struct Arguments {
  CUtensorMap a, b, out, addend;
  MatmulOp op;
  TileOrder order;
  int instruction;
  int stages;  // In use, of those that there is room for.
  FastDivmod by_stages;
  bool a_transposed, b_transposed, stores_by_tma;
  bool has_vectors;     // Constant scales, or a bias.
  int stage_shift;      // A stage is 1 << stage_shift elements of K.
  int stage_bytes;      // What TMA brings to one.
  int addend_stages;    // They follow a tile's operands through the ring.
  int addend_boxes;     // In each of those.
  int store_buffers;    // For each consumer.
  int stages_promoted;  // Together.

  // An empty stretch of K takes one stage, of zeros.
  __device__ __forceinline__ int k_stages(int depth) const { return (max(depth - 1, 0) >> stage_shift) + 1; }
};

// The addend's boxes are as tall as the tile. Two share a stage where they fit, which leaves more to the next tile.
constexpr int addend_boxes(const Kernel& kernel, DType type) {
  return kernel.tile_n >= kernel.tile_m && boxes_across(kernel, type) % 2 == 0 ? 2 : 1;
}

// Where one matrix starts in a tensor map.
__device__ __forceinline__ ptx::TmaCoord corner_of(const Matrices& matrices, const BatchCoord& place) {
  ptx::TmaCoord corner{};
#pragma unroll
  for (int axis = 0; axis < kBatchAxes; ++axis)
    corner.outer[kBatchAxes - 1 - axis] = matrices.batch_strides[axis] ? place.index[axis] : 0;
  return corner;
}

__device__ __forceinline__ ptx::TmaCoord at(ptx::TmaCoord corner, int x, int y) {
  corner.x = x, corner.y = y;
  return corner;
}

// Everything swizzled comes last, in multiples of 1024 bytes: the stages in use, then the store buffers.
template <Kernel kKernel>
struct SharedLayout {
  static constexpr int kStages = kKernel.stages;
  static constexpr int kVectorsStart = kStages * kKernel.scale_bytes();
  static constexpr int kTilesStart = kVectorsStart + kKernel.teams * kKernel.vector_bytes();
  static constexpr int kRingsStart = kTilesStart + kMailboxSlots * kTileBytes;
  static constexpr int kMailbox = kStages, kVectors = kMailbox + kMailboxSlots, kTurn = kVectors + kKernel.teams;
  static_assert(kStages >= 3 && kRingsStart + (kTurn + 1) * kRingSlotBytes <= kKernel.unswizzled_bytes());
  static_assert(sizeof(Tile) == kTileBytes);

  SmemAddress base;

  __device__ __forceinline__ SmemAddress store_buffers(const Arguments& arguments, int consumer) const {
    return a(arguments.stages) + consumer * arguments.store_buffers * kBoxBytes;
  }
  __device__ __forceinline__ SmemAddress a(int stage) const {
    return base + kKernel.unswizzled_bytes() + stage * kKernel.operand_bytes();
  }
  __device__ __forceinline__ SmemAddress b(int stage) const { return a(stage) + kKernel.a_bytes(); }
  // A's scales, then B's.
  __device__ __forceinline__ SmemAddress scales(int stage) const { return base + stage * kKernel.scale_bytes(); }
  // A's constant scales, then B's, then the bias.
  __device__ __forceinline__ SmemAddress vectors(int team) const {
    return base + kVectorsStart + team * kKernel.vector_bytes();
  }
  __device__ __forceinline__ SmemAddress tile(int slot) const { return base + kTilesStart + slot * kTileBytes; }

  __device__ __forceinline__ Ring stage_ring(const Arguments& arguments) const { return ring(0, arguments.stages); }
  __device__ __forceinline__ Ring mailbox() const { return ring(kMailbox, kMailboxSlots); }
  __device__ __forceinline__ Ring vector_ring() const { return ring(kVectors, kKernel.teams); }
  __device__ __forceinline__ Ring vector_slot(int team) const { return ring(kVectors + team, 1); }
  // The right to the next stages. The first team holds it as a writer, and the second as a reader.
  __device__ __forceinline__ Ring turn() const { return ring(kTurn, 1); }

  // By one thread, ahead of a cluster barrier.
  __device__ __forceinline__ void init_barriers(const Arguments& arguments) const {
    constexpr int kTeamWarps = 4 * kKernel.split_m;
    ring(0, kStages).init(kKernel.scales_along_k() ? 33 : 1, kTeamWarps * arguments.order.cluster.size());
    mailbox().init(1, kKernel.teams * kTeamWarps + 1 + kKernel.scales_along_k() + arguments.has_vectors);
    vector_ring().init(1, kTeamWarps);
    turn().init(kTeamWarps, kTeamWarps);
    ptx::fence_mbarrier_init();
  }

  __device__ __forceinline__ void write_tile(int slot, const Tile& value) const {
    const Halves halves = bit_cast<Halves>(value);
    ptx::st_shared(tile(slot), halves.first);
    ptx::st_shared(tile(slot) + 16, halves.second);
  }
  __device__ __forceinline__ Tile read_tile(int slot) const {
    return bit_cast<Tile>(Halves{ptx::ld_shared<int4>(tile(slot)), ptx::ld_shared<int4>(tile(slot) + 16)});
  }
  __device__ __forceinline__ int read_depth(int slot) const {
    return ptx::ld_shared<int>(tile(slot) + offsetof(Tile, depth));
  }

 private:
  struct Halves {
    int4 first, second;
  };

  __device__ __forceinline__ Ring ring(int first_slot, int slots) const {
    return Ring(base + kRingsStart + first_slot * kRingSlotBytes, slots);
  }
};

}  // namespace mixprec::cuda::gemm::sm90
