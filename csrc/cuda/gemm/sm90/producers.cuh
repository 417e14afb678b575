// The four warps of the producer warpgroup. Each warp runs as far ahead of the consumers as its pipeline allows.
#pragma once

#include "cuda/gemm/sm90/handoff.cuh"
#include "cuda/gemm/tile_scheduler.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace mixprec::cuda::gemm::sm90 {

// The scheduler warp. It finds this CTA's tiles and posts them to the tile queue, so that no other warp has to divide
// or search the groups.
template <Config kConfig>
__device__ __forceinline__ void schedule(const Arguments& arguments, SmemLayout<kConfig> smem) {
  if (arguments.op.groups.ends || arguments.op.k_groups.count) ptx::griddepcontrol_wait();
  const BalancedWave& wave = arguments.wave;
  const bool is_balanced = kConfig.can_balance() && wave.tile_stages;
  const int shift = arguments.order.cluster.size() / 2, cluster = blockIdx.x >> shift;
  TileScheduler scheduler(arguments.op, arguments.order);
  auto tile_queue = smem.tile_queue();
  int run_end = wave.run_start(cluster + 1);
  for (int cluster_tile = cluster;; cluster_tile += gridDim.x >> shift) {
    Piece piece{cluster_tile, 0, 0};
    if (is_balanced && cluster_tile >= wave.whole_tiles) {
      piece.cluster_tile = arguments.order.cluster_tiles;
      if (const int run_start = wave.run_start(cluster); run_end > run_start)
        piece = wave.last_piece(run_start, run_end);
      run_end -= piece.stages;
    }
    WorkTile tile = scheduler.find(piece.cluster_tile, blockIdx.x & shift);
    if (piece.stages) {
      const int first = piece.first_stage << arguments.stage_shift;
      tile.range = {first,
                    int(min<unsigned>(unsigned(piece.stages) << arguments.stage_shift, tile.range.size - first))};
    }
    if (arguments.slides_maps && tile.is_valid()) {
      tile.batch_coord.index[kPlaceAxis] = tile.range.first + tile.range.size;
      tile.range.first = arguments.op.k - tile.range.size;
    }
    const int slot = tile_queue.producer_acquire();
    if (threadIdx.x % 32 == 0) smem.write_tile(slot, tile);
    tile_queue.producer_commit(slot);
    if (!tile.is_valid()) break;
  }
  if (!is_balanced) return;
  ptx::griddepcontrol_wait();
  const Handoff<kConfig> handoff(arguments);
  if (wave.cuts_tile_before(cluster + 1)) handoff.release();
  if (wave.cuts_tile_before(cluster)) handoff.acquire();
}

// Calls body(tile) for each tile in the tile queue. The caller is a whole warp if kWholeWarp, and otherwise one thread.
template <bool kWholeWarp, Config kConfig, class Body>
__device__ __forceinline__ void for_each_tile(SmemLayout<kConfig> smem, Body body) {
  for (auto tile_queue = smem.tile_queue();;) {
    const int slot = tile_queue.consumer_wait();
    const WorkTile tile = smem.read_tile(slot);
    if (!tile.is_valid()) return;
    if constexpr (kWholeWarp)
      tile_queue.consumer_release(slot);
    else
      ptx::mbarrier_arrive_if(true, tile_queue.empty(slot));
    body(tile);
  }
}

// Loads kRows rows of an operand into a stage. With multicast, each CTA of the cluster loads half of every box, and TMA
// writes that half to both CTAs.
template <int kRows>
__device__ __forceinline__ void load_operand(SmemAddress to, const CUtensorMap& map, ptx::TmaCoord matrix, int row,
                                             int k, bool transposed, bool multicast, SmemAddress full) {
  const int half = multicast ? blockIdx.x % 2 : 0;
  const auto load = [&](SmemAddress box, int box_bytes, int x, int y) {
    if (multicast)
      ptx::tma_load_multicast(box + half * (box_bytes / 2), map, at(matrix, x, y), full, 0b11);
    else
      ptx::tma_load(box, map, at(matrix, x, y), full);
  };
  if (!transposed) return load(to, kRows * 128, k, row + half * (kRows / 2));
  using Layout = StageLayout<kRows, 128, true>;
#pragma unroll
  for (int box = 0; box < Layout::kBoxes; ++box)
    load(to + box * Layout::kBoxBytes, Layout::kBoxBytes, row + box * 64, k + half * 32);
}

