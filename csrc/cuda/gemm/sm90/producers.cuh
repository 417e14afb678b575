// The four warps of the producer warpgroup. Each runs as far ahead of the consumers as its ring allows.
#pragma once

#include "cuda/gemm/sm90/cta.cuh"
#include "cuda/gemm/tile_finder.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace mixprec::cuda::gemm::sm90 {

// Posts this block's tiles to every other warp, so that none of them divides or searches the groups.
template <Kernel kKernel>
__device__ __forceinline__ void schedule(const Arguments& arguments, SharedLayout<kKernel> shared) {
  if (arguments.op.groups.ends) ptx::griddepcontrol_wait();
  const int shift = arguments.order.cluster.size() / 2;
  TileFinder finder(arguments.op, arguments.order);
  auto mailbox = shared.mailbox();
  for (int patch = blockIdx.x >> shift;; patch += gridDim.x >> shift) {
    const Tile tile = finder.find(patch, blockIdx.x & shift);
    const int slot = mailbox.reserve();
    if (threadIdx.x % 32 == 0) shared.write_tile(slot, tile);
    mailbox.publish(slot);
    if (!tile.exists()) return;
  }
}

// Calls body(tile) for each tile that is posted, in a whole warp or in one thread.
template <bool kWholeWarp, Kernel kKernel, class Body>
__device__ __forceinline__ void for_each_tile(SharedLayout<kKernel> shared, Body body) {
  for (auto mailbox = shared.mailbox();;) {
    const int slot = mailbox.acquire();
    const Tile tile = shared.read_tile(slot);
    if (!tile.exists()) return;
    if constexpr (kWholeWarp)
      mailbox.release(slot);
    else
      ptx::mbarrier_arrive_if(true, mailbox.empty(slot));
    body(tile);
  }
}

