// Hopper's side of the epilogue. A consumer applies the scales, the bias and C to its accumulators in registers, and
// then writes them to smem as swizzled boxes of 64 rows.
//
// TMA stores each box to global memory while the next tile's mainloop runs. Masked stores copy the boxes instead if TMA
// cannot describe the output, if it would write past the end of a row, or if the tile holds the last rows of a group.
#pragma once

#include "cuda/gemm/sm90/mainloop.cuh"

namespace mixprec::cuda::gemm::sm90 {

// Whether TMA can describe the output. TMA clips stores only at multiples of 16 bytes, so if the rows' length is not
// such a multiple, the last tile of each row still takes masked stores.
inline bool can_store_by_tma(const MatmulOp& op) {
  bool forward = op.out.row_stride > 0 || op.m == 1;
  for (const int64_t stride : op.out.batch_strides) forward &= stride >= 0;
  return forward && op.out.has_aligned_rows(16);
}

// Maps a thread's accumulators to smem boxes, and cuts each box into pieces that one instruction moves.
template <Config kConfig, DType kOut>
struct OutputBoxes {
  static constexpr int kSize = size_of(kOut), kWidth = output_box_bytes(kConfig, kOut), kColumns = kWidth / kSize;
  static constexpr int kBoxesN = boxes_n(kConfig, kOut), kCount = kConfig.subtiles() * kBoxesN;
  using Layout = Swizzled<kSubtileRows, kWidth>;

  // A float32 access covers four rows at once, and the swizzle puts pairs of those rows in the same banks. To avoid the
  // conflict, one row of each pair swaps the order in which it takes the two halves of the box.
  bool swaps;
  uint32_t first;  // The offset of this thread's first piece in a box.

  __device__ __forceinline__ explicit OutputBoxes(bool may_swap = true, ConsumerThread thread = {})
      : swaps(may_swap && thread.row() & 128 / kWidth),
        first(kSize == 4 ? Layout::offset(thread.row(), 4 * thread.column() + swaps * kWidth / 2)
                         : Layout::offset(thread.index / 32 * 16 + thread.index % 16, thread.index % 32 / 16 * 16)) {}

  __device__ __forceinline__ void write(SmemAddress box, Accumulators<kConfig>& acc, int index) const {
    for_each_piece(acc[index / kBoxesN], index % kBoxesN, [&](int i, const float* values) {
      if constexpr (kSize == 4) {
        const float2 left{values[0], values[1]}, right{values[kHalf], values[kHalf + 1]};
        ptx::st_shared(piece(box, i), swaps ? right.x : left.x, swaps ? right.y : left.y);
        ptx::st_shared(piece(box, i + kHalf), swaps ? left.x : right.x, swaps ? left.y : right.y);
      } else {
        uint32_t packed[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) packed[j] = ptx::cvt_rn_x2<kOut>(values[2 * j], values[2 * j + 1]);
        ptx::stmatrix_x4(piece(box, i), packed);
      }
    });
  }

  // These two do the work of `write` in two steps, for a 16-bit output. Each word holds two rounded values.
  static constexpr int kWords = kColumns / 4;
  __device__ __forceinline__ static void round(uint32_t (&words)[kWords], const Accumulators<kConfig>& acc, int index) {
    const float* values = acc[index / kBoxesN] + index % kBoxesN * 2 * kWords;
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = ptx::cvt_rn_x2<kOut>(values[2 * i], values[2 * i + 1]);
  }
  __device__ __forceinline__ void write(SmemAddress box, const uint32_t (&words)[kWords]) const {
#pragma unroll
    for (int i = 0; i < kWords; i += 4)
      ptx::stmatrix_x4(piece(box, 2 * i), {words[i], words[i + 1], words[i + 2], words[i + 3]});
  }

