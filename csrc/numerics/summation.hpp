// Long sums: their arithmetic, and the order of their additions.
//
// A pairwise sum is a complete binary tree over the terms, padded with zeros. So any back end may cut a line into
// aligned segments of a power of two, sum each, and sum their totals in turn, and all get the same bits. A pairwise
// running sum at i is the pairwise sum of terms 0 to i: the term, then for each bit set in i from the lowest, the
// subtree to its left.
#pragma once

#include "ops/params/cast_quantize.hpp"

namespace mixprec {

// The source is contiguous, with the shape [outer, length, inner], and is summed along its middle axis.
struct SumOp {
  enum Method : int { kPairwise, kNaive, kKahan };
  enum Result : int { kSum, kMean, kNorm, kRunning };

  Elements source;  // Never fp8. It is fp32 or fp64 unless the sum is pairwise and `in_float32`.
  Elements target;  // fp32 or fp64.
  int64_t outer, length, inner;
  Method method;
  Result result;
  ValueRule accumulator;  // It may have float64's exponent range.
  bool in_float32;        // The accumulator has float32's precision, rounds to nearest, and the source is not fp64.
  PhiloxState philox;
  char* workspace;  // It has sum_workspace_bytes bytes.

  // Each term has a Philox counter of its own. Each rounding of that term takes one half-word of the output.
  MIXPREC_INLINE int64_t counter_of(int64_t outer_index, int64_t index, int64_t column) const {
    return (outer_index * inner + column) * length + index;
  }
};

// Which half-word a rounding takes. An addition uses the counter of the first term of its right operand.
enum RandomSlot : int { kTermSlot, kSumSlot, kCorrectedSlot, kGainedSlot, kErrorSlot };

// The adders work on scalars and on vectors. `draw(slot)` gives random bits, and only stochastic rounding calls it.
struct FloatAdder {
  using Scalar = float;

  template <class Real, class Draw>
  MIXPREC_INLINE Real term(Real x, Draw) const {
    return x;
  }

  template <class Real, class Draw>
  MIXPREC_INLINE Real add(Real a, Real b, Draw, RandomSlot = kSumSlot) const {
    return a + b;
  }
};

// Adds with float32's precision and float64's range, for the squares of a norm. FloatAdder gives the same bits as long
// as no square or sum leaves float32's normal range.
struct WideAdder {
  using Scalar = double;

  // Whether FloatAdder is safe for the squares of one segment. `least` is the bits of its smallest magnitude that is
  // not zero, less 1, and `highest` is the bits of its largest.
  MIXPREC_INLINE static bool float32_suffices(uint32_t least, uint32_t highest) {
    return least >= ((127 - 63) << 23) - 1 && highest < (127 + 56) << 23;
  }

  template <class Real, class Draw>
  MIXPREC_INLINE Real term(Real x, Draw) const {
    return round_value<true, true>(x, {{11, 23}});
  }

  template <class Real, class Draw>
  MIXPREC_INLINE Real add(Real a, Real b, Draw draw, RandomSlot = kSumSlot) const {
    return term(a + b, draw);
  }
};

// Adds in any format, whose values it holds in float64. Terms are rounded to the format, and so is each exact sum.
struct FormatAdder {
  using Scalar = double;
  ValueRule to;

  MIXPREC_INLINE bool is_float64() const { return to.format.mantissa_bits == Ieee<double>::kMantissaBits; }

  template <class Real, class Draw>
  MIXPREC_INLINE Real term(Real x, Draw draw, RandomSlot slot = kTermSlot) const {
    if (is_float64()) return x;
    if (to.rule.rounding == Rounding::kNearest) return round_value<true>(x, to);
    return round_value<false>(x, to, to.rule.rounding == Rounding::kStochastic ? draw(slot) : BitsOf<Real>{});
  }

  template <class Real, class Draw>
  MIXPREC_INLINE Real add(Real a, Real b, Draw draw, RandomSlot slot = kSumSlot) const {
    using Bits = BitsOf<Real>;
    Real sum = a + b;
    if (to.rule.rounding != Rounding::kNearest) {
      // If float64 has rounded the sum away from zero, step back by one ulp. That neighbour is on the same side of
      // every rounding threshold as the exact sum.
      const Real b_part = sum - a, error = (a - (sum - b_part)) + (b - b_part);
      const Real toward_zero = sum < 0 ? error : -error;
      sum = toward_zero > 0 ? bit_cast<Real>(bit_cast<Bits>(sum) - 1) : sum;
    }
    return term(sum, draw, slot);
  }
};

// Returns half-word `slot` of Philox's output for the counter (low, high). `Word` has 32 bits or more, and may be a
// vector.
template <class Word, class Multiply>
MIXPREC_INLINE Word rand_bits_in_slot(const PhiloxState& rng, Word low, Word high, RandomSlot slot, Multiply multiply) {
  const uint64_t draw = rng.draw();
  Word words[4] = {low, high, splat<Word>(uint32_t(draw)), splat<Word>(uint32_t(draw >> 32))};
  philox(words, rng.seed, multiply);
  return (slot < 2 ? words[0] : slot < 4 ? words[1] : words[2]) >> (slot % 2 * 16) & 0xFFFF;
}

// The `draw` of one counter.
struct ScalarDraw {
  const PhiloxState& rng;
  int64_t counter;

