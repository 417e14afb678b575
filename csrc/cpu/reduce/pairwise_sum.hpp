// What the row and column passes of a pairwise sum share: an adder applied to SIMD vectors, with its loads and stores.
#pragma once

#include "cpu/simd/vec_io.hpp"
#include "numerics/summation.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

void sum_rows(const SumPass& pass);
void sum_columns(const SumPass& pass);

constexpr int kRowShift = kMinRowShift, kColumnShift = 8;

template <class Adder>
struct SimdAdder {
  using Scalar = typename Adder::Scalar;
  using Vector = std::conditional_t<sizeof(Scalar) == 4, F32, F64>;
  static constexpr int kWidth = kVectorBytes / sizeof(Scalar);

  const SumPass& pass;
  const Adder adder;

  // Returns the adder's `draw` for a vector. `counter(lane)` gives a lane's Philox counter, and is called only for
  // stochastic rounding.
  template <class Counter>
  MIXPREC_INLINE auto draw(Counter counter) const {
    return [this, counter](RandomSlot slot) {
      U64 counters;
      for (int lane = 0; lane < kLanes / 2; ++lane) counters[lane] = counter(lane);
      const auto multiply = [](U64 a, uint32_t b) { return multiply_low_words(a, b); };
      return I64(rand_bits_in_slot(pass.op.philox, counters, counters >> 32, slot, multiply));
    };
  }

  template <class Counter>
  MIXPREC_INLINE Vector add(Vector left, Vector right, Counter counter) const {
    return adder.add(left, right, draw(counter));
  }

  // Loads the first `count` elements at `from`, and fills the other lanes with zeros.
  template <DType kSource>
  MIXPREC_INLINE static Vector load_partial(const char* from, int64_t count) {
    // A vector of float64 has half the lanes that load_values fills.
    constexpr bool kWidens = sizeof(Scalar) == 8 && kSource != DType::kFp64;
    char padded[kLanes * size_of(kSource)];
    if (__builtin_expect(count < (kWidens ? kLanes : kWidth), false)) {
      memset(padded, 0, sizeof padded);
      if (count > 0) memcpy(padded, from, count * size_of(kSource));
      from = padded;
    }
    if constexpr (kWidens)
      return widen<0>(load_values<kSource>(from));
    else if constexpr (kSource == DType::kFp64)
      return load<F64>(from);
    else
      return load_values<kSource>(from);
  }

  // Turns source elements into terms of the sum: squared for a norm, and rounded to the accumulator's format.
  template <class Counter>
  MIXPREC_INLINE Vector term(Vector x, bool squares, Counter counter) const {
    return adder.term(squares ? x * x : x, draw(counter));
  }

  MIXPREC_INLINE void put_running(int64_t position, Vector sums, int64_t count) const {
    if (count >= kWidth && size_of(pass.target.type) == sizeof(Scalar))
      return store(pass.target.data + position * sizeof(Scalar), canonical_sum(sums));
    for (int lane = 0; lane < min<int64_t>(count, kWidth); ++lane)
      store_number(pass.target, position + lane, sums[lane]);
  }

  MIXPREC_INLINE void put_totals(int64_t position, const Scalar* totals, int64_t count) const {
    const SumPass local = pass;  // The stores could alias `pass`, but not this copy.
    for (int64_t i = 0; i < count; ++i) local.put_total(position + i, totals[i]);
  }
};

// Tracks the range of a segment's magnitudes, for WideAdder::float32_suffices.
class RangeTracker {
 public:
  MIXPREC_INLINE void add(F32 x) {
    const I32 bits = magnitude_bits(x);
    highest_ = max(highest_, bits);
    least_ = min(least_, (bits - 1) & Ieee<float>::kMagnitudeMask);
  }
  MIXPREC_INLINE void add(F64) {}

  MIXPREC_INLINE bool float32_suffices() const {
    return WideAdder::float32_suffices(-max_lane(-least_), max_lane(highest_));
  }

 private:
  I32 least_ = splat<I32>(Ieee<float>::kMagnitudeMask), highest_{};
};

// Calls body.template operator()<kSource, kTracksRange>(adder) with the adder that the pass needs. A norm tries float32
// first, with kTracksRange. If the body then returns false, the range was too wide, and it runs again with WideAdder.
template <class Body>
MIXPREC_INLINE void visit_adder(const SumPass& pass, Body body) {
  if (pass.adder == SumPass::kFormat)
    return SumTypes::visit(pass.source.type, [&]<DType kSource>() {
      body.template operator()<kSource, false>(FormatAdder{pass.op.accumulator});
    });
  WideTypes::visit(pass.source.type, [&]<DType kSource>() {
    if (pass.adder == SumPass::kFloat)
      body.template operator()<kSource, false>(FloatAdder{});
    else if (!body.template operator()<kSource, true>(FloatAdder{}))
      body.template operator()<kSource, false>(WideAdder{});
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
