// Philox random bits for a run of elements. Each 64-bit lane computes one counter.
#pragma once

#include "cpu/simd/vec_io.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

constexpr int pair_low_words(int i) { return i % 2 ? kLanes + i - 1 : i; }
template <int kOdd>
constexpr int interleave(int i) {
  return i / 2 * 2 + kOdd + i % 2 * kLanes / 2;
}

// Loads the random bits for a vector of float64.
MIXPREC_INLINE I64 load_wide_rand_bits(const uint16_t* rand_bits) {
  I64 lanes;
  for (int i = 0; i < kLanes / 2; ++i) lanes[i] = rand_bits[i];
  return lanes;
}

class RandomBitsBuffer {
 public:
  RandomBitsBuffer(Rounding rounding, const PhiloxState& rng) : random_(rounding == Rounding::kStochastic), rng_(rng) {
    if (rounding == Rounding::kTowardZero) memset(values_, 0, sizeof values_);
  }

  // Returns the random bits of up to kRun elements from `position` on. They can be read to the end of the last quad.
  const uint16_t* fill(int64_t position, int64_t count) {
    if (!random_) return values_;
    const int skipped = position % kElementsPerCounter;
    const uint64_t seed = rng_.seed, draw = rng_.draw();
    // Even lanes take the first half of the counters, so that interleaving within 128 bits restores the order.
    U64 counters;
    for (int i = 0; i < kCounters; ++i) counters[i] = position / kElementsPerCounter + i / 2 + i % 2 * kCounters / 2;

    for (int i = 0; i < skipped + round_up(count, kQuadElements); i += kStep, counters += kCounters) {
      U64 words[4] = {counters, counters >> 32, splat<U64>(draw), splat<U64>(draw >> 32)};
      philox(words, seed, [](U64 a, uint32_t b) { return multiply_low_words(a, b); });
      const U64 low = U64(shuffle<pair_low_words>(U32(words[0]), U32(words[1])));
      const U64 high = U64(shuffle<pair_low_words>(U32(words[2]), U32(words[3])));
      store(values_ + i, shuffle<interleave<0>>(low, high));
      store(values_ + i + kStep / 2, shuffle<interleave<1>>(low, high));
    }
    return values_ + skipped;
  }

 private:
  static constexpr int kCounters = kLanes / 2, kStep = kCounters * kElementsPerCounter;

  bool random_;
  PhiloxState rng_;
  alignas(64) uint16_t values_[kRun + kStep];
};

}  // namespace mixprec::cpu::MIXPREC_ISA
