// Largest magnitudes, as float32 bits: an integer maximum keeps a NaN, and is free of order.
#pragma once

#include "cpu/groups.hpp"

namespace mixprec::cpu::MIXPREC_LEVEL {

// The first `count` elements at `from`, which are fewer than kLanes, then zeros.
template <Type kType>
MIXPREC_INLINE F32 load_some_values(const char* from, int64_t count) {
  char padded[kLanes * size_of(kType)] = {};
  memcpy(padded, from, count * size_of(kType));
  return load_values<kType>(padded);
}

template <Type kType>
MIXPREC_INLINE int32_t largest_magnitude(const char* from, int64_t count) {
  constexpr int kBytes = size_of(kType);
  I32 largest[kGroupVectors] = {};
  int64_t i = 0;
  for (; i + kGroup <= count; i += kGroup) {
    MIXPREC_UNROLL
    for (int v = 0; v < kGroupVectors; ++v)
      largest[v] = greater(largest[v], magnitude_bits(load_values<kType>(from + (i + v * kLanes) * kBytes)));
  }
  I32 all = greater(greater(largest[0], largest[1]), greater(largest[2], largest[3]));
  for (; i + kLanes <= count; i += kLanes) all = greater(all, magnitude_bits(load_values<kType>(from + i * kBytes)));
  if (i < count) all = greater(all, magnitude_bits(load_some_values<kType>(from + i * kBytes, count - i)));
  return greatest_lane(all);
}

template <class Word>
MIXPREC_INLINE void atomic_max(Word& largest, Word bits) {
  Word seen = __atomic_load_n(&largest, __ATOMIC_RELAXED);
  while (seen < bits && !__atomic_compare_exchange_n(&largest, &seen, bits, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

MIXPREC_INLINE void atomic_add(int64_t& total, int64_t count) { __atomic_fetch_add(&total, count, __ATOMIC_RELAXED); }

}  // namespace mixprec::cpu::MIXPREC_LEVEL
