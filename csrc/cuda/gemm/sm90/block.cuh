// What the warps of a block share: the kernel's arguments, and shared memory.
#pragma once

#include <cstddef>

#include "cuda/gemm/sm90/ring.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/control.cuh"

namespace mixprec::cuda::gemm::sm90 {

struct Arguments {
  CUtensorMap a, b, out, addend;
  MatmulOp op;
  TileOrder order;
  int instruction;
  bool a_transposed, b_transposed, stores_by_tma;
  bool has_vectors;     // Constant scales, or a bias.
  int stage_shift;      // A stage is 1 << stage_shift elements of K.
  int stage_bytes;      // What TMA brings to one.
  int addend_stages;    // Boxes of the addend, which follow a tile's operands through the ring.
  int stages_promoted;  // Together.

  // An empty stretch of K takes one stage, of zeros.
  __device__ __forceinline__ int k_stages(int depth) const { return (greater(depth - 1, 0) >> stage_shift) + 1; }
};

// The width of a box of the output or the addend.
constexpr int output_box_bytes(const Kernel& kernel, Type type) { return lesser(128, kernel.tile_n * size_of(type)); }

// Where one matrix starts in a tensor map.
__device__ __forceinline__ ptx::Corner corner_of(const Matrices& matrices, const Place& place) {
  ptx::Corner corner{};
#pragma unroll
  for (int axis = 0; axis < kBatchAxes; ++axis)
    corner.outer[kBatchAxes - 1 - axis] = matrices.batch_strides[axis] ? place.index[axis] : 0;
  return corner;
}

__device__ __forceinline__ ptx::Corner at(ptx::Corner corner, int x, int y) {
  corner.x = x, corner.y = y;
  return corner;
}

// Everything swizzled comes first, in multiples of 1024 bytes.
template <Kernel kKernel>
struct SharedLayout {
  static constexpr int kStages = kKernel.stages;
  static constexpr int kScalesStart = kKernel.store_bytes() + kStages * kKernel.operand_bytes();
  static constexpr int kVectorsStart = kScalesStart + kStages * kKernel.scale_bytes();
  static constexpr int kTilesStart = kVectorsStart + kKernel.teams * kKernel.vector_bytes();
  static constexpr int kRingsStart = kTilesStart + kMailboxSlots * kTileBytes;
  static constexpr int kMailbox = kStages, kVectors = kMailbox + kMailboxSlots, kTurn = kVectors + kKernel.teams;
  static_assert(kStages >= 3 && kRingsStart + (kTurn + 1) * kRingSlotBytes == kKernel.shared_bytes());
  static_assert(sizeof(Tile) == kTileBytes);

  SharedAddress base;

  __device__ __forceinline__ SharedAddress store_buffers(int consumer) const {
    return base + consumer * kKernel.store_buffers * kBoxBytes;
  }
  __device__ __forceinline__ SharedAddress a(int stage) const {
    return base + kKernel.store_bytes() + stage * kKernel.operand_bytes();
  }
  __device__ __forceinline__ SharedAddress b(int stage) const { return a(stage) + kKernel.a_bytes(); }
  // A's scales, then B's.
  __device__ __forceinline__ SharedAddress scales(int stage) const {
    return base + kScalesStart + stage * kKernel.scale_bytes();
  }
  // A's constant scales, then B's, then the bias.
  __device__ __forceinline__ SharedAddress vectors(int team) const {
    return base + kVectorsStart + team * kKernel.vector_bytes();
  }
  __device__ __forceinline__ SharedAddress tile(int slot) const { return base + kTilesStart + slot * kTileBytes; }

  __device__ __forceinline__ Ring<kStages> stage_ring() const { return ring<kStages>(0); }
  __device__ __forceinline__ Ring<kMailboxSlots> mailbox() const { return ring<kMailboxSlots>(kMailbox); }
  __device__ __forceinline__ Ring<kKernel.teams> vector_ring() const { return ring<kKernel.teams>(kVectors); }
  __device__ __forceinline__ Ring<1> vector_slot(int team) const { return ring<1>(kVectors + team); }
  // The right to the next stages. The first team holds it as a writer, and the second as a reader.
  __device__ __forceinline__ Ring<1> turn() const { return ring<1>(kTurn); }

  // By one thread, ahead of a cluster barrier.
  __device__ __forceinline__ void init_barriers(const Arguments& arguments) const {
    constexpr int kTeamWarps = 4 * kKernel.split_m;
    stage_ring().init(kKernel.scales_along_k() ? 33 : 1, kTeamWarps * arguments.order.cluster.size());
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

  template <int kSlots>
  __device__ __forceinline__ Ring<kSlots> ring(int first_slot) const {
    return Ring<kSlots>(base + kRingsStart + first_slot * kRingSlotBytes);
  }
};

}  // namespace mixprec::cuda::gemm::sm90
