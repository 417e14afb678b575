// The state that all warps of a CTA share: the kernel's arguments, and the layout of smem.
#pragma once

#include <cstddef>

#include "cuda/common/fast_divmod.cuh"
#include "cuda/gemm/balanced_wave.hpp"
#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/control.cuh"

namespace mixprec::cuda::gemm::sm90 {

struct Arguments {
  CUtensorMap a, b, out, c;
  MatmulOp op;
  RasterOrder order;
  int instruction;
  int stages;  // The stages in use, which may be fewer than the config has room for.
  FastDivmod stages_divmod;
  bool a_transposed, b_transposed, stores_by_tma;
  bool has_vectors;   // Whether the epilogue has row or column vectors: scales that are constant along K, or a bias.
  int stage_shift;    // A stage holds 1 << stage_shift elements of K.
  int stage_bytes;    // The bytes that TMA writes to one stage.
  int c_stages;       // The stages that carry a tile of C. They follow the tile's operands through the pipeline.
  int c_boxes;        // The boxes of C in each of those stages.
  int store_buffers;  // The output buffers of each consumer warpgroup.
  int stages_per_promotion;  // The stages that one partial sum covers.
  bool releases_early;       // Whether a chained mainloop waits for each stage's wgmmas, to release the stage at once.
  bool slides_maps;          // Whether the operands' maps slide along K. See `slid` in kernel.cu.

  BalancedWave wave;
  float4* suspended;  // For each CTA, the accumulators of the tile that it suspends.
  uint64_t* flags;    // A CTA sets its flag to `token` once it has stored those.
  uint64_t token;

  __device__ __forceinline__ bool resumes(KRange range) const { return wave.tile_stages && range.first > 0; }
  __device__ __forceinline__ bool suspends(KRange range) const {
    return wave.tile_stages && range.first + range.size < int(op.k);
  }
  __device__ __forceinline__ int c_stages_after(KRange range) const { return suspends(range) ? 0 : c_stages; }

  // An empty K range still takes one stage, which TMA fills with zeros.
  __device__ __forceinline__ int k_stages(int k_size) const { return (max(k_size - 1, 0) >> stage_shift) + 1; }
};

// The boxes of C in one stage. Each box is as tall as the tile. Two boxes share a stage if they fit, which leaves more
// stages for loading the next tile's operands.
constexpr int c_boxes(const Config& config, DType type) {
  return config.tile_n >= config.tile_m && boxes_n(config, type) % 2 == 0 ? 2 : 1;
}

// The TMA coordinate at which one matrix of the batch starts.
__device__ __forceinline__ ptx::TmaCoord tma_coord_of(const Matrices& matrices, const BatchCoord& batch_coord) {
  ptx::TmaCoord coord{};
#pragma unroll
  for (int axis = 0; axis < kBatchAxes; ++axis)
    coord.outer[kBatchAxes - 1 - axis] = matrices.batch_strides[axis] ? batch_coord.index[axis] : 0;
  return coord;
}

__device__ __forceinline__ ptx::TmaCoord at(ptx::TmaCoord coord, int x, int y) {
  coord.x = x, coord.y = y;
  return coord;
}

// Smem holds, in order: each stage's block scales, the epilogue's vectors, the tile queue, the barriers, the operand
// stages in use, and the store buffers. The last two are swizzled, so they start on multiples of 1024 bytes.
template <Config kConfig>
struct SmemLayout {
  static constexpr int kStages = kConfig.stages;
  static constexpr int kVectorsStart = kStages * kConfig.scale_bytes();
  static constexpr int kTilesStart = kVectorsStart + kConfig.tiles_in_flight() * kConfig.vector_bytes();
  static constexpr int kBarriersStart = kTilesStart + kTileQueueSlots * kWorkTileBytes;
  static constexpr int kTileQueue = kStages, kVectors = kTileQueue + kTileQueueSlots,
                       kOrderBarrier = kVectors + kConfig.tiles_in_flight();
  static_assert(kStages >= 3 && kStages <= 32 &&
                kBarriersStart + (kOrderBarrier + 1) * kBarrierPairBytes <= kConfig.unswizzled_bytes());
  static_assert(sizeof(WorkTile) == kWorkTileBytes);

  SmemAddress base;

