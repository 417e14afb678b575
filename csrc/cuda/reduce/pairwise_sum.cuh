// What the row and column kernels of a pairwise sum share. numerics/summation.hpp defines the order of the additions.
#pragma once

#include "cuda/common/warp_reduce.cuh"
#include "cuda/runtime/pdl.cuh"
#include "numerics/summation.hpp"

namespace mixprec::cuda {

constexpr int kSumThreads = 256;
constexpr int kColumnRowsShift = 3, kColumnShift = kMinColumnShift;  // log2 of the rows of a thread, and of a CTA.

// log2 of the elements that a CTA of sum_rows takes: 16 KB of any dtype. A scan and a plain sum use the same segments.
__host__ __device__ constexpr int row_shift(DType source) {
  return source == DType::kFp64 ? 11 : source == DType::kFp32 ? 12 : 13;
}

void sum_rows(const SumPass& pass, Stream stream);
void sum_columns(const SumPass& pass, Stream stream);

// FormatAdder as a function call. A kernel has dozens of additions, and each of these is dozens of instructions.
struct NoinlineFormatAdder {
  using Scalar = double;
  const SumOp& op;

  __device__ __noinline__ static double term_of(const SumOp& op, double x, int64_t counter) {
    return FormatAdder{op.accumulator}.term(x, ScalarDraw{op.philox, counter});
  }
  __device__ __noinline__ static double sum_of(const SumOp& op, double a, double b, int64_t counter) {
    return FormatAdder{op.accumulator}.add(a, b, ScalarDraw{op.philox, counter});
  }

  __device__ __forceinline__ double term(double x, ScalarDraw draw) const { return term_of(op, x, draw.counter); }
  __device__ __forceinline__ double add(double a, double b, ScalarDraw draw) const {
    return sum_of(op, a, b, draw.counter);
  }
};

struct DoubleAdder : FloatAdder {
  using Scalar = double;
};

// The adder of a norm's later passes, whose terms are already rounded. A stored NaN has every mantissa bit set, and
// rounding would carry out of it, so it is replaced by an ordinary NaN.
struct TotalsAdder : WideAdder {
  __device__ __forceinline__ double term(double x, ScalarDraw) const { return x == x ? x : double(NAN); }
};

// Replaces `values` by their running sums. They start at a multiple of kCount in their line. If only the last sum is
// used, the compiler drops the other additions. `draw(i)` gives the random bits of value i.
template <class Adder, class Scalar, int kCount, class Draw>
__device__ __forceinline__ void scan_values(const Adder& adder, Scalar (&values)[kCount], Draw draw) {
#pragma unroll
  for (int half = 1; half < kCount; half *= 2)
#pragma unroll
    for (int i = kCount - 1; i > 0; --i)
      if (i & half) values[i] = adder.add(values[(i & -half) - 1], values[i], draw(i & -half));
}

// Whether FloatAdder is safe for the squares of these vectors, in every thread of the CTA.
template <DType kSource, int kCount, int kVecs>
__device__ __forceinline__ bool float32_suffices(const Vec<kSource, kCount> (&vecs)[kVecs]) {
  // Every finite fp16 is safe, and infinity and NaN give the same result with either adder.
  if constexpr (kSource == DType::kFp16) return true;
  RunningAmax<kSource> highest;
  uint32_t least = UINT32_MAX;
#pragma unroll
  for (const auto& vec : vecs) {
    highest.add(vec);
#pragma unroll
    for (int i = 0; i < kCount; ++i) least = min(least, __float_as_uint(vec[i]) * 2 - 2);
  }
  return __syncthreads_and(WideAdder::float32_suffices(least / 2, highest.bits()));
}

// Calls body(adder, squares) with the adder that the pass and these vectors need.
template <SumPass::Adder kAdder, bool kScan, DType kSource, int kCount, int kVecs, class Body>
__device__ __forceinline__ void with_adder(const SumPass& pass, const Vec<kSource, kCount> (&vecs)[kVecs], Body body) {
  if constexpr (kAdder == SumPass::kFloat) {
    body(FloatAdder{}, false);
  } else if constexpr (kAdder == SumPass::kFormat) {
    const bool squares = !kScan && pass.op.result == SumOp::kNorm && pass.shift == 0;
    if (FormatAdder{pass.op.accumulator}.is_float64()) return body(DoubleAdder{}, squares);
    mark_unusual();
    if constexpr (kSource == DType::kFp64 && !kScan) {
      if (pass.op.in_float32) return body(TotalsAdder{}, false);
    }
    body(NoinlineFormatAdder{pass.op}, squares);
  } else {
    if (__builtin_expect(float32_suffices(vecs), true)) return body(FloatAdder{}, true);
    mark_unusual();
    body(WideAdder{}, true);
  }
}

// Stores kVecs vectors of results, which are running sums or totals. `sum(c, i)` gives element i of vector c.
template <bool kScan, int kVecs, int kCount, class Sum, class RangeOf>
__device__ __forceinline__ void put_sums(const SumPass& pass, Sum sum, RangeOf range, bool vectorised) {
  using Scalar = decltype(sum(0, 0));
  constexpr int kPiece = 16 / sizeof(Scalar);
  if constexpr (kCount % kPiece == 0) {
    if (vectorised && size_of(pass.target.type) == sizeof(Scalar) &&
        (kScan || pass.op.result == SumOp::kSum || !pass.is_last())) {
#pragma unroll
      for (int c = 0; c < kVecs; ++c) {
#pragma unroll
        for (int first = 0; first < kCount; first += kPiece) {
          struct {
            Scalar values[kPiece];
          } piece;
#pragma unroll
          for (int i = 0; i < kPiece; ++i) piece.values[i] = canonical_sum(sum(c, first + i));
          store_vec(bit_cast<Vec<sizeof(Scalar) == 4 ? DType::kFp32 : DType::kFp64, kPiece>>(piece), pass.target.data,
                    true, {range(c).first + first, range(c).count});
        }
      }
      return;
    }
  }
#pragma unroll
  for (int c = 0; c < kVecs; ++c) {
    const VecRange to = range(c);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (i < to.count)
        kScan ? store_number(pass.target, to.first + i, sum(c, i)) : pass.put_total(to.first + i, sum(c, i));
  }
}

// Calls body.template operator()<kSource, kAdder, kScan>() for the pass.
template <class Body>
void visit_pass(const SumPass& pass, Body body) {
  const auto either = [&]<DType kSource, SumPass::Adder kAdder>() {
    pass.is_scan ? body.template operator()<kSource, kAdder, true>()
                 : body.template operator()<kSource, kAdder, false>();
  };
  if (pass.adder == SumPass::kFormat)
    return SumTypes::visit(pass.source.type,
                           [&]<DType kSource>() { either.template operator()<kSource, SumPass::kFormat>(); });
  WideTypes::visit(pass.source.type, [&]<DType kSource>() {
    pass.adder == SumPass::kFloat ? either.template operator()<kSource, SumPass::kFloat>()
                                  : body.template operator()<kSource, SumPass::kSquares, false>();
  });
}

// A scan sizes its vectors so that a thread writes 16 bytes, which makes a warp's stores contiguous. A plain sum sizes
// them so that a thread reads 16 bytes.
template <DType kSource, bool kScan>
constexpr int kSumVecLength = vec_elements(kSource, kScan ? DType::kFp32 : kSource);

}  // namespace mixprec::cuda