  // Sets each of a subtile's accumulators in this box to apply(accumulator, its element of the box).
  template <class Op>
  __device__ __forceinline__ void read(SmemAddress box, float* subtile, int box_n, Op apply) const {
    for_each_piece(subtile, box_n, [&](int i, float* values) {
      if constexpr (kSize == 4) {
        using Pair = Vec<kOut, 2>;
        const Pair one = ptx::ld_shared<Pair>(piece(box, i)), other = ptx::ld_shared<Pair>(piece(box, i + kHalf));
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          values[j] = apply(values[j], swaps ? other[j] : one[j]);
          values[kHalf + j] = apply(values[kHalf + j], swaps ? one[j] : other[j]);
        }
      } else {
        Vec<kOut, 8> terms;
        ptx::ldmatrix_x4(terms.words, piece(box, i));
#pragma unroll
        for (int j = 0; j < 8; ++j) values[j] = apply(values[j], terms[j]);
      }
    });
  }

 private:
  static constexpr int kHalf = kColumns / 4;  // Half of the accumulators that a thread has in one box.

  __device__ __forceinline__ SmemAddress piece(SmemAddress box, int i) const {
    return box + Layout::moved(first, (i & 2) * 4, i / 4 * 8 * kSize);
  }

  // Calls body(i, pointer to the box's i-th accumulator) for each piece. A float32 piece is two values from each half
  // of the box. A 16-bit piece is the eight values that one ldmatrix or stmatrix moves.
  template <class Body>
  __device__ __forceinline__ static void for_each_piece(float* subtile, int box_n, Body body) {
#pragma unroll
    for (int i = 0; i < (kSize == 4 ? kHalf : 2 * kHalf); i += kSize == 4 ? 2 : 8)
      body(i, subtile + box_n * 2 * kHalf + i);
  }
};

// Stores a consumer warpgroup's finished accumulators through its smem buffers.
template <Config kConfig>
class TileStore {
 public:
  __device__ __forceinline__ TileStore(const Arguments& arguments, SmemLayout<kConfig> smem, int warp, int first_row)
      : arguments_(arguments), op_(arguments.op), smem_(smem), warp_(warp), first_row_(first_row) {}

  __device__ __forceinline__ void store(Accumulators<kConfig>& acc, WorkTile tile) {
    tile.row = ptx::uniform(tile.row + first_row_);
    tile.row_end = ptx::uniform(tile.row_end), tile.column = ptx::uniform(tile.column);
    if (tile.row >= tile.row_end || tile.column >= op_.n) return defer_nothing();
    const bool ends_group = tile.row_end < op_.m && tile.row + kSubtiles * kSubtileRows > tile.row_end;
    const bool ends_inside_vec = tile.column + kConfig.tile_n > op_.n && op_.n * size_of(op_.out.type) % 16;
    const bool by_vecs = arguments_.stores_by_tma && !ends_inside_vec;
    if constexpr (kConfig.defers_stores())
      if (by_vecs && !ends_group && op_.out.type != DType::kFp32) return defer(acc, tile);
    if (is_store_thread()) ptx::bulk_wait_group_read<0>();
    synchronize();
    if (by_vecs && !ends_group)
      visit_wide(op_.out.type, [&]<DType kOut>() { store_by_tma<OutputBoxes<kConfig, kOut>>(acc, tile); });
    else
      visit_wide(op_.out.type, [&]<DType kOut>() { store_masked<OutputBoxes<kConfig, kOut>>(acc, tile, by_vecs); });
    defer_nothing();
  }

  // A mainloop calls this during its k-th stage. The stages between two stores give TMA time to read the buffers.
  __device__ __forceinline__ void continue_deferred(int k) {
    constexpr int kStagesPerStore = 4;
    if constexpr (kConfig.defers_stores())
      if (deferred_boxes_ > 0 && k % kStagesPerStore == 0) store_deferred();
  }

  // A short mainloop leaves some boxes, and none follows the last tile.
  __device__ __forceinline__ void finish_deferred() {
    if constexpr (kConfig.defers_stores()) {
#pragma unroll 1
      while (deferred_boxes_ > 0) store_deferred();
    }
  }

