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
  } else if constexpr (kCode == CodeType::kE2m1 && !kNearest) {
    // This gives encode_number's bits with half of its logic instructions. In the binade of 128 a float32 has 16 bits
    // of fraction, so truncating there gives the code in the fixed point to which the random bits are added.
    CodeBytes<kCode, kCount> codes{};
#pragma unroll
    for (int i = kCount - 1; i >= 0; --i) {
      const auto line = [&](float slope, float offset) { return __fmaf_rz(fabsf(scaled[i]), slope, 128 + offset); };
      const float fixed = fminf(fminf(line(2, 0), line(1, 2)), fminf(line(0.5f, 4), 128 + 7));
      const uint32_t magnitude = rand_bits.added_to(__float_as_uint(fixed), i, 0) << (28 - kRandomBits);
      uint32_t& word = codes.words[i / 8];
      word = __funnelshift_l(magnitude | (__float_as_uint(scaled[i]) & 0x8000'0000), word, 4);
    }
    return codes;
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
// whole and that `to` is aligned to its bytes.
template <CodeType kCode, bool kNearest, class Values>
__device__ __forceinline__ void store_strip(char* to, int count, bool vectorised, const Values& values,
                                            VecRandomBits<kStrip> rand_bits, float multiplier) {
  float scaled[kStrip];
#pragma unroll
  for (int i = 0; i < kStrip; ++i) scaled[i] = values[i] * multiplier;
  CodeBytes<kCode, kStrip> codes = round_to_codes<kCode, kNearest>(scaled, rand_bits);
  // A value that is not finite makes its block's multiplier NaN, so one test serves the strip.
  if (!is_fp8(kCode) && isnan(multiplier)) codes = {};
  if (vectorised) return codes.store(to, 0);
  mark_unusual();
  codes.store_partial(to, 0, (count * bits_of(kCode) + 7) / 8);
}

}  // namespace mixprec::cuda