// The TMA thread. It loads each tile's operands, and then sends the tile of C through the same stages.
template <Config kConfig>
__device__ __forceinline__ void load_stages(const Arguments& arguments, SmemLayout<kConfig> smem) {
  constexpr int kStagesPerPrefetch = 4;
  constexpr bool kTransposes = kConfig.accum_mode == AccumMode::kChained;
  const MatmulOp& op = arguments.op;
  const Cluster cluster = arguments.order.cluster;
  auto pipeline = smem.stage_pipeline(arguments);
  for_each_tile<false>(smem, [&](const WorkTile& tile) {
    const int boxes = arguments.c_stages_after(tile.range) * arguments.c_boxes;
    const auto c_coord = [&](int box) {
      return at(tma_coord_of(op.c, tile.batch_coord), tile.column + box * (op.out.type == DType::kFp32 ? 32 : 64),
                tile.row);
    };
    const ptx::TmaCoord a = tma_coord_of(op.a.values, tile.batch_coord),
                        b = tma_coord_of(op.b.values, tile.batch_coord);
    // A tile with an empty K range loads from a negative k, for which TMA writes zeros.
    int k = tile.range.size ? tile.range.first : -kScaleBlockK;
#pragma unroll 1
    for (int left = arguments.k_stages(tile.range.size); left > 0; --left, k += 1 << arguments.stage_shift) {
      const int stage = pipeline.producer_acquire();
      // A CTA's barrier counts all the bytes that arrive in its smem, including those that the other CTA multicasts.
      ptx::mbarrier_arrive_expect_tx(pipeline.full(stage), arguments.stage_bytes);
      load_operand<kConfig.tile_m>(smem.a(stage), arguments.a, a, tile.row, k, kTransposes && arguments.a_transposed,
                                   cluster.n > 1, pipeline.full(stage));
      load_operand<kConfig.tile_n>(smem.b(stage), arguments.b, b, tile.column, k, kTransposes && arguments.b_transposed,
                                   cluster.m > 1, pipeline.full(stage));
      // All SMs need C at about the same time, so it is prefetched into L2 one box at a time during the last stages.
      if (left <= kStagesPerPrefetch * boxes && left % kStagesPerPrefetch == 0)
        ptx::tma_prefetch(arguments.c, c_coord(boxes - left / kStagesPerPrefetch));
    }
#pragma unroll 1
    for (int box = 0; box < boxes; box += arguments.c_boxes) {
      const int stage = pipeline.producer_acquire(), bytes = kConfig.tile_m * output_box_bytes(kConfig, op.out.type);
      ptx::mbarrier_arrive_expect_tx(pipeline.full(stage), arguments.c_boxes * bytes);
#pragma unroll 1
      for (int i = 0; i < arguments.c_boxes; ++i)
        ptx::tma_load(smem.a(stage) + i * bytes, arguments.c, c_coord(box + i), pipeline.full(stage));
    }
  });
  // Producer tail: wait for every stage to be released. The other CTA's consumers arrive on this CTA's barriers, so
  // this CTA must not exit before they have done so.
#pragma unroll 1
  for (int i = 0; cluster.size() > 1 && i < arguments.stages; ++i) pipeline.producer_acquire();
}