  // Each tile ends with this unless its stores are deferred. It tells ptxas that the old words are dead, so that the
  // epilogue before it can use their registers.
  __device__ __forceinline__ void defer_nothing() {
    if constexpr (kConfig.defers_stores()) {
#pragma unroll
      for (int i = 0; i < HalfBoxes::kCount * HalfBoxes::kWords; ++i)
        deferred_[i / HalfBoxes::kWords][i % HalfBoxes::kWords] = 0;
      deferred_corner_ = {};
    }
  }

  // The CTA must not exit while TMA is still reading its store buffers.
  __device__ __forceinline__ void drain() const {
    if (is_store_thread()) ptx::bulk_wait_group_read<0>();
  }

 private:
  static constexpr int kSubtiles = kConfig.subtiles(), kBuffers = kConfig.store_buffers;
  static_assert(kBuffers >= 2);
  using HalfBoxes = OutputBoxes<kConfig, DType::kBf16>;  // fp16 has the same layout.

  __device__ __forceinline__ bool is_store_thread() const { return warp_ % 4 == 0 && ptx::elect_sync(); }
  __device__ __forceinline__ void synchronize() const { ptx::bar_sync(1 + warp_ / 4, 128); }
  __device__ __forceinline__ bool reuses_buffers() const { return arguments_.store_buffers == kBuffers; }
  __device__ __forceinline__ SmemAddress buffer(unsigned index) const {
    return smem_.store_buffers(arguments_, warp_ / 4) + (reuses_buffers() ? index % kBuffers : index) * kBoxBytes;
  }

  // Rounds the tile into registers, so that the tensor cores wait only for the rounding and not for the stores.
  __device__ __forceinline__ void defer(const Accumulators<kConfig>& acc, const WorkTile& tile) {
    const auto round = [&]<DType kOut>() {
#pragma unroll
      for (int box = 0; box < HalfBoxes::kCount; ++box) OutputBoxes<kConfig, kOut>::round(deferred_[box], acc, box);
    };
    if (op_.out.type == DType::kBf16)
      round.template operator()<DType::kBf16>();
    else
      round.template operator()<DType::kFp16>();
    deferred_boxes_ = HalfBoxes::kCount;
    deferred_corner_ = corner_of(tile);
  }

  // Stores one deferred box from each buffer, and moves the later boxes to the front.
  __device__ __forceinline__ void store_deferred() {
    static_assert(HalfBoxes::kCount % kBuffers == 0);
    if (is_store_thread()) ptx::bulk_wait_group_read<0>();
    synchronize();
    const HalfBoxes boxes;
#pragma unroll
    for (int i = 0; i < kBuffers; ++i) boxes.write(buffer(i), deferred_[i]);
    ptx::fence_proxy_async();
    synchronize();
    if (is_store_thread()) {
#pragma unroll
      for (int i = 0; i < kBuffers; ++i)
        issue<HalfBoxes>(deferred_corner_, HalfBoxes::kCount - deferred_boxes_ + i, buffer(i));
      ptx::bulk_commit_group();
    }
    __syncwarp();
    deferred_boxes_ -= kBuffers;
#pragma unroll
    for (int i = 0; i < (HalfBoxes::kCount - kBuffers) * HalfBoxes::kWords; ++i)
      deferred_[i / HalfBoxes::kWords][i % HalfBoxes::kWords] =
          deferred_[kBuffers + i / HalfBoxes::kWords][i % HalfBoxes::kWords];
  }

  __device__ __forceinline__ ptx::TmaCoord corner_of(const WorkTile& tile) const {
    ptx::TmaCoord corner = at(tma_coord_of(op_.out, tile.batch_coord), tile.column, tile.row);
#pragma unroll
    for (int& index : corner.outer) index = ptx::uniform(index);
    return corner;
  }

  template <class Boxes>
  __device__ __forceinline__ void issue(ptx::TmaCoord corner, unsigned box, SmemAddress from) const {
    corner.x += box % Boxes::kBoxesN * Boxes::kColumns, corner.y += box / Boxes::kBoxesN * kSubtileRows;
    ptx::tma_store(arguments_.out, corner, from);
  }

