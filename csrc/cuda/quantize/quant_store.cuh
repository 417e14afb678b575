// The quantising store: it rounds a thread's scaled values to codes, and writes them. Every quantiser ends in it.
#pragma once

#include "cuda/common/convert.cuh"
#include "numerics/quantize.hpp"

namespace mixprec::cuda {

// The bytes of kCount codes.
template <CodeType kCode, int kCount>
using CodeBytes = Vec<DType::kE4m3, kCount * bits_of(kCode) / 8>;

// A NaN is kept only in fp8, and gives any code elsewhere. Every overflow saturates, so rounding toward zero is
// stochastic rounding with random bits of zero.
template <CodeType kCode, bool kNearest, int kCount>
__device__ __forceinline__ CodeBytes<kCode, kCount> round_to_codes(const float (&scaled)[kCount],
                                                                   VecRandomBits<kCount> rand_bits) {
  if constexpr (is_fp8(kCode)) {
    constexpr RoundingRule kRule{kNearest ? Rounding::kNearest : Rounding::kStochastic, true};
    return bit_cast<CodeBytes<kCode, kCount>>(convert<fp8_dtype(kCode), kNearest>(scaled, kRule, rand_bits));
  } else {
    constexpr int kPerWord = 32 / bits_of(kCode);
    CodeBytes<kCode, kCount> codes{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // The shift drops whatever lies above the code.
      uint32_t& word = codes.words[i / kPerWord];
      word = __funnelshift_r(word, encode_number<kCode, kNearest>(scaled[i], rand_bits[i]), bits_of(kCode));
    }
    return codes;
  }
}

// A strip is the neighbouring values of a row that one thread quantises. It is as long as the narrowest block.
constexpr int kStrip = 16;

// Scales, rounds and writes a strip, of which `count` values exist and the rest are zero. `vectorised` means that it is
// whole and that `to` is aligned to its bytes. multiplier(i) is that of value i.
template <CodeType kCode, bool kNearest, class Values, class Multiplier>
__device__ __forceinline__ void store_strip(char* to, int count, bool vectorised, const Values& values,
                                            VecRandomBits<kStrip> rand_bits, Multiplier multiplier) {
  float scaled[kStrip];
#pragma unroll
  for (int i = 0; i < kStrip; ++i) scaled[i] = values[i] * multiplier(i);
  CodeBytes<kCode, kStrip> codes = round_to_codes<kCode, kNearest>(scaled, rand_bits);
  if constexpr (!is_fp8(kCode)) {
    // Only a multiplier can make a NaN, and testing it costs one comparison where all values share it.
    constexpr int kBits = bits_of(kCode), kPerWord = 32 / kBits;
    bool any_nan = false;
#pragma unroll
    for (int i = 0; i < kStrip; ++i) any_nan |= isnan(multiplier(i));
    if (any_nan) {
#pragma unroll
      for (int i = 0; i < kStrip; ++i)
        if (isnan(multiplier(i))) codes.words[i / kPerWord] &= ~(((1u << kBits) - 1) << i % kPerWord * kBits);
    }
  }
  if (vectorised) return codes.store(to, 0);
  mark_unusual();
  codes.store_partial(to, 0, (count * bits_of(kCode) + 7) / 8);
}

}  // namespace mixprec::cuda
