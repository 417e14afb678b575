// Pairwise sums and scans across rows.
//
// A thread sums one vector of columns over eight rows. Up to eight threads, in different warps, make a segment, and
// combine their subtrees through smem. A scan then adds the subtrees of earlier segments, which earlier launches
// computed.
#include "cuda/common/fast_divmod.cuh"
#include "cuda/reduce/pairwise_sum.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kRows = 1 << kColumnRowsShift;

struct ColumnPlan {
  FastDivmod vecs_across, segments;
  int down_shift;  // log2 of the number of threads that share a segment.
  bool vectorised;
};

template <DType kSource, SumPass::Adder kAdder, bool kScan>
__global__ void __launch_bounds__(kSumThreads)
    sum_columns_kernel(const __grid_constant__ SumPass pass, const __grid_constant__ ColumnPlan plan) {
  constexpr int kCount = kSumVecLength<kSource, kScan>;
  const int across = kSumThreads >> plan.down_shift, down = 1 << plan.down_shift;
  const int y = threadIdx.x * down / kSumThreads;
  // A scan starts with the last rows, which are still in L2.
  const uint32_t cta = kScan ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  int64_t outer_index = int64_t(cta) * across + (threadIdx.x & (across - 1));
  const int64_t column = plan.vecs_across.divmod(outer_index) * kCount, segment = plan.segments.divmod(outer_index);
  const int64_t inner = pass.op.inner, start = segment << pass.segment_shift, first_row = start + y * kRows;
  const int columns = outer_index < pass.op.outer ? min<int64_t>(inner - column, kCount) : 0;
  const int rows = min<int64_t>(pass.length - first_row, kRows);
  const int64_t origin = (outer_index * pass.length + first_row) * inner + column;

  const auto range = [&](int row) { return VecRange{origin + row * inner, row < rows ? columns : 0}; };
  const auto draw = [&](int64_t row, int i) {
    return ScalarDraw{pass.op.philox, pass.counter_of(outer_index, row, column + i)};
  };
  pdl_wait();
  Vec<kSource, kCount> vecs[kRows];
  load_vecs(vecs, pass.source.data, plan.vectorised, range);

  with_adder<kAdder, kScan>(pass, vecs, [&]<class Adder>(const Adder adder, bool squares) {
    using Scalar = typename Adder::Scalar;
    __shared__ Scalar subtrees[kCount][kSumThreads];
    Scalar sums[kCount][kRows];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const Scalar x = vecs[row][i];
        sums[i][row] = adder.term(squares ? x * x : x, draw(first_row + row, i));
      }
      scan_values(adder, sums[i], [&](int row) { return draw(first_row + row, i); });
    }

    // The last thread of each left subtree holds its total as its own last running sum.
    const auto add_left = [&](int i, Scalar left, int64_t right_row) {
#pragma unroll
      for (int row = kScan ? 0 : kRows - 1; row < kRows; ++row)
        sums[i][row] = adder.add(left, sums[i][row], draw(right_row, i));
    };
#pragma unroll 1
    for (int half = 1; half < down; half *= 2) {
      const int place_in_pair = y & (2 * half - 1);
      if (place_in_pair == half - 1) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) subtrees[i][threadIdx.x] = sums[i][kRows - 1];
      }
      __syncthreads();
      if (kScan ? place_in_pair >= half : place_in_pair == 2 * half - 1) {
        const int left = threadIdx.x - (place_in_pair - half + 1) * across;
#pragma unroll
        for (int i = 0; i < kCount; ++i) add_left(i, subtrees[i][left], start + (y & -half) * kRows);
      }
    }

    if constexpr (kScan) {
      pass.for_each_subtree(outer_index, segment, column, [&](int64_t position, int64_t right_row) {
        Vec<sizeof(Scalar) == 4 ? DType::kFp32 : DType::kFp64, kCount> left[1];
        if constexpr (sizeof left > 16)
          left[0] = left[0].load_partial(pass.subtrees, position, columns);
        else
          load_vecs(left, pass.subtrees, plan.vectorised, [&](int) { return VecRange{position, columns}; });
#pragma unroll
        for (int i = 0; i < kCount; ++i) add_left(i, left[0][i], right_row);
      });
      put_sums<true, kRows, kCount>(pass, [&](int row, int i) { return sums[i][row]; }, range, plan.vectorised);
    } else if (y == down - 1) {
      // The next pass of a norm reads float64.
      using Total = std::conditional_t<kAdder == SumPass::kSquares, double, Scalar>;
      const VecRange to{(outer_index * pass.segments() + segment) * inner + column, columns};
      put_sums<false, 1, kCount>(
          pass, [&](int, int i) { return Total(sums[i][kRows - 1]); }, [&](int) { return to; }, plan.vectorised);
    }
  });
}

}  // namespace

void sum_columns(const SumPass& pass, Stream stream) {
  visit_pass(pass, [&]<DType kSource, SumPass::Adder kAdder, bool kScan>() {
    constexpr int kCount = kSumVecLength<kSource, kScan>;
    const int64_t vecs_across = ceil_div(pass.op.inner, kCount);
    const int down_shift = max(pass.segment_shift - kColumnRowsShift, 0);
    const bool vectorised = is_aligned(pass.source.data, kCount * size_of(kSource)) &&
                            is_aligned(pass.target.data, 16) && pass.op.inner % kCount == 0;
    launch_pdl(sum_columns_kernel<kSource, kAdder, kScan>,
               {ceil_div(pass.op.outer * pass.segments() * vecs_across, kSumThreads >> down_shift), kSumThreads},
               stream, pass, {vecs_across, pass.segments(), down_shift, vectorised});
  });
}

}  // namespace mixprec::cuda
