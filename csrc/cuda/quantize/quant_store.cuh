// The quantising store: it rounds a thread's scaled values to codes, and writes them. Every quantiser ends in it.
#pragma once

#include "cuda/common/convert.cuh"
#include "numerics/quantize.hpp"

namespace mixprec::cuda {

// The bytes of kCount codes.
template <CodeType kCode, int kCount>
using CodeBytes = Vec<DType::kE4m3, kCount * bits_of(kCode) / 8>;

// In the binade of 2^23 a float32 has no bits of fraction. In that of 128 it has 16, to which random bits can be added.
template <bool kNearest>
constexpr float kE2m1Base = kNearest ? 0x1p23f : 128.0f;

// The bits of kE2m1Base plus the code of |x|, rounded to nearest even or truncated. They lead to encode_number's codes,
// with no logic instruction. The code rises by 4 from 0 to 2, by 2 from there to 4, and by 1 from there to 6. At most
// one of these three ramps is partly climbed, so only one of the additions rounds.
template <bool kNearest>
__device__ __forceinline__ uint32_t e2m1_magnitude(float x) {
  float sum = kE2m1Base<kNearest>;
#pragma unroll
  for (int ramp = 0; ramp < 3; ++ramp) {
    const float climbed = __saturatef(__fmaf_rn(fabsf(x), 0.5f, -ramp)), rise = 4 >> ramp;
    sum = kNearest ? __fmaf_rn(climbed, rise, sum) : __fmaf_rz(climbed, rise, sum);
  }
  return __float_as_uint(sum);
}

// A NaN is kept only in fp8, and gives any code elsewhere. Every overflow saturates, so rounding toward zero is
// stochastic rounding with random bits of zero.
template <CodeType kCode, bool kNearest, int kCount>
__device__ __forceinline__ CodeBytes<kCode, kCount> round_to_codes(const float (&scaled)[kCount],
                                                                   VecRandomBits<kCount> rand_bits) {
  if constexpr (is_fp8(kCode)) {
    constexpr RoundingRule kRule{kNearest ? Rounding::kNearest : Rounding::kStochastic, true};
    return bit_cast<CodeBytes<kCode, kCount>>(convert<fp8_dtype(kCode), kNearest>(scaled, kRule, rand_bits));
  } else if constexpr (kCode == CodeType::kE2m1) {
    CodeBytes<kCode, kCount> codes;
#pragma unroll
    for (int w = 0; w < kCount / 8; ++w) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 8 * w + 7; i >= 8 * w; --i) {
        const uint32_t sign = __float_as_uint(scaled[i]);
        if constexpr (kNearest) {
          word = __funnelshift_l(sign, word, 1) * 8 + e2m1_magnitude<true>(scaled[i]);
        } else {
          const uint32_t magnitude = rand_bits.added_to(e2m1_magnitude<false>(scaled[i]), i, 0) << (28 - kRandomBits);
          word = __funnelshift_l(magnitude | (sign & 0x8000'0000), word, 4);
        }
      }
      // Each of the eight nearest codes came with the bits of kE2m1Base.
      codes.words[w] = kNearest ? word - __float_as_uint(kE2m1Base<true>) * 0x1111'1111 : word;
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
