// The amax of a range, as float32 bits. An integer maximum of those bits propagates NaN, and does not depend on order.
#pragma once

#include "cpu/simd/vec_io.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

template <DType kType>
MIXPREC_INLINE int32_t largest_magnitude(const char* from, int64_t count) {
  constexpr int kBytes = size_of(kType);
  I32 largest[kQuadVectors] = {};
  int64_t i = 0;
  for (; i + kQuadElements <= count; i += kQuadElements) {
    MIXPREC_UNROLL
    for (int v = 0; v < kQuadVectors; ++v)
      largest[v] = max(largest[v], magnitude_bits(load_values<kType>(from + (i + v * kLanes) * kBytes)));
  }
  I32 all = max(max(largest[0], largest[1]), max(largest[2], largest[3]));
  for (; i + kLanes <= count; i += kLanes) all = max(all, magnitude_bits(load_values<kType>(from + i * kBytes)));
  if (i < count) all = max(all, magnitude_bits(load_partial_values<kType>(from + i * kBytes, count - i)));
  return max_lane(all);
}

}  // namespace mixprec::cpu::MIXPREC_ISA