  // The barrier after each box signals both that the box is written and that the next box's buffer is free again.
  template <class Boxes>
  __device__ __forceinline__ void store_by_tma(Accumulators<kConfig>& acc, const WorkTile& tile) const {
    const Boxes boxes;
    const ptx::TmaCoord corner = corner_of(tile);
#pragma unroll
    for (int box = 0; box < Boxes::kCount; ++box) {
      boxes.write(buffer(box), acc, box);
      ptx::fence_proxy_async();
      if (box + 1 >= kBuffers && box + 1 < Boxes::kCount && reuses_buffers() && is_store_thread())
        ptx::bulk_wait_group_read<kBuffers - 2>();
      synchronize();
      if (is_store_thread()) {
        issue<Boxes>(corner, box, buffer(box));
        ptx::bulk_commit_group();
      }
    }
  }

  // This path is rare, so its loop stays rolled to keep the code small.
  template <class Boxes>
  __device__ __forceinline__ void store_masked(Accumulators<kConfig>& acc, const WorkTile& tile, bool by_vecs) const {
#pragma unroll 1
    for (unsigned box = 0; box < Boxes::kCount; ++box) {
#pragma unroll
      for (int i = 0; i < Boxes::kCount; ++i)
        if (i == box) Boxes().write(buffer(i), acc, i);
      synchronize();
      const int row = tile.row + box / Boxes::kBoxesN * kSubtileRows,
                column = tile.column + box % Boxes::kBoxesN * Boxes::kColumns;
      char* to = op_.out.address(tile.batch_coord, row, column);
      if (by_vecs)
        copy_out<Boxes, 16>(buffer(box), to, tile.row_end - row, op_.n - column);
      else
        copy_out<Boxes, Boxes::kSize>(buffer(box), to, tile.row_end - row, op_.n - column);
    }
  }

  template <class Boxes, int kUnit>
  __device__ __forceinline__ void copy_out(SmemAddress box, char* to, int rows, int columns) const {
    constexpr int kUnits = Boxes::kWidth / kUnit, kRowStep = 128 / kUnits;
    constexpr int kLoadsInFlight = kUnit == 16 ? 1 : 4;
    const uint32_t thread = ConsumerThread().index;
    const int x = thread % kUnits * (kUnit / Boxes::kSize), first = thread / kUnits;
    to += first * op_.out.row_stride + x * op_.out.column_stride;
    rows = min(rows, kSubtileRows);
    const int own_rows = x < columns ? rows - first : 0;
#pragma unroll 1
    for (int y = 0; y < rows; y += kLoadsInFlight * kRowStep) {
      Unit<kUnit> units[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i)
        units[i] = ptx::ld_shared<Unit<kUnit>>(box + Boxes::Layout::offset(y + i * kRowStep + first, x * Boxes::kSize));
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, to += kRowStep * op_.out.row_stride)
        if (y + i * kRowStep < own_rows) *reinterpret_cast<Unit<kUnit>*>(to) = units[i];
    }
  }

  const Arguments& arguments_;
  const MatmulOp& op_;
  SmemLayout<kConfig> smem_;
  unsigned warp_;  // Counted from the first consumer warp.
  int first_row_;
  int deferred_boxes_ = 0;
  uint32_t deferred_[HalfBoxes::kCount][HalfBoxes::kWords] = {};
  ptx::TmaCoord deferred_corner_{};
};

// One consumer thread's share of one tile, as run_epilogue's Fragment. Each step also waits for, and then releases, the
// pipeline slot that brings its operands.
template <Config kConfig>
struct EpilogueFragment {
  static constexpr int kSubtiles = kConfig.subtiles();

  const Arguments& arguments;
  SmemLayout<kConfig> smem;
  TileStore<kConfig>& tile_store;
  Accumulators<kConfig>& acc;
  StageConsumer& stages;
  Pipeline& vectors;
  int queue_slot, k_size, first_row, ping_pong_id;
  // The scales of A and B for this thread's first row and column. The bias follows the scales of B.
  SmemAddress rows, columns;

