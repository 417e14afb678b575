// Pairwise sums and scans along the contiguous axis.
//
// Segments lie side by side, each padded to a power of two of vectors, and a CTA takes the next 2^row_shift elements of
// that layout. A "slot" is a vector's index in it. The tree of additions climbs from a vector's elements to the lanes
// of a warp, then to a thread's vectors, then to the warps, and stops at the segment's size.
#include "cuda/common/fast_divmod.cuh"
#include "cuda/reduce/pairwise_sum.cuh"

namespace mixprec::cuda {
namespace {

constexpr int kWarps = kSumThreads / 32;

struct RowPlan {
  FastDivmod segments;  // The segments in a row. If there are several, each CTA takes one.
  int slot_shift;       // log2 of the number of vectors in a segment.
  bool aligned;         // Every row is aligned to a vector, in the source and in a scan's target.
};

__device__ __forceinline__ ScalarDraw draw_at_segment(const SumPass& pass, int64_t row, uint32_t segment) {
  return {pass.op.philox, pass.counter_of(row, int64_t(segment) << pass.segment_shift, 0)};
}

// Decoupled look-back, which lets a scan read its input once. One warp of each CTA publishes, in `subtrees`, the
// subtree that ends with its segment. Lane i returns the subtree of 2^i segments to the left, if there is one.
//
// A CTA waits only for earlier CTAs, and a chain of waits is no longer than the tree is high. Segments are assigned by
// blockIdx and not by an atomic counter, so this relies on the GPU starting CTAs in the order of their indices.
template <class Adder, class Scalar>
__device__ __forceinline__ Scalar lookback_subtrees(const SumPass& pass, const Adder adder, int64_t row,
                                                    uint32_t segment, Scalar total) {
  volatile Scalar* const line = (Scalar*)pass.subtrees + row * pass.segments();
  const int lane = threadIdx.x % 32, levels = __ffs(~segment) - 1;
  Scalar left = 0;
  const auto await_below = [&](int level) {  // All bits clear means "not yet", so a zero is published as -0.
    const auto is_missing = [&] { return segment >> lane & 1 && bit_cast<BitsOf<Scalar>>(left) == 0; };
    do {
      if (is_missing()) left = line[(segment >> lane << lane) - 1];
    } while (__any_sync(kAllLanes, lane < level && is_missing()));
  };
  await_below(levels);
#pragma unroll 1
  for (int level = 0; level < levels; ++level)
    total =
        adder.add(__shfl_sync(kAllLanes, left, level), total, draw_at_segment(pass, row, segment >> level << level));
  if (lane == 0) line[segment] = total == 0 ? -Scalar(0) : total;
  await_below(32);
  return left;
}

// kLong says that a segment fills a warp or more, and that rows are aligned. A scan needs its launch bound: without
// one, ptxas saves registers by delaying half of the loads.
template <DType kSource, SumPass::Adder kAdder, bool kScan, bool kLong>
__global__ void __launch_bounds__(kSumThreads, !kScan                       ? 0
                                               : kAdder == SumPass::kFormat ? 2
                                                                            : 4)
    sum_rows_kernel(const __grid_constant__ SumPass pass, const __grid_constant__ RowPlan plan) {
  constexpr int kCount = kSumVecLength<kSource, kScan>, kSlots = (1 << row_shift(kSource)) / kCount;
  constexpr int kVecs = kSlots / kSumThreads;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, slots = 1 << plan.slot_shift;
  const uint32_t max_rows = kSlots >> plan.slot_shift;
  int32_t cta = blockIdx.x;
  const int64_t first_segment = uint64_t(blockIdx.x) * max_rows;
  const uint32_t segment = plan.segments.divmod(cta);
  const int64_t first_row = uint64_t(uint32_t(cta)) * max_rows, start = int64_t(segment) << row_shift(kSource);
  const int rows = min<int64_t>(pass.op.outer - first_row, max_rows);
  const int length = min<int64_t>(pass.length - start, slots * kCount);
  const bool vectorised = kLong || (plan.aligned && length % kCount == 0);

  const auto slot_of = [&](int c) { return (warp * kVecs + c) * 32 + lane; };
  const auto range = [&](int c) {
    const int slot = slot_of(kLong ? 0 : c), further = kLong ? c * 32 * kCount : 0;
    const int row = slot >> plan.slot_shift, offset = (slot & (slots - 1)) * kCount;
    return VecRange{first_row * pass.length + start + (row * length + offset) + further,
                    (row < rows ? length - offset : 0) - further};
  };
  const auto draw = [&](int slot, int i = 0) {
    const int64_t index = start + (slot & (slots - 1)) * kCount + i;
    return ScalarDraw{pass.op.philox, pass.counter_of(first_row + (slot >> plan.slot_shift), index, 0)};
  };
  pdl_wait();
  Vec<kSource, kCount> vecs[kVecs];
  load_vecs(vecs, pass.source.data, vectorised, range);

  with_adder<kAdder, kScan>(pass, vecs, [&]<class Adder>(const Adder adder, bool squares) {
    using Scalar = typename Adder::Scalar;
    __shared__ Scalar warp_totals[kWarps];
    Scalar sums[kVecs][kCount], totals[kVecs] = {};
    const auto add_left = [&](int c, Scalar left, ScalarDraw rand_bits) {
      if constexpr (kScan) {
#pragma unroll
        for (Scalar& sum : sums[c]) sum = adder.add(left, sum, rand_bits);
      }
    };
    // Joins the subtree of `half` slots that holds vector c with its sibling, whose total is `other`. Addition
    // commutes, so the threads of both subtrees get the same bits.
    const auto join = [&](int c, int half, Scalar other) {
      const ScalarDraw rand_bits = draw((slot_of(c) & -half) | half);
      if (slot_of(c) & half) add_left(c, other, rand_bits);
      return adder.add(other, totals[c], rand_bits);
    };

#pragma unroll
    for (int c = 0; c < kVecs; ++c) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Scalar x = vecs[c][i];
        sums[c][i] = adder.term(squares ? x * x : x, draw(slot_of(c), i));
      }
      scan_values(adder, sums[c], [&](int i) { return draw(slot_of(c), i); });
      totals[c] = sums[c][kCount - 1];
    }
#pragma unroll
    for (int half = 1; half < 32; half *= 2) {
      if (!kLong && half >= slots) break;
#pragma unroll
      for (int c = 0; c < kVecs; ++c) totals[c] = join(c, half, __shfl_xor_sync(kAllLanes, totals[c], half));
    }
#pragma unroll
    for (int half = 1; half < kVecs; half *= 2) {
      if (!kLong && 32 * half >= slots) break;
#pragma unroll
      for (int right = half; right < kVecs; right += 2 * half) {
        const ScalarDraw rand_bits = draw(slot_of(right) - lane);
#pragma unroll
        for (int c = right; c < right + half; ++c) add_left(c, totals[right - half], rand_bits);
        totals[right - half] = adder.add(totals[right - half], totals[right], rand_bits);
      }
    }
    if (slots > 32 * kVecs) {
      if (lane == 0) warp_totals[warp] = totals[0];
      __syncthreads();
      Scalar total = warp_totals[lane % kWarps];  // Each warp climbs the rest of the tree, a lane for each leaf.
#pragma unroll
      for (int half = 1; half < kWarps; half *= 2) {
        if (32 * kVecs * half >= slots) break;
        const auto draw_of = [&](int leaf) { return draw(((leaf & -half) | half) * 32 * kVecs); };
        const Scalar other = __shfl_xor_sync(kAllLanes, total, half), sibling = __shfl_sync(kAllLanes, other, warp);
#pragma unroll
        for (int c = 0; c < kVecs && (warp & half); ++c) add_left(c, sibling, draw_of(warp));
        total = adder.add(other, total, draw_of(lane % kWarps));
      }
      totals[0] = __shfl_sync(kAllLanes, total, warp);
    }

    if constexpr (kScan) {
      if (pass.subtrees) {
        __shared__ Scalar subtrees[32];
        if (warp == 0) subtrees[lane] = lookback_subtrees(pass, adder, first_row, segment, totals[0]);
        __syncthreads();
#pragma unroll 1
        for (uint32_t rest = segment; rest; rest &= rest - 1) {
          const Scalar left = subtrees[__ffs(rest) - 1];
#pragma unroll
          for (int c = 0; c < kVecs; ++c) add_left(c, left, draw_at_segment(pass, first_row, rest));
        }
      }
      put_sums<true, kVecs, kCount>(pass, [&](int c, int i) { return sums[c][i]; }, range, vectorised);
    } else {
#pragma unroll
      for (int c = 0; c < (kLong ? 1 : kVecs); ++c)
        if (const int row = slot_of(c) >> plan.slot_shift; (slot_of(c) & (slots - 1)) == 0 && row < rows)
          pass.put_total(first_segment + row, totals[c]);
    }
  });
}

}  // namespace