// Copies one operand's block scales to smem, with each lane taking every 32nd. Contiguous, aligned scales take one bulk
// copy, and any others take cp.async.
template <int kScales, int kRowsApart = 1>
class ScaleCopier {
 public:
  __device__ __forceinline__ ScaleCopier(const Operand& operand, const WorkTile& tile, int first_row, int rows)
      : step_(operand.scales.column_stride) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) from_[i] = first_scale(operand, tile, first_row + index(i) * kRowsApart, rows);
    const bool is_contiguous = kRowsApart == 1 && operand.rows_per_scale == 1 && operand.scales.row_stride == 4 &&
                               tile.range.size && first_row + kScales <= rows;
    in_bulk_ = is_contiguous && ptx::uniform(reinterpret_cast<uintptr_t>(from_[0]) | step_) % 16 == 0;
  }

  __device__ __forceinline__ void copy_next(SmemAddress to, SmemAddress full) {
    if (in_bulk_) {
      if (threadIdx.x % 32 == 0) {
        ptx::mbarrier_expect_tx(full, 4 * kScales);
        ptx::bulk_load(to, from_[0], 4 * kScales, full);
      }
      from_[0] += step_;
      return;
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (kScales >= 32 || index(i) < kScales) ptx::cp_async_4(to + 4 * index(i), from_[i]);
      from_[i] += step_;
    }
  }

 private:
  static constexpr int kPerLane = ceil_div(kScales, 32);
  __device__ __forceinline__ static int index(int i) { return 32 * i + threadIdx.x % 32; }

  const char* from_[kPerLane];
  const int64_t& step_;
  bool in_bulk_;
};

// The scale warp. It copies the block scales of each stage, and arrives on the same full barrier as the operands do.
template <Config kConfig>
__device__ __forceinline__ void load_stage_scales(const Arguments& arguments, SmemLayout<kConfig> smem) {
  const MatmulOp& op = arguments.op;
  auto pipeline = smem.stage_pipeline(arguments);
  for_each_tile<true>(smem, [&](const WorkTile& tile) {
    ScaleCopier<kConfig.tile_m> a(op.a, tile, tile.row, op.m);
    ScaleCopier<kConfig.column_scales(), kConfig.columns_per_scale()> b(op.b, tile, tile.column, op.n);
    const int c_stages = arguments.c_stages_after(tile.range);
#pragma unroll 1
    for (int left = arguments.k_stages(tile.range.size); left > -c_stages; --left) {
      const int stage = pipeline.producer_acquire();
      if (left > 0) {
        a.copy_next(smem.scales(stage), pipeline.full(stage));
        b.copy_next(smem.scales(stage) + 4 * kConfig.tile_m, pipeline.full(stage));
      }
      ptx::cp_async_mbarrier_arrive_noinc(pipeline.full(stage));
    }
  });
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
}

// Holds kLength floats between their loads and their stores to smem. Each lane has every 32nd, and issues all of its
// loads before any store, so that the loads overlap.
template <int kLength>
struct Vector {
  float values[ceil_div(kLength, 32)];

  __device__ __forceinline__ void store(SmemAddress to) const {
#pragma unroll
    for (int i = 0; 32 * i < kLength; ++i)
      if (const int index = 32 * i + threadIdx.x % 32; index < kLength) ptx::st_shared(to + 4 * index, values[i]);
  }
};

// The vector warp. It copies the constant scales and the bias to smem while the consumers run the tile's mainloop.
template <Config kConfig>
__device__ __forceinline__ void load_vectors(const Arguments& arguments, SmemLayout<kConfig> smem) {
  const MatmulOp& op = arguments.op;
  const int lane = threadIdx.x % 32;
  auto pipeline = smem.vector_pipeline();
  for_each_tile<true>(smem, [&](const WorkTile& tile) {
    const int ping_pong_id = pipeline.producer_acquire();
    Vector<kConfig.tile_m> rows;
    Vector<kConfig.tile_n> columns;
    if (!kConfig.scales_along_k() && op.scales_at_end() && tile.range.size) {
      load_scales(rows.values, op.a, tile.batch_coord, tile.row + lane, 32, op.m);
      rows.store(smem.vectors(ping_pong_id));
      load_scales(columns.values, op.b, tile.batch_coord, tile.column + lane, 32, op.n);
      columns.store(smem.vectors(ping_pong_id) + 4 * kConfig.tile_m);
    }
    if (op.bias.data && tile.range.size) {
      load_bias(columns.values, op, tile.batch_coord, tile.column + lane, 32);
      columns.store(smem.vectors(ping_pong_id) + 4 * (kConfig.tile_m + kConfig.tile_n));
    }
    // Every lane has stored, so every lane arrives. One arrival after __syncwarp would order the stores too, but ptxas
    // drops that barrier where the warp has converged, and compute-sanitizer's racecheck then reports a race.
    ptx::mbarrier_arrive_if(true, pipeline.full(ping_pong_id));
  });
}

}  // namespace mixprec::cuda::gemm::sm90