// Loads kRows rows of an operand or, for both blocks of a cluster, this block's half of each box.
template <int kRows>
__device__ __forceinline__ void load_operand(SmemAddress to, const CUtensorMap& map, ptx::TmaCoord matrix, int row,
                                             int k, bool transposed, bool shared_by_two, SmemAddress full) {
  const int half = shared_by_two ? blockIdx.x % 2 : 0;
  const auto load = [&](SmemAddress box, int box_bytes, int x, int y) {
    if (shared_by_two)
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

// One thread. After a tile's operands it sends the addend, in their place.
template <Kernel kKernel>
__device__ __forceinline__ void load_stages(const Arguments& arguments, SharedLayout<kKernel> shared) {
  constexpr int kStagesPerPrefetch = 4;
  constexpr bool kTransposes = kKernel.sums == Sums::kChained;
  const MatmulOp& op = arguments.op;
  const Cluster cluster = arguments.order.cluster;
  const int boxes = arguments.addend_stages * arguments.addend_boxes;
  auto ring = shared.stage_ring(arguments);
  for_each_tile<false>(shared, [&](const Tile& tile) {
    const auto addend_corner = [&](int box) {
      return at(corner_of(op.c, tile.place), tile.column + box * (op.out.type == DType::kFp32 ? 32 : 64), tile.row);
    };
    const ptx::TmaCoord a = corner_of(op.a.values, tile.place), b = corner_of(op.b.values, tile.place);
    int k = tile.depth ? tile.k : -kScaleBlockK;  // Zeros come from outside the operands.
#pragma unroll 1
    for (int left = arguments.k_stages(tile.depth); left > 0; --left, k += 1 << arguments.stage_shift) {
      const int stage = ring.reserve();
      // A block expects what it receives, whoever sends it.
      ptx::mbarrier_arrive_expect_tx(ring.full(stage), arguments.stage_bytes);
      load_operand<kKernel.tile_m>(shared.a(stage), arguments.a, a, tile.row, k, kTransposes && arguments.a_transposed,
                                   cluster.n > 1, ring.full(stage));
      load_operand<kKernel.tile_n>(shared.b(stage), arguments.b, b, tile.column, k,
                                   kTransposes && arguments.b_transposed, cluster.m > 1, ring.full(stage));
      // Every SM wants its addend at the same moment, so that is drawn into L2 little by little beforehand.
      if (left <= kStagesPerPrefetch * boxes && left % kStagesPerPrefetch == 0)
        ptx::tma_prefetch(arguments.c, addend_corner(boxes - left / kStagesPerPrefetch));
    }
#pragma unroll 1
    for (int box = 0; box < boxes; box += arguments.addend_boxes) {
      const int stage = ring.reserve(), bytes = kKernel.tile_m * output_box_bytes(kKernel, op.out.type);
      ptx::mbarrier_arrive_expect_tx(ring.full(stage), arguments.addend_boxes * bytes);
#pragma unroll 1
      for (int i = 0; i < arguments.addend_boxes; ++i)
        ptx::tma_load(shared.a(stage) + i * bytes, arguments.c, addend_corner(box + i), ring.full(stage));
    }
  });
  // One more lap: the other block's consumers must be done with these barriers before they go away.
#pragma unroll 1
  for (int i = 0; cluster.size() > 1 && i < arguments.stages; ++i) ring.reserve();
}

// A lane's share of one operand's scales, which may have any strides.
template <int kScales, int kRowsApart = 1>
class ScaleCopier {
 public:
  __device__ __forceinline__ ScaleCopier(const Operand& operand, const Tile& tile, int first_row, int rows)
      : step_(operand.scales.column_stride) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) from_[i] = first_scale(operand, tile, first_row + index(i) * kRowsApart, rows);
  }

  __device__ __forceinline__ void copy_next(SmemAddress to) {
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
};

// Scales that change along K travel with their stage.
template <Kernel kKernel>
__device__ __forceinline__ void load_stage_scales(const Arguments& arguments, SharedLayout<kKernel> shared) {
  const MatmulOp& op = arguments.op;
  auto ring = shared.stage_ring(arguments);
  for_each_tile<true>(shared, [&](const Tile& tile) {
    ScaleCopier<kKernel.tile_m> a(op.a, tile, tile.row, op.m);
    ScaleCopier<kKernel.column_scales(), kKernel.columns_per_scale()> b(op.b, tile, tile.column, op.n);
#pragma unroll 1
    for (int left = arguments.k_stages(tile.depth); left > -arguments.addend_stages; --left) {
      const int stage = ring.reserve();
      if (left > 0) {
        a.copy_next(shared.scales(stage));
        b.copy_next(shared.scales(stage) + 4 * kKernel.tile_m);
      }
      ptx::cp_async_mbarrier_arrive_noinc(ring.full(stage));
    }
  });
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
}

// kLength floats on their way to shared memory. A lane holds every 32nd, and loads all before it stores any.
template <int kLength>
struct Vector {
  float values[ceil_div(kLength, 32)];

  __device__ __forceinline__ void store(SmemAddress to) const {
#pragma unroll
    for (int i = 0; 32 * i < kLength; ++i)
      if (const int index = 32 * i + threadIdx.x % 32; index < kLength) ptx::st_shared(to + 4 * index, values[i]);
  }
};

// Constant scales and the bias reach shared memory while their tile is multiplied.
template <Kernel kKernel>
__device__ __forceinline__ void load_vectors(const Arguments& arguments, SharedLayout<kKernel> shared) {
  const MatmulOp& op = arguments.op;
  const int lane = threadIdx.x % 32;
  auto ring = shared.vector_ring();
  for_each_tile<true>(shared, [&](const Tile& tile) {
    const int team = ring.reserve();
    Vector<kKernel.tile_m> rows;
    Vector<kKernel.tile_n> columns;
    if (!kKernel.scales_along_k() && op.scales_at_end() && tile.depth) {
      load_scales(rows.values, op.a, tile.place, tile.row + lane, 32, op.m);
      rows.store(shared.vectors(team));
      load_scales(columns.values, op.b, tile.place, tile.column + lane, 32, op.n);
      columns.store(shared.vectors(team) + 4 * kKernel.tile_m);
    }
    if (op.bias.data && tile.depth) {
      load_bias(columns.values, op, tile.place, tile.column + lane, 32);
      columns.store(shared.vectors(team) + 4 * (kKernel.tile_m + kKernel.tile_n));
    }
    ring.publish(team);
  });
}

}  // namespace mixprec::cuda::gemm::sm90
