// The epilogue for totals that lie four to a thread along a row: scales, bias, addend, one rounding, and the store.
#pragma once

#include <array>

#include "cuda/gemm/common.cuh"

namespace mixprec::cuda::gemm {

class DirectEpilogue {
 public:
  // `column` is a multiple of 4.
  __device__ __forceinline__ DirectEpilogue(const MatmulOp& op, const WorkTile& tile, int column)
      : op_(op),
        tile_(tile),
        column_(column),
        columns_(op.n - column),
        scaled_(op.scales_at_end() && tile.k_size),
        biased_(op.bias.data && tile.k_size) {
    if (scaled_) load_scales(column_scales_, op.b, tile.batch_coord, column, 1, op.n);
    if (biased_) load_bias(bias_, op, tile.batch_coord, column, 1);
  }

  // totals[i] belongs to row + i * step.
  template <int kRows>
  __device__ __forceinline__ void store(float (&acc)[kRows][4], int row, int step) const {
    if (scaled_) {
      float scales[kRows];
      load_scales(scales, op_.a, tile_.batch_coord, row, step, op_.m);
      update(acc, [&](float value, int i, int j) {
        return apply_scale(value, combine_scales(scales[i], column_scales_[j]));
      });
    }
    if (biased_) update(acc, [&](float value, int, int j) { return add_term(value, bias_[j]); });
    const auto count = [&](int i) { return row + i * step < tile_.row_end ? columns_ : 0; };
    visit_wide(op_.out.type, [&]<DType kOut>() {
      if (op_.c.data) {
        Vec<kOut, 4> terms[kRows];
        const int64_t pitch = op_.c.row_stride / size_of(kOut);
        load_vecs(terms, op_.c.address(tile_.batch_coord, row, column_), columns_ >= 4,
                  [&](int i) { return VecRange{i * step * pitch, count(i)}; });
        update(acc, [&](float value, int i, int j) { return add_term(value, terms[i][j]); });
      }
      char* const first = op_.out.address(tile_.batch_coord, row, column_);
      if (columns_ >= 4 && op_.out.has_aligned_rows(4 * size_of(kOut))) {
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          if (count(i)) convert_rn<kOut>(acc[i]).store(first + i * step * op_.out.row_stride, 0);
      } else {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          using Element = Unit<size_of(kOut)>;
          const auto elements = bit_cast<std::array<Element, 4>>(convert_rn<kOut>(acc[i]));
#pragma unroll
          for (int j = 0; j < 4; ++j)
            if (j < count(i))
              *reinterpret_cast<Element*>(first + i * step * op_.out.row_stride + j * op_.out.column_stride) =
                  elements[j];
        }
      }
    });
  }

 private:
  template <int kRows, class Change>
  __device__ __forceinline__ static void update(float (&acc)[kRows][4], Change change) {
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) acc[i / 4][i % 4] = change(acc[i / 4][i % 4], i / 4, i % 4);
  }

  const MatmulOp& op_;
  const WorkTile& tile_;
  int column_, columns_;  // The second counts to the end of the row.
  bool scaled_, biased_;
  float column_scales_[4], bias_[4];
};

}  // namespace mixprec::cuda::gemm
