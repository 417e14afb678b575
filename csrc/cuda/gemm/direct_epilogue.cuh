// The epilogue for totals that lie four to a thread along a row: scales, bias, addend, one rounding, and the store.
#pragma once

#include <array>

#include "cuda/gemm/common.cuh"

namespace mixprec::cuda::gemm {

class Finisher {
 public:
  // `column` is a multiple of 4.
  __device__ __forceinline__ Finisher(const MatmulOp& op, const Tile& tile, int column)
      : op_(op),
        tile_(tile),
        column_(column),
        columns_(op.n - column),
        scaled_(op.scales_at_end() && tile.depth),
        biased_(op.bias.data && tile.depth) {
    if (scaled_) load_scales(column_scales_, op.b, tile.place, column, 1, op.n);
    if (biased_) load_bias(bias_, op, tile.place, column, 1);
  }

  // totals[i] belongs to row + i * step.
  template <int kRows>
  __device__ __forceinline__ void finish(float (&totals)[kRows][4], int row, int step) const {
    if (scaled_) {
      float scales[kRows];
      load_scales(scales, op_.a, tile_.place, row, step, op_.m);
      update(totals, [&](float total, int i, int j) {
        return apply_scale(total, combine_scales(scales[i], column_scales_[j]));
      });
    }
    if (biased_) update(totals, [&](float total, int, int j) { return add_term(total, bias_[j]); });
    const auto count = [&](int i) { return row + i * step < tile_.row_end ? columns_ : 0; };
    visit_wide(op_.out.type, [&]<DType kOut>() {
      if (op_.c.data) {
        Vec<kOut, 4> terms[kRows];
        const int64_t pitch = op_.c.row_stride / size_of(kOut);
        load_vecs(terms, op_.c.address(tile_.place, row, column_), columns_ >= 4,
                  [&](int i) { return VecRange{i * step * pitch, count(i)}; });
        update(totals, [&](float total, int i, int j) { return add_term(total, terms[i][j]); });
      }
      char* const first = op_.out.address(tile_.place, row, column_);
      if (columns_ >= 4 && op_.out.has_aligned_rows(4 * size_of(kOut))) {
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          if (count(i)) convert_rn<kOut>(totals[i]).store(first + i * step * op_.out.row_stride, 0);
      } else {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          using Element = Unit<size_of(kOut)>;
          const auto elements = bit_cast<std::array<Element, 4>>(convert_rn<kOut>(totals[i]));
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
  __device__ __forceinline__ static void update(float (&totals)[kRows][4], Change change) {
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) totals[i / 4][i % 4] = change(totals[i / 4][i % 4], i / 4, i % 4);
  }

  const MatmulOp& op_;
  const Tile& tile_;
  int column_, columns_;  // The second counts to the end of the row.
  bool scaled_, biased_;
  float column_scales_[4], bias_[4];
};

}  // namespace mixprec::cuda::gemm