void sum_rows(const SumPass& pass, Stream stream) {
  visit_pass(pass, [&]<DType kSource, SumPass::Adder kAdder, bool kScan>() {
    constexpr int kCount = kSumVecLength<kSource, kScan>;
    const int vec_shift = ceil_log2(kCount), slot_shift = max(pass.segment_shift - vec_shift, 0);
    const bool aligned = is_aligned(pass.source.data, kCount * size_of(kSource)) &&
                         (!kScan || is_aligned(pass.target.data, 16)) &&
                         (pass.op.outer == 1 || pass.length % kCount == 0);
    const int64_t ctas = ceil_div(pass.op.outer * pass.segments(), 1 << (row_shift(kSource) - vec_shift - slot_shift));
    const bool is_long =
        aligned && pass.length % kCount == 0 && kWarps << pass.segment_shift >= 1 << row_shift(kSource);
    constexpr bool kHasLong = !kScan || kAdder != SumPass::kFormat;
    const auto kernel =
        is_long ? sum_rows_kernel<kSource, kAdder, kScan, kHasLong> : sum_rows_kernel<kSource, kAdder, kScan, false>;
    launch_pdl(kernel, {ctas, kSumThreads}, stream, pass, {pass.segments(), slot_shift, aligned});
  });
}

}  // namespace mixprec::cuda
