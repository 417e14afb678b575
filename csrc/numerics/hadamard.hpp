// The random Hadamard transform of the nvfp4 recipe, which spreads an outlier over the 16 values that share its scale.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec {

constexpr int kHadamardSize = 16;

// Replaces v with v @ H, where H[i][j] = sign[i] * (-1)^popcount(i & j) / 4. H is orthogonal, so it cancels in a
// product whose operands are both transformed along K. The signs are those of Transformer Engine.
MIXPREC_INLINE void hadamard(float (&v)[kHadamardSize]) {
  constexpr uint32_t kNegated = 0xD7E8;
  const auto stage = [&](int distance) MIXPREC_INLINE_LAMBDA {
    for (int i = 0; i < kHadamardSize; ++i) {
      if (i & distance) continue;
      const float low = v[i], high = v[i + distance];
      v[i] = low + high, v[i + distance] = low - high;
    }
  };
  for (int i = 0; i < kHadamardSize; ++i) v[i] *= kNegated >> i & 1 ? -0.25f : 0.25f;
  stage(1), stage(2), stage(4), stage(8);
}

}  // namespace mixprec
