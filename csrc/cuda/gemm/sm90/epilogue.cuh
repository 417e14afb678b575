// From a consumer's totals to the output: scales, bias and addend in registers, then swizzled boxes of 64 rows.
//
// A box leaves by TMA, which drains while the next tile is multiplied. An output that TMA cannot describe, or
// would overrun, leaves the same boxes by masked stores, as do the last rows of a group.
#pragma once

#include "cuda/gemm/sm90/mainloop.cuh"

namespace mixprec::cuda::gemm::sm90 {

// TMA clips stores only to 16 bytes, so tiles at the end of other rows still take masked stores.
inline bool can_store_by_tma(const MatmulOp& op) {
  bool forward = op.out.row_stride > 0 || op.m == 1;
  for (const int64_t stride : op.out.batch_strides) forward &= stride >= 0;
  return forward && op.out.has_aligned_rows(16);
}

// How a slab's totals are cut into boxes, and those into the pieces that one instruction moves.
template <Kernel kKernel, DType kOut>
struct Boxes {
  static constexpr int kSize = size_of(kOut), kWidth = output_box_bytes(kKernel, kOut), kColumns = kWidth / kSize;
  static constexpr int kAcross = boxes_across(kKernel, kOut), kCount = kKernel.slabs() * kAcross;
  using Layout = Swizzled<kSlabRows, kWidth>;

  // In float32, four rows are moved at once, and the swizzle puts them two by two in the same banks. So one row of each
  // such two takes the halves of a box in the other order.
  bool swaps;
  uint32_t first;  // Where this thread's first piece lies in a box.

  __device__ __forceinline__ explicit Boxes(bool may_swap = true, Thread thread = {})
      : swaps(may_swap && thread.row() & 128 / kWidth),
        first(kSize == 4 ? Layout::offset(thread.row(), 4 * thread.column() + swaps * kWidth / 2)
                         : Layout::offset(thread.index / 32 * 16 + thread.index % 16, thread.index % 32 / 16 * 16)) {}

  __device__ __forceinline__ void write(SmemAddress box, Totals<kKernel>& totals, int index) const {
    for_each_piece(totals[index / kAcross], index % kAcross, [&](int i, const float* values) {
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

  __device__ __forceinline__ void add(SmemAddress box, float* slab, int across) const {
    for_each_piece(slab, across, [&](int i, float* values) {
      if constexpr (kSize == 4) {
        using Pair = Vec<kOut, 2>;
        const Pair one = ptx::ld_shared<Pair>(piece(box, i)), other = ptx::ld_shared<Pair>(piece(box, i + kHalf));
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          values[j] = add_term(values[j], swaps ? other[j] : one[j]);
          values[kHalf + j] = add_term(values[kHalf + j], swaps ? one[j] : other[j]);
        }
      } else {
        Vec<kOut, 8> terms;
        ptx::ldmatrix_x4(terms.words, piece(box, i));
#pragma unroll
        for (int j = 0; j < 8; ++j) values[j] = add_term(values[j], terms[j]);
      }
    });
  }

 private:
  static constexpr int kHalf = kColumns / 4;  // Of a thread's totals in a box.

  __device__ __forceinline__ SmemAddress piece(SmemAddress box, int i) const {
    return box + Layout::moved(first, (i & 2) * 4, i / 4 * 8 * kSize);
  }

  // Calls body(i, totals from the box's i-th): for two float32 in each half, else for eight, as ldmatrix moves them.
  template <class Body>
  __device__ __forceinline__ static void for_each_piece(float* slab, int across, Body body) {
#pragma unroll
    for (int i = 0; i < (kSize == 4 ? kHalf : 2 * kHalf); i += kSize == 4 ? 2 : 8)
      body(i, slab + across * 2 * kHalf + i);
  }
};

template <Kernel kKernel>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Arguments& arguments, SharedLayout<kKernel> shared, int warp, int first_row)
      : arguments_(arguments), op_(arguments.op), shared_(shared), warp_(warp), first_row_(first_row) {}

