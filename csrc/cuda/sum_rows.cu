// Pairwise sums along the contiguous axis. Segments lie side by side, each padded to a power of two of chunks, and a
// block takes the next 2^row_shift elements of that. The tree climbs from a chunk's elements to the lanes of a warp,
// then to a thread's chunks, then to the warps, and stops at the segment's size.
#include "cuda/adding.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kWarps = kSumThreads / 32;

struct RowPlan {
  Divisor segments;  // Of a row. Where there are several, a block has one.
  int slot_shift;    // log2 of a segment's chunks.
  bool aligned;      // Every row starts on a chunk, in the source and in a scan's target.
};

template <Type kSource, SumPass::Adder kAdder, bool kScan>
__global__ void __launch_bounds__(kSumThreads)
    sum_rows_kernel(const __grid_constant__ SumPass pass, const __grid_constant__ RowPlan plan) {
  constexpr int kCount = kSumChunk<kSource, kScan>, kSlots = (1 << row_shift(kSource)) / kCount;
  constexpr int kChunks = kSlots / kSumThreads;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, slots = 1 << plan.slot_shift;
  const int64_t first_segment = int64_t(blockIdx.x) * (kSlots >> plan.slot_shift);
  int64_t first_row = first_segment;
  const int64_t segment = plan.segments.peel(first_row), start = segment << pass.segment_shift;
  const int rows = lesser<int64_t>(pass.op.outer - first_row, kSlots >> plan.slot_shift);
  const int length = lesser<int64_t>(pass.length - start, slots * kCount);
  const bool vectorised = plan.aligned && length % kCount == 0;

  const auto slot_of = [&](int c) { return (warp * kChunks + c) * 32 + lane; };
  const auto place = [&](int c) {
    const int row = slot_of(c) >> plan.slot_shift, offset = (slot_of(c) & (slots - 1)) * kCount;
    return ChunkPlace{first_row * pass.length + start + (row * length + offset), row < rows ? length - offset : 0};
  };
  const auto draw = [&](int slot, int i = 0) {
    const int64_t index = start + (slot & (slots - 1)) * kCount + i;
    return ScalarDraw{pass.op.noise, pass.counter_of(first_row + (slot >> plan.slot_shift), index, 0)};
  };
  Chunk<kSource, kCount> chunks[kChunks];
  load_chunks(chunks, pass.source.data, vectorised, place);

  with_adder<kAdder>(pass, chunks, [&]<class Adder>(const Adder adder, bool squares) {
    using Scalar = typename Adder::Scalar;
    __shared__ Scalar warp_totals[kWarps];
    Scalar sums[kChunks][kCount], totals[kChunks] = {};
    const auto add_left = [&](int c, Scalar left, ScalarDraw noise) {
      if constexpr (kScan) {
#pragma unroll
        for (Scalar& sum : sums[c]) sum = adder.add(left, sum, noise);
      }
    };
    // Joins the subtrees of `half` slots that hold chunk c and its sibling. Additions commute, so both sides agree.
    const auto join = [&](int c, int half, Scalar other) {
      const ScalarDraw noise = draw((slot_of(c) & -half) | half);
      if (slot_of(c) & half) add_left(c, other, noise);
      return adder.add(other, totals[c], noise);
    };

#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Scalar x = chunks[c][i];
        sums[c][i] = adder.term(squares ? x * x : x, draw(slot_of(c), i));
      }
      scan_values(adder, sums[c], [&](int i) { return draw(slot_of(c), i); });
      totals[c] = sums[c][kCount - 1];
    }
#pragma unroll
    for (int half = 1; half < 32; half *= 2) {
      if (half >= slots) break;
#pragma unroll
      for (int c = 0; c < kChunks; ++c) totals[c] = join(c, half, __shfl_xor_sync(kAllLanes, totals[c], half));
    }
#pragma unroll
    for (int half = 1; half < kChunks; half *= 2) {
      if (32 * half >= slots) break;
#pragma unroll
      for (int right = half; right < kChunks; right += 2 * half) {
        const ScalarDraw noise = draw(slot_of(right) - lane);
#pragma unroll
        for (int c = right; c < right + half; ++c) add_left(c, totals[right - half], noise);
        totals[right - half] = adder.add(totals[right - half], totals[right], noise);
      }
    }
    if (slots > 32 * kChunks) {
      if (lane == 0) warp_totals[warp] = totals[0];
      __syncthreads();
      Scalar total = warp_totals[lane % kWarps];  // Each warp climbs the rest of the tree, a lane for each leaf.
#pragma unroll
      for (int half = 1; half < kWarps; half *= 2) {
        if (32 * kChunks * half >= slots) break;
        const auto draw_of = [&](int leaf) { return draw(((leaf & -half) | half) * 32 * kChunks); };
        const Scalar other = __shfl_xor_sync(kAllLanes, total, half), sibling = __shfl_sync(kAllLanes, other, warp);
#pragma unroll
        for (int c = 0; c < kChunks && (warp & half); ++c) add_left(c, sibling, draw_of(warp));
        total = adder.add(other, total, draw_of(lane % kWarps));
      }
      totals[0] = __shfl_sync(kAllLanes, total, warp);
    }

    if constexpr (kScan) {
      pass.for_each_subtree(first_row, segment, 0, [&](int64_t position, int64_t right) {
        const Scalar left = reinterpret_cast<const Scalar*>(pass.subtrees)[position];
#pragma unroll
        for (int c = 0; c < kChunks; ++c) add_left(c, left, {pass.op.noise, pass.counter_of(first_row, right, 0)});
      });
    }
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if constexpr (kScan)
        put_sums(pass, sums[c], place(c), vectorised);
      else if (const int row = slot_of(c) >> plan.slot_shift; (slot_of(c) & (slots - 1)) == 0 && row < rows)
        pass.put_total(first_segment + row, totals[c]);
    }
  });
}

}  // namespace

void sum_rows(const SumPass& pass, Stream stream) {
  visit_pass(pass, [&]<Type kSource, SumPass::Adder kAdder, bool kScan>() {
    constexpr int kCount = kSumChunk<kSource, kScan>;
    const int chunk_shift = covering_shift(kCount), slot_shift = greater(pass.segment_shift - chunk_shift, 0);
    const bool aligned = is_aligned(pass.source.data, kCount * size_of(kSource)) &&
                         (!kScan || is_aligned(pass.target.data, 16)) &&
                         (pass.op.outer == 1 || pass.length % kCount == 0);
    const int64_t blocks =
        ceil_div(pass.op.outer * pass.segments(), 1 << (row_shift(kSource) - chunk_shift - slot_shift));
    launch(sum_rows_kernel<kSource, kAdder, kScan>, {blocks, kSumThreads}, stream, pass,
           {pass.segments(), slot_shift, aligned});
  });
}

}  // namespace mixprec::cuda
