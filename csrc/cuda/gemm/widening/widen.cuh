// Turns four neighbouring codes of a row into two registers of an MMA fragment.
//
// The fast forms have no branch. Each gives either the bits of `dequantize`, or else an infinity or a NaN, which leaves
// the accumulators not finite. The kernel then sums those outputs again with `exact_values`.
#pragma once

#include "cuda/common/convert.cuh"
#include "cuda/ptx/packed.cuh"
#include "numerics/quant_format.hpp"

namespace mixprec::cuda::gemm::widening {

#ifdef MIXPREC_HAS_FP8_CONVERSIONS
constexpr bool kConvertsE4m3 = true;
#else
constexpr bool kConvertsE4m3 = false;
#endif

// Without the conversion instruction, e4m3's NaN is read as a number. The top bit of each byte of this word says
// whether that byte of `codes` is one, and the caller must then use `exact_values`.
template <CodeType kCode>
__device__ __forceinline__ uint32_t missed_nans(uint32_t codes) {
  return kCode == CodeType::kE4m3 && !kConvertsE4m3 ? (codes & 0x7F7F'7F7F) + 0x0101'0101 : 0;
}

// Code i, for every type but e2m1. Software reads e4m3 as fp16, which divides it by 256.
template <CodeType kCode>
__device__ __forceinline__ float code_value(uint32_t codes, int i) {
  if constexpr (kCode == CodeType::kInt4) {
    // The nibble stays where it is, and gets the exponent that makes its last bit worth 1.
    const uint32_t excess = (150 - 4 * i) << 23 | 8 << 4 * i;
    return __uint_as_float(ptx::and_xor(codes, 15 << 4 * i, excess)) - __uint_as_float(excess);
  } else if constexpr (kCode == CodeType::kInt8) {
    return __uint_as_float(__byte_perm(codes ^ 0x8080'8080, 0x4B00'0000, 0x7440 + i)) - (0x1p23f + 128);
  } else if constexpr (kCode == CodeType::kE4m3 && !kConvertsE4m3) {
    const uint32_t high_bytes = __byte_perm(codes, 0, i & 2 ? 0x3424 : 0x1404);
    return ptx::cvt_f32_f16(((high_bytes >> 1 & 0x3F80'3F80) | (high_bytes & 0x8000'8000)) >> i % 2 * 16);
  } else {
    return Vec<fp8_dtype(kCode), 4>{codes}[i];
  }
}

// e2m1 is widened in 16-bit pairs. A code's bits are moved to the low end of kType's exponent, which gives its value
// over 2^(bias - 1). `factors` holds two 16-bit numbers, and the result is t + t * second, where t = code * first.
template <DType kType>
__device__ __forceinline__ uint32_t widen_e2m1_pair(uint32_t codes, int pair, uint32_t factors) {
  constexpr int kLowest = format_of(kType).mantissa_bits - 1;
  const int from = 8 * pair;
  const uint32_t nibbles = ptx::or_and(codes, codes << 12, 0x000F'000F << from);
  const uint32_t signs = nibbles << (12 - from);
  const uint32_t magnitudes = kLowest > from ? nibbles << max(kLowest - from, 0) : nibbles >> max(from - kLowest, 0);
  constexpr uint32_t kKept = (0x8000 | 7 << kLowest) * 0x1'0001u;
  // Where both copies move left and do not overlap, one multiplication makes them.
  const uint32_t tiny = pair == 0 && kLowest + 4 <= 12 ? nibbles * (1 << 12 | 1 << kLowest) & kKept
                                                       : ptx::or_and(signs, magnitudes, kKept);
  const uint32_t first = ptx::fma_x2<kType>(tiny, ptx::both_halves<0>(factors), 0x8000'8000);
  return ptx::fma_x2<kType>(first, ptx::both_halves<1>(factors), first);
}

// The factors with which widen_e2m1_pair gives every code's value under one scale, or NaNs if none are found.
//
// The first factor is the scale's leading bits, so few that its product with a code is exact, and the second corrects
// for the rest. A product close to a tie can round the other way, so each candidate is checked on every magnitude.
template <DType kType>
__device__ __forceinline__ uint32_t e2m1_factors(float scale, float tensor_scale) {
  constexpr Format kFormat = format_of(kType);
  uint32_t wanted[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto value = [&](int code) {
      return plain_value<Scheme::kNvfp4>(decode_code<CodeType::kE2m1, float>(code), scale, tensor_scale);
    };
    wanted[i] = ptx::cvt_rn_x2<kType>(value(2 * i), value(2 * i + 1));
  }
  if (!((wanted[3] >> 16) & 0x7FFF)) return 0;

  const float whole = scale * tensor_scale, raise = __int_as_float((126 + kFormat.bias()) << 23);
  const float leading = __uint_as_float(__float_as_uint(whole * raise) & -(1u << (25 - kFormat.mantissa_bits)));
  // Where the first factor would overflow, the second carries the excess, which is exact for a power of two.
  const float first = fabsf(leading) < 4 * raise ? leading : copysignf(2 * raise, whole);
  const float second = __fdividef(whole, first * 0x1p-64f) * (raise * 0x1p-64f) - 1;
#pragma unroll 1
  for (int attempt = 1; attempt < 8; ++attempt) {
    const float nudge = (attempt % 2 ? -1 : 1) * (attempt / 2) * (1.0f / (64 << kFormat.mantissa_bits));
    const uint32_t factors = ptx::cvt_rn_x2<kType>(first, second + nudge);
    uint32_t wrong = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) wrong |= widen_e2m1_pair<kType>(i < 2 ? 0x3210 : 0x7654, i % 2, factors) ^ wanted[i];
    if (!(wrong & 0x7FFF'7FFF)) return factors;  // Only a zero can have the wrong sign, and no sum depends on that.
  }
  return 0x7FFF'7FFF;
}

// `scale` is a float32, or the factors of e2m1. Bits of `codes` above the four codes are zero.
template <CodeType kCode, DType kType>
__device__ __forceinline__ uint32_t widen_pair(uint32_t codes, int pair, uint32_t scale) {
  if constexpr (kCode == CodeType::kE2m1) {
    return widen_e2m1_pair<kType>(codes, pair, scale);
  } else {
    const float factor =
        kCode == CodeType::kE4m3 && !kConvertsE4m3 ? 256 * __uint_as_float(scale) : __uint_as_float(scale);
    return ptx::cvt_rn_x2<kType>(code_value<kCode>(codes, 2 * pair) * factor,
                                 code_value<kCode>(codes, 2 * pair + 1) * factor);
  }
}

__device__ __forceinline__ float byte_scale_value(ScaleType type, int byte) {
  return type == ScaleType::kE8m0 ? decode_scale<ScaleType::kE8m0, float>(byte)
                                  : decode_scale<ScaleType::kE4m3, float>(byte);
}

// Four codes as `dequantize` gives them. Schemes with the same codes and no tensor scale share their arithmetic.
template <CodeType kCode, DType kType>
__device__ __forceinline__ uint64_t exact_values(uint32_t codes, float scale, float tensor_scale,
                                                 bool has_tensor_scale) {
  constexpr Scheme kScheme = kCode == CodeType::kInt8   ? Scheme::kInt8
                             : kCode == CodeType::kInt4 ? Scheme::kInt4
                                                        : Scheme::kE4m3;
  constexpr int kBits = bits_of(kCode);
  const auto code = [&](int i) { return decode_code<kCode, float>(codes >> i * kBits & ((1 << kBits) - 1)); };
  const float largest = format_of(kType).max();
  uint64_t halves = 0;
  if (fabsf(scale) * largest_code(kCode) * fabsf(tensor_scale) <= largest) {
    const auto value = [&](int i) { return plain_value<Scheme::kNvfp4>(code(i), scale, tensor_scale); };
#pragma unroll
    for (int i = 0; i < 4; i += 2) halves |= uint64_t(ptx::cvt_rn_x2<kType>(value(i), value(i + 1))) << 16 * i;
    return halves;
  }
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    const float value = kCode == CodeType::kE2m1 && has_tensor_scale
                            ? narrowed_value<Scheme::kNvfp4>(code(i), scale, tensor_scale, largest)
                            : narrowed_value<kScheme>(code(i), scale, 1, largest);
    halves |= uint64_t(ptx::cvt_rn_x2<kType>(value, 0)) << 16 * i;
  }
  return halves;
}

}  // namespace mixprec::cuda::gemm::widening