  template <class Steps>
  __device__ __forceinline__ void with_vectors(Steps steps) {
    if (!arguments.has_vectors) return;
    vectors.consumer_wait();
    if (k_size) {
      rows = smem.vectors(ping_pong_id) + 4 * (first_row + ConsumerThread().row());
      columns = smem.vectors(ping_pong_id) + 4 * (kConfig.tile_m + ConsumerThread().column());
      steps(*this);
    }
    vectors.consumer_release(0);
  }

  // Waiting for C and for the store buffers does not depend on the dtype, so each step dispatches on it for itself.
  template <class Steps>
  __device__ __forceinline__ void with_output(Steps steps) const {
    steps(*this);
  }

  template <class Op>
  __device__ __forceinline__ void apply_scales(Op apply) const {
    if (!kConfig.scales_along_k() && arguments.op.scales_at_end()) {
      float a_scales[2 * kSubtiles];
#pragma unroll
      for (int i = 0; i < 2 * kSubtiles; ++i)
        a_scales[i] = ptx::ld_shared<float>(rows + 4 * (i / 2 * kSubtileRows + i % 2 * 8));
      const auto scale = [&](float value, int row, float b_scale) { return apply(value, a_scales[row], b_scale); };
      if (arguments.op.b.rows_per_scale >= arguments.op.n) {
        const float only = ptx::ld_shared<float>(columns);
        update([&](int) { return float2{only, only}; }, scale);
      } else {
        update([&](int offset) { return ptx::ld_shared<float2>(columns + offset); }, scale);
      }
    }
  }

  template <class Op>
  __device__ __forceinline__ void apply_bias(Op apply) const {
    if (!arguments.op.bias.data) return;
    update([&](int offset) { return ptx::ld_shared<float2>(columns + 4 * kConfig.tile_n + offset); },
           [&](float value, int, float bias) { return apply(value, bias); });
  }

  // C arrives through the operands' stages, so the other ping-pong warpgroup may start only after C has been read.
  template <class Op>
  __device__ __forceinline__ void apply_c(Op apply) const {
    if (!arguments.c_stages) return;
    visit_wide(arguments.op.out.type, [&]<DType kOut>() {
      using Boxes = OutputBoxes<kConfig, kOut>;
      // With 128 accumulators or more, swapping halves would make ptxas spill.
      const Boxes boxes(sizeof acc < 128 * sizeof(float));
      constexpr int kBoxes = c_boxes(kConfig, kOut);
#pragma unroll
      for (int box_n = 0; box_n < Boxes::kBoxesN; box_n += kBoxes) {
        const int stage = stages.consumer_wait();
#pragma unroll
        for (int i = 0; i < kBoxes * kSubtiles; ++i) {
          const int box = i / kSubtiles, subtile = i % kSubtiles;
          const int row = box * kConfig.tile_m + first_row + subtile * kSubtileRows;
          boxes.read(smem.a(stage) + row * Boxes::kWidth, acc[subtile], box_n + box, apply);
          ptx::pin(acc[subtile]);
        }
        ptx::fence_proxy_async();  // Orders these reads before TMA's next write to the stage.
        stages.consumer_release(stage);
      }
    });
    smem.signal_order_barrier(ping_pong_id);
  }

  // The tile's position stays in the queue until now, so that it takes no registers during the mainloop.
  __device__ __forceinline__ void store() const {
    const WorkTile tile = smem.read_tile(queue_slot);
    smem.tile_queue().consumer_release(queue_slot);
    tile_store.store(acc, tile);
  }

  // Sets each accumulator to change(accumulator, index among this thread's rows, value for its column). pair_at(byte
  // offset) gives the values for two neighbouring columns.
  template <class PairAt, class Change>
  __device__ __forceinline__ void update(PairAt pair_at, Change change) const {
#pragma unroll
    for (int i = 0; i < kConfig.tile_n / 2; i += 4) {
      const float2 pair = pair_at(8 * i);
#pragma unroll
      for (int j = 0; j < 4 * kSubtiles; ++j) {
        float& value = acc[j / 4][i + j % 4];
        value = change(value, j / 2, j % 2 ? pair.y : pair.x);
      }
    }
  }
};

}  // namespace mixprec::cuda::gemm::sm90
