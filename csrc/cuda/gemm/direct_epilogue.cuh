// The epilogue of the mma.sync kernels and of split-K's reduction. Each thread holds four consecutive columns of some
// rows, and reads its operands from global memory and stores its results there directly.
#pragma once

#include <array>

#include "cuda/gemm/common.cuh"

namespace mixprec::cuda::gemm {

class DirectEpilogue {
 public:
  // Loads the scales of B and the bias for the four columns from `column`, which is a multiple of 4.
  __device__ __forceinline__ DirectEpilogue(const MatmulOp& op, const WorkTile& tile, int column)
      : op_(op),
        tile_(tile),
        column_(column),
        columns_(op.n - column),
        has_scales_(op.scales_at_end() && tile.range.size),
        has_bias_(op.bias.data && tile.range.size) {
    if (has_scales_) load_scales(b_scales_, op.b, tile.batch_coord, column, 1, op.n);
    if (has_bias_) load_bias(bias_, op, tile.batch_coord, column, 1);
  }

  // acc[i] holds the accumulators of row `row + i * step`.
  template <int kRows>
  __device__ __forceinline__ void run(float (&acc)[kRows][4], int row, int step) const {
    run_epilogue(Fragment<kRows>{*this, op_, acc, row, step});
  }

 private:
  template <int kRows, DType kOut>
  struct Output;

  // See run_epilogue.
  template <int kRows>
  struct Fragment {
    const DirectEpilogue& owner;
    const MatmulOp& op;
    float (&acc)[kRows][4];
    int row, step;

    // has_scales_ and has_bias_ are already false for the rows after the last group.
    template <class Steps>
    __device__ __forceinline__ void with_vectors(Steps steps) const {
      steps(*this);
    }

    template <class Op>
    __device__ __forceinline__ void apply_scales(Op apply) const {
      if (!owner.has_scales_) return;
      float a_scales[kRows];
      load_scales(a_scales, op.a, owner.tile_.batch_coord, row, step, op.m);
      update([&](float value, int i, int j) { return apply(value, a_scales[i], owner.b_scales_[j]); });
    }

    template <class Op>
    __device__ __forceinline__ void apply_bias(Op apply) const {
      if (owner.has_bias_) update([&](float value, int, int j) { return apply(value, owner.bias_[j]); });
    }

    template <class Steps>
    __device__ __forceinline__ void with_output(Steps steps) const {
      visit_wide(op.out.type, [&]<DType kOut>() { steps(Output<kRows, kOut>{*this}); });
    }

    template <class Change>
    __device__ __forceinline__ void update(Change change) const {
#pragma unroll
      for (int i = 0; i < 4 * kRows; ++i) acc[i / 4][i % 4] = change(acc[i / 4][i % 4], i / 4, i % 4);
    }
  };

  template <int kRows, DType kOut>
  struct Output : Fragment<kRows> {
    using Base = Fragment<kRows>;
    using Base::acc, Base::op, Base::owner, Base::row, Base::step;

    template <class Op>
    __device__ __forceinline__ void apply_c(Op apply) const {
      if (!op.c.data) return;
      Vec<kOut, 4> c[kRows];
      const int64_t pitch = op.c.row_stride / size_of(kOut);
      load_vecs(c, address_in(op.c), owner.columns_ >= 4, [&](int i) { return VecRange{i * step * pitch, count(i)}; });
      this->update([&](float value, int i, int j) { return apply(value, c[i][j]); });
    }

    __device__ __forceinline__ void store() const {
      char* const first = address_in(op.out);
      if (owner.columns_ >= 4 && op.out.has_aligned_rows(4 * size_of(kOut))) {
#pragma unroll
        for (int i = 0; i < kRows; ++i)
          if (count(i)) convert_rn<kOut>(acc[i]).store(first + i * step * op.out.row_stride, 0);
      } else {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          using Element = Unit<size_of(kOut)>;
          const auto elements = bit_cast<std::array<Element, 4>>(convert_rn<kOut>(acc[i]));
#pragma unroll
          for (int j = 0; j < 4; ++j)
            if (j < count(i))
              *reinterpret_cast<Element*>(first + i * step * op.out.row_stride + j * op.out.column_stride) =
                  elements[j];
        }
      }
    }

    __device__ __forceinline__ char* address_in(const Matrices& matrices) const {
      return matrices.address(owner.tile_.batch_coord, row, owner.column_);
    }

    // The columns from this thread's first to the end of its i-th row, or 0 if that row is outside the tile's group.
    __device__ __forceinline__ int count(int i) const {
      return row + i * step < owner.tile_.row_end ? owner.columns_ : 0;
    }
  };

  const MatmulOp& op_;
  const WorkTile& tile_;
  int column_;
  int columns_;  // The columns from column_ to the end of the row.
  bool has_scales_, has_bias_;
  float b_scales_[4], bias_[4];
};

}  // namespace mixprec::cuda::gemm