  __device__ __forceinline__ SmemAddress store_buffers(const Arguments& arguments, int consumer) const {
    return a(arguments.stages) + consumer * arguments.store_buffers * kBoxBytes;
  }
  __device__ __forceinline__ SmemAddress a(int stage) const {
    return base + kConfig.unswizzled_bytes() + stage * kConfig.operand_bytes();
  }
  __device__ __forceinline__ SmemAddress b(int stage) const { return a(stage) + kConfig.a_bytes(); }
  // A stage's block scales: those of A, then those of B.
  __device__ __forceinline__ SmemAddress scales(int stage) const { return base + stage * kConfig.scale_bytes(); }
  // The epilogue's vectors: the scales of A, the scales of B, then the bias.
  __device__ __forceinline__ SmemAddress vectors(int ping_pong_id) const {
    return base + kVectorsStart + ping_pong_id * kConfig.vector_bytes();
  }
  __device__ __forceinline__ SmemAddress tile(int slot) const { return base + kTilesStart + slot * kWorkTileBytes; }

  __device__ __forceinline__ Pipeline stage_pipeline(const Arguments& arguments) const {
    return pipeline(0, arguments.stages);
  }
  __device__ __forceinline__ Pipeline tile_queue() const { return pipeline(kTileQueue, kTileQueueSlots); }
  __device__ __forceinline__ Pipeline vector_pipeline() const { return pipeline(kVectors, kConfig.tiles_in_flight()); }
  __device__ __forceinline__ Pipeline vector_slot(int ping_pong_id) const {
    return pipeline(kVectors + ping_pong_id, 1);
  }
  // Ping-pong order barrier: only one consumer warpgroup runs its mainloop at a time. Warpgroup 0 uses the producer
  // side of this one-slot pipeline, and warpgroup 1 the consumer side.
  __device__ __forceinline__ Pipeline order_barrier() const { return pipeline(kOrderBarrier, 1); }
  // Lets the other ping-pong warpgroup start its mainloop.
  __device__ __forceinline__ void signal_order_barrier(int ping_pong_id) const {
    if constexpr (kConfig.ping_pong)
      ping_pong_id ? order_barrier().consumer_release(0) : order_barrier().producer_commit(0);
  }

  // One whole warp must call this, before a cluster-wide barrier.
  __device__ __forceinline__ void init_barriers(const Arguments& arguments) const {
    constexpr int kTileWarps = 4 * kConfig.atoms_m;
    pipeline(0, kStages).init(kConfig.scales_along_k() ? 33 : 1, kTileWarps * arguments.order.cluster.size());
    tile_queue().init(1, kConfig.tiles_in_flight() * kTileWarps + 1 + kConfig.scales_along_k() + arguments.has_vectors);
    vector_pipeline().init(32, kTileWarps);
    order_barrier().init(kTileWarps, kTileWarps);
    ptx::fence_mbarrier_init();
  }

  __device__ __forceinline__ void write_tile(int slot, const WorkTile& value) const {
    const Halves halves = bit_cast<Halves>(value);
    ptx::st_shared(tile(slot), halves.first);
    ptx::st_shared(tile(slot) + 16, halves.second);
  }
  __device__ __forceinline__ WorkTile read_tile(int slot) const {
    return bit_cast<WorkTile>(Halves{ptx::ld_shared<int4>(tile(slot)), ptx::ld_shared<int4>(tile(slot) + 16)});
  }
  __device__ __forceinline__ KRange read_range(int slot) const {
    const KRange range = ptx::ld_shared<KRange>(tile(slot) + offsetof(WorkTile, range));
    return {int(ptx::uniform(range.first)), int(ptx::uniform(range.size))};
  }
  // Whether any row of the tile from `first_row` on lies inside its group and the output.
  __device__ __forceinline__ bool has_rows_from(int slot, int first_row) const {
    const int2 rows = ptx::ld_shared<int2>(tile(slot) + offsetof(WorkTile, row));
    return ptx::uniform(rows.x + first_row < rows.y);
  }

 private:
  struct Halves {
    int4 first, second;
  };

  __device__ __forceinline__ Pipeline pipeline(int first_slot, int slots) const {
    return Pipeline(base + kBarriersStart + first_slot * kBarrierPairBytes, slots);
  }
};

}  // namespace mixprec::cuda::gemm::sm90