  __device__ __forceinline__ void scale_and_add_bias(Totals<kKernel>& totals, int team) const {
    const SmemAddress rows = shared_.vectors(team) + 4 * (first_row_ + Thread().row());
    const SmemAddress columns = shared_.vectors(team) + 4 * (kKernel.tile_m + Thread().column());
    if (!kKernel.scales_along_k() && op_.scales_at_end()) {
      float scales[2 * kSlabs];
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i)
        scales[i] = ptx::ld_shared<float>(rows + 4 * (i / 2 * kSlabRows + i % 2 * 8));
      const auto scale = [&](float total, int row, float column) {
        return apply_scale(total, combine_scales(scales[row], column));
      };
      if (op_.b.rows_per_scale >= op_.n) {
        const float only = ptx::ld_shared<float>(columns);
        update(totals, [&](int) { return float2{only, only}; }, scale);
      } else {
        update(totals, [&](int offset) { return ptx::ld_shared<float2>(columns + offset); }, scale);
      }
    }
    if (op_.bias.data)
      update(
          totals, [&](int offset) { return ptx::ld_shared<float2>(columns + 4 * kKernel.tile_n + offset); },
          [](float total, int, float bias) { return add_term(total, bias); });
  }

  __device__ __forceinline__ void add_addend(Totals<kKernel>& totals, StageReader& stages) const {
    visit_wide(op_.out.type, [&]<DType kOut>() {
      using Cut = Boxes<kKernel, kOut>;
      const Cut cut(sizeof totals < 192 * sizeof(float));  // So many totals leave no registers to swap in.
      constexpr int kBoxes = addend_boxes(kKernel, kOut);
#pragma unroll
      for (int across = 0; across < Cut::kAcross; across += kBoxes) {
        const int stage = stages.acquire();
#pragma unroll
        for (int i = 0; i < kBoxes * kSlabs; ++i) {
          const int box = i / kSlabs, slab = i % kSlabs, row = box * kKernel.tile_m + first_row_ + slab * kSlabRows;
          cut.add(shared_.a(stage) + row * Cut::kWidth, totals[slab], across + box);
          ptx::pin(totals[slab]);
        }
        ptx::fence_proxy_async();  // These reads come before TMA's next write.
        stages.release(stage);
      }
    });
  }

  __device__ __forceinline__ void store(Totals<kKernel>& totals, Tile tile) const {
    tile.row = ptx::uniform(tile.row + first_row_);
    tile.row_end = ptx::uniform(tile.row_end), tile.column = ptx::uniform(tile.column);
    if (tile.row >= tile.row_end || tile.column >= op_.n) return;
    const bool ends_group = tile.row_end < op_.m && tile.row + kSlabs * kSlabRows > tile.row_end;
    const bool ends_in_chunk = tile.column + kKernel.tile_n > op_.n && op_.n * size_of(op_.out.type) % 16;
    const bool by_chunks = arguments_.stores_by_tma && !ends_in_chunk;
    if (issues()) ptx::bulk_wait_group_read<0>();
    synchronize();
    if (by_chunks && !ends_group)
      visit_wide(op_.out.type, [&]<DType kOut>() { store_by_tma<Boxes<kKernel, kOut>>(totals, tile); });
    else
      visit_wide(op_.out.type, [&]<DType kOut>() { store_masked<Boxes<kKernel, kOut>>(totals, tile, by_chunks); });
  }

  // The block's memory must outlive its stores' reads of it.
  __device__ __forceinline__ void drain() const {
    if (issues()) ptx::bulk_wait_group_read<0>();
  }

 private:
  static constexpr int kSlabs = kKernel.slabs(), kBuffers = kKernel.store_buffers;
  static_assert(kBuffers >= 2);

  __device__ __forceinline__ bool issues() const { return warp_ % 4 == 0 && ptx::elect_sync(); }
  __device__ __forceinline__ void synchronize() const { ptx::bar_sync(1 + warp_ / 4, 128); }
  __device__ __forceinline__ bool reuses_buffers() const { return arguments_.store_buffers == kBuffers; }
  __device__ __forceinline__ SmemAddress buffer(unsigned index) const {
    return shared_.store_buffers(arguments_, warp_ / 4) + (reuses_buffers() ? index % kBuffers : index) * kBoxBytes;
  }