  MIXPREC_INLINE int64_t operator()(RandomSlot slot) const {
    return rand_bits_in_slot(rng, uint32_t(counter), uint32_t(counter >> 32), slot,
                             [](uint32_t a, uint32_t b) MIXPREC_INLINE_LAMBDA { return uint64_t(a) * b; });
  }
};

// Puts a sum in the form in which it is returned: NaN is canonical, and a zero is +0 whether or not padding was added.
template <class Real>
MIXPREC_INLINE Real canonical_sum(Real sum) {
  return canonicalize_nan(sum + 0);
}

template <class Scalar>
MIXPREC_INLINE void store_number(Elements target, int64_t position, Scalar value) {
  static_assert(kListIs<SumTypes, DType::kFp64, DType::kFp32>);
  if (target.type == DType::kFp64)
    reinterpret_cast<double*>(target.data)[position] = canonical_sum(double(value));
  else
    reinterpret_cast<float*>(target.data)[position] = canonical_sum(float(value));
}

// float64 has more than twice float32's digits, so either gives the float32 quotient or root.
template <class Scalar>
MIXPREC_INLINE Scalar result_of(const SumOp& op, Scalar total) {
  if (op.result == SumOp::kNorm) return square_root(total);
  if (op.result != SumOp::kMean) return total;
  return op.length <= 1 << 24 ? total / Scalar(op.length) : Scalar(double(total) / double(op.length));
}

// What a serial sum carries from one range of a line to the next. float64 holds the values of either adder.
struct SerialCarry {
  double total = 0, error = 0;
};

// Adds terms [begin, end) of one line, naively or by Kahan's method. The call that ends the line stores the result.
template <class Source, class Adder>
MIXPREC_INLINE SerialCarry serial_sum(const SumOp& op, const Adder adder, int64_t outer_index, int64_t column,
                                      int64_t begin, int64_t end, SerialCarry carry) {
  using Scalar = typename Adder::Scalar;
  Scalar total = carry.total, error = carry.error;
  for (int64_t i = begin, at = (outer_index * op.length + begin) * op.inner + column; i < end; ++i, at += op.inner) {
    const ScalarDraw draw{op.philox, op.counter_of(outer_index, i, column)};
    const Scalar x = reinterpret_cast<const Source*>(op.source.data)[at];
    const Scalar term = adder.term(op.result == SumOp::kNorm ? x * x : x, draw);
    if (op.method == SumOp::kNaive) {
      total = adder.add(total, term, draw);
    } else {
      const Scalar corrected = adder.add(term, -error, draw, kCorrectedSlot), next = adder.add(total, corrected, draw);
      error = adder.add(adder.add(next, -total, draw, kGainedSlot), -corrected, draw, kErrorSlot);
      total = next;
    }
    if (op.result == SumOp::kRunning) store_number(op.target, at, total);
  }
  if (op.result != SumOp::kRunning && end == op.length)
    store_number(op.target, outer_index * op.inner + column, result_of(op, total));
  return {total, error};
}

MIXPREC_INLINE SerialCarry serial_sum(const SumOp& op, int64_t outer_index, int64_t column, int64_t begin, int64_t end,
                                      SerialCarry carry = {}) {
  static_assert(kListIs<SumTypes, DType::kFp64, DType::kFp32>);
  const FormatAdder in_format{op.accumulator};
  if (op.source.type == DType::kFp64) return serial_sum<double>(op, in_format, outer_index, column, begin, end, carry);
  if (op.in_float32 && op.result != SumOp::kNorm)
    return serial_sum<float>(op, FloatAdder{}, outer_index, column, begin, end, carry);
  return serial_sum<float>(op, in_format, outer_index, column, begin, end, carry);
}

// One pass of a pairwise sum, over [outer, length, inner] in segments of 2^segment_shift.
struct SumPass {
  enum Adder : int { kFloat, kSquares, kFormat };  // kSquares: FloatAdder or WideAdder, segment by segment.

  SumOp op;
  Elements source, target;
  int64_t length;
  int segment_shift;
  int shift;  // Each element is the total of 2^shift terms.
  Adder adder;
  bool is_scan;          // The target has a running sum for each element, and not a total for each segment.
  const char* subtrees;  // For a scan: at segment s, the total of the largest aligned run of segments that ends there.