  // total = change(total, which of this thread's rows, its column's value), with values from pair_at(byte offset).
  template <class PairAt, class Change>
  __device__ __forceinline__ static void update(Totals<kKernel>& totals, PairAt pair_at, Change change) {
#pragma unroll
    for (int i = 0; i < kKernel.tile_n / 2; i += 4) {
      const float2 pair = pair_at(8 * i);
#pragma unroll
      for (int j = 0; j < 4 * kSlabs; ++j) {
        float& total = totals[j / 4][i + j % 4];
        total = change(total, j / 2, j % 2 ? pair.y : pair.x);
      }
    }
  }

  // One barrier says both that a box is written and that the next one's buffer is free again.
  template <class Cut>
  __device__ __forceinline__ void store_by_tma(Totals<kKernel>& totals, const Tile& tile) const {
    const Cut cut;
    ptx::TmaCoord matrix = corner_of(op_.out, tile.place);
#pragma unroll
    for (int& index : matrix.outer) index = ptx::uniform(index);
#pragma unroll
    for (int box = 0; box < Cut::kCount; ++box) {
      cut.write(buffer(box), totals, box);
      ptx::fence_proxy_async();
      if (box + 1 >= kBuffers && box + 1 < Cut::kCount && reuses_buffers() && issues())
        ptx::bulk_wait_group_read<kBuffers - 2>();
      synchronize();
      if (issues()) {
        const int column = tile.column + box % Cut::kAcross * Cut::kColumns;
        ptx::tma_store(arguments_.out, at(matrix, column, tile.row + box / Cut::kAcross * kSlabRows), buffer(box));
        ptx::bulk_commit_group();
      }
    }
  }

  // A rolled loop, to keep rare code small.
  template <class Cut>
  __device__ __forceinline__ void store_masked(Totals<kKernel>& totals, const Tile& tile, bool by_chunks) const {
#pragma unroll 1
    for (unsigned box = 0; box < Cut::kCount; ++box) {
#pragma unroll
      for (int i = 0; i < Cut::kCount; ++i)
        if (i == box) Cut().write(buffer(i), totals, i);
      synchronize();
      const int row = tile.row + box / Cut::kAcross * kSlabRows,
                column = tile.column + box % Cut::kAcross * Cut::kColumns;
      char* to = op_.out.address(tile.place, row, column);
      if (by_chunks)
        copy_out<Cut, 16>(buffer(box), to, tile.row_end - row, op_.n - column);
      else
        copy_out<Cut, Cut::kSize>(buffer(box), to, tile.row_end - row, op_.n - column);
    }
  }

  template <class Cut, int kUnit>
  __device__ __forceinline__ void copy_out(SmemAddress box, char* to, int rows, int columns) const {
    constexpr int kUnits = Cut::kWidth / kUnit, kRowStep = 128 / kUnits;
    constexpr int kBatch = kUnit == 16 ? 1 : 4;  // Loads in flight.
    const uint32_t thread = Thread().index;
    const int x = thread % kUnits * (kUnit / Cut::kSize), first = thread / kUnits;
    to += first * op_.out.row_stride + x * op_.out.column_stride;
    rows = min(rows, kSlabRows);
    const int own_rows = x < columns ? rows - first : 0;
#pragma unroll 1
    for (int y = 0; y < rows; y += kBatch * kRowStep) {
      Unit<kUnit> units[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        units[i] = ptx::ld_shared<Unit<kUnit>>(box + Cut::Layout::offset(y + i * kRowStep + first, x * Cut::kSize));
#pragma unroll
      for (int i = 0; i < kBatch; ++i, to += kRowStep * op_.out.row_stride)
        if (y + i * kRowStep < own_rows) *reinterpret_cast<Unit<kUnit>*>(to) = units[i];
    }
  }

  const Arguments& arguments_;
  const MatmulOp& op_;
  SharedLayout<kKernel> shared_;
  unsigned warp_;  // Among the consumers.
  int first_row_;
};

}  // namespace mixprec::cuda::gemm::sm90