  MIXPREC_INLINE int64_t segments() const { return ((length - 1) >> segment_shift) + 1; }
  MIXPREC_INLINE bool is_last() const { return is_scan || segments() == 1; }

  MIXPREC_INLINE int64_t counter_of(int64_t outer_index, int64_t index, int64_t column) const {
    return op.counter_of(outer_index, index << shift, column);
  }

  template <class Scalar>
  MIXPREC_INLINE void put_total(int64_t position, Scalar total) const {
    store_number(target, position, is_last() ? result_of(op, total) : total);
  }

  // Calls body(position, first) for each subtree of whole segments to the left of `segment`, the smallest first.
  // `position` indexes `subtrees`, and `first` is the first element to the right of that subtree.
  template <class Body>
  MIXPREC_INLINE void for_each_subtree(int64_t outer_index, int64_t segment, int64_t column, Body body) const {
    for (int64_t rest = segment; rest; rest &= rest - 1)
      body((outer_index * segments() + rest - 1) * op.inner + column, rest << segment_shift);
  }
};

// merge_subtrees turns the totals of segments into SumPass::subtrees. One call merges 2^kSubtreeShift totals that lie
// `stride` apart on one line.
constexpr int kSubtreeShift = 4;

template <class Adder>
MIXPREC_INLINE void merge_subtrees(const SumPass& scan, const Adder adder, int64_t outer_index, int64_t column,
                                   int64_t group, int64_t stride) {
  constexpr int kCount = 1 << kSubtreeShift;
  using Scalar = typename Adder::Scalar;
  Scalar* const line = (Scalar*)scan.subtrees + outer_index * scan.segments() * scan.op.inner + column;
  const int64_t first = group * kCount * stride;
  const int count = min<int64_t>((scan.segments() - first) / stride, kCount);
  const auto at = [&](int i)
                      MIXPREC_INLINE_LAMBDA -> Scalar& { return line[(first + (i + 1) * stride - 1) * scan.op.inner]; };
  Scalar totals[kCount];
  for (int i = 0; i < kCount; ++i) totals[i] = i < count ? at(i) : 0;
  for (int level = 0; level < kSubtreeShift; ++level)
    for (int half = 1 << level, i = 2 * half - 1; i < kCount; i += 2 * half) {
      const int64_t right = (first + (i + 1 - half) * stride) << scan.segment_shift;
      totals[i] = adder.add(totals[i - half], totals[i],
                            ScalarDraw{scan.op.philox, scan.counter_of(outer_index, right, column)});
    }
  for (int i = 1; i < kCount; i += 2)
    if (i < count) at(i) = totals[i];
}

// log2 of the shortest segment that any back end uses, unless one segment covers the whole line.
constexpr int kMinColumnShift = 6, kMinRowShift = 11;

MIXPREC_INLINE int64_t sum_workspace_bytes(int64_t outer, int64_t length, int64_t inner) {
  const int64_t segment = int64_t(1) << (inner == 1 ? kMinRowShift : kMinColumnShift);
  int64_t bytes = 0;
  while ((length = ceil_div(length, segment)) > 1) bytes += round_up(outer * length * inner * sizeof(double), 16);
  return bytes;
}

// Plans and runs the passes of a pairwise sum. `backend` provides segment_shift(pass), run(pass), and merge(scan,
// groups, stride), which runs merge_subtrees on every line.
template <class Backend>
void pairwise_sum(const SumOp& op, const Backend& backend) {
  const bool is_norm = op.result == SumOp::kNorm;
  SumPass pass{op,
               op.source,
               {},
               op.length,
               0,
               0,
               !op.in_float32 ? SumPass::kFormat : is_norm ? SumPass::kSquares : SumPass::kFloat};
  const DType totals = pass.adder == SumPass::kFloat ? DType::kFp32 : DType::kFp64;
  for (char* free = op.workspace;;) {
    pass.segment_shift = backend.segment_shift(pass);
    if (pass.segments() == 1) break;
    pass.target = {free, totals};
    free += round_up(op.outer * pass.segments() * op.inner * size_of(totals), 16);
    backend.run(pass);
    if (op.result == SumOp::kRunning) {
      pass.subtrees = pass.target.data;
      for (int64_t stride = 1; 2 * stride < pass.segments(); stride <<= kSubtreeShift)
        backend.merge(pass, ceil_div(pass.segments() / stride, 1 << kSubtreeShift), stride);
      break;
    }
    pass.source = pass.target, pass.length = pass.segments(), pass.shift += pass.segment_shift;
    if (is_norm) pass.adder = SumPass::kFormat;
  }
  pass.target = op.target, pass.is_scan = op.result == SumOp::kRunning;
  backend.run(pass);
}

}  // namespace mixprec
