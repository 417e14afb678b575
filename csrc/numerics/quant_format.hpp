// The quantised formats. kQuantFormats is the one table from which every fact about a scheme comes, and the functions
// below it define what the stored bytes mean. They serve a GPU thread (Real is float) and a CPU (Real is a vector).
#pragma once

#include "numerics/dequantize.hpp"
#include "numerics/rounding.hpp"

namespace mixprec {

// kCount is not a scheme, and stays last.
enum class Scheme : int { kE4m3, kE5m2, kMxfp8, kMxfp4, kNvfp4, kInt8, kInt4, kCount };

// 4-bit codes lie two to a byte, the first in the low bits. Integers are two's complement.
enum class CodeType : int { kE4m3, kE5m2, kE2m1, kInt8, kInt4 };
enum class ScaleType : int { kFp32, kE8m0, kE4m3 };

MIXPREC_INLINE constexpr int bits_of(CodeType type) {
  return type == CodeType::kE2m1 || type == CodeType::kInt4 ? 4 : 8;
}
MIXPREC_INLINE constexpr int size_of(ScaleType type) { return type == ScaleType::kFp32 ? 4 : 1; }
MIXPREC_INLINE constexpr bool is_integer(CodeType type) { return type == CodeType::kInt8 || type == CodeType::kInt4; }
MIXPREC_INLINE constexpr bool is_fp8(CodeType type) { return type == CodeType::kE4m3 || type == CodeType::kE5m2; }
MIXPREC_INLINE constexpr DType fp8_dtype(CodeType type) {
  return type == CodeType::kE5m2 ? DType::kE5m2 : DType::kE4m3;
}

// The largest magnitude of a finite code.
MIXPREC_INLINE constexpr float largest_code(CodeType type) {
  return is_integer(type)          ? float(1 << (bits_of(type) - 1))
         : type == CodeType::kE2m1 ? 6.0f
         : type == CodeType::kE4m3 ? 448.0f
                                   : 57344.0f;
}

struct QuantFormat {
  Scheme scheme;
  const char* name;
  CodeType code;
  ScaleType scale;
  bool has_tensor_scale;
  int block_columns;  // The default block is one row by this many: -1 for the whole row, 0 for one scale in all.

  MIXPREC_INLINE constexpr int codes_per_byte() const { return 8 / bits_of(code); }
  // Whether it is fp8 with float32 scales, which fp8 tensor cores can take as it is.
  MIXPREC_INLINE constexpr bool is_plain_fp8() const { return is_fp8(code) && scale == ScaleType::kFp32; }
};

// One row for each Scheme, in the enum's order. Device code reads it through kCodeOf and its neighbours.
inline constexpr QuantFormat kQuantFormats[] = {
    {Scheme::kE4m3, "e4m3", CodeType::kE4m3, ScaleType::kFp32, false, 0},
    {Scheme::kE5m2, "e5m2", CodeType::kE5m2, ScaleType::kFp32, false, 0},
    {Scheme::kMxfp8, "mxfp8", CodeType::kE4m3, ScaleType::kE8m0, false, 32},
    {Scheme::kMxfp4, "mxfp4", CodeType::kE2m1, ScaleType::kE8m0, false, 32},
    {Scheme::kNvfp4, "nvfp4", CodeType::kE2m1, ScaleType::kE4m3, true, 16},
    {Scheme::kInt8, "int8", CodeType::kInt8, ScaleType::kFp32, false, -1},
    {Scheme::kInt4, "int4", CodeType::kInt4, ScaleType::kFp32, false, 128},
};

constexpr int kSchemeCount = int(Scheme::kCount);
static_assert(sizeof kQuantFormats / sizeof(QuantFormat) == kSchemeCount, "kQuantFormats needs a row for each Scheme");
static_assert(
    [] {
      for (int row = 0; row < kSchemeCount; ++row)
        if (kQuantFormats[row].scheme != Scheme(row)) return false;
      return true;
    }(),
    "the rows of kQuantFormats must be in the order of Scheme");

template <Scheme kScheme>
constexpr CodeType kCodeOf = kQuantFormats[int(kScheme)].code;
template <Scheme kScheme>
constexpr ScaleType kScaleOf = kQuantFormats[int(kScheme)].scale;
template <Scheme kScheme>
constexpr bool kHasTensorScale = kQuantFormats[int(kScheme)].has_tensor_scale;

// Calls body.template operator()<S>() for the S that equals `scheme`, which must not come before kFirst.
template <Scheme kFirst = Scheme::kE4m3, class Body>
[[gnu::always_inline]] inline void visit_scheme(Scheme scheme, Body&& body) {
  if (scheme == kFirst) return body.template operator()<kFirst>();
  constexpr int kNext = static_cast<int>(kFirst) + 1;
  if constexpr (kNext < kSchemeCount) visit_scheme<static_cast<Scheme>(kNext)>(scheme, body);
}

// The value of a code, which is in the low bits of a word whose other bits are zero.
template <CodeType kCode, class Real>
MIXPREC_INLINE Real decode_code(BitsOf<Real> code) {
  using Bits = BitsOf<Real>;
  if constexpr (is_fp8(kCode)) {
    return decode<Real>(code, format_of(fp8_dtype(kCode)));
  } else if constexpr (is_integer(kCode)) {
    // Flipping the sign bit gives an excess code, which is put in the last places of 2^23.
    constexpr int kExcess = 1 << (bits_of(kCode) - 1);
    return bit_cast<Real>(code ^ (0x4B00'0000 | kExcess)) - (0x1p23f + kExcess);
  } else {
    const Bits magnitude = code & 7;
    const Bits bits = magnitude < 2 ? -magnitude & (126 << 23) : (magnitude << 22) + (126 << 23);
    return bit_cast<Real>(bits | (code ^ magnitude) << 28);
  }
}

// The value of a stored scale: the word of a float32, or else one byte.
template <ScaleType kScale, class Real>
MIXPREC_INLINE Real decode_scale(BitsOf<Real> stored) {
  if constexpr (kScale == ScaleType::kFp32) {
    return bit_cast<Real>(stored);
  } else if constexpr (kScale == ScaleType::kE4m3) {
    return decode<Real>(stored, format_of(DType::kE4m3));
  } else {
    // Byte 0 is the subnormal 2^-127, and byte 255 is NaN. Both have only the top bit of the mantissa set.
    return bit_cast<Real>(((stored + 1) & 254) == 0 ? stored << 23 | 1 << 22 : stored << 23);
  }
}

// Whether no finite code can pass `largest` under these scales, so that plain_value is the whole result. It is false
// if either scale is not finite. `tensor_scale` is ignored where the scheme has none, here and below.
template <Scheme kScheme>
MIXPREC_INLINE bool stays_in_range(float scale, float tensor_scale, float largest) {
  const float top = fabsf(scale) * largest_code(kCodeOf<kScheme>);
  return (kHasTensorScale<kScheme> ? top * fabsf(tensor_scale) : top) <= largest;
}

// The float32 value of a decoded code under a decoded scale.
template <Scheme kScheme, class Real>
MIXPREC_INLINE Real plain_value(Real code, Real scale, float tensor_scale) {
  if constexpr (kHasTensorScale<kScheme>) return code * scale * tensor_scale;
  return code * scale;
}

// The same value, as a float32 that gives the narrowed value when it is rounded to nearest in a type whose largest
// value is `largest`. An exact magnitude above `largest` and at most the next power of two becomes `largest`. For
// integers that limit is higher by 128 / 127.5 or 8 / 7.5, which is how far the lowest code passes its block's amax.
template <Scheme kScheme, class Real>
MIXPREC_INLINE Real narrowed_value(Real code, Real scale, float tensor_scale, float largest) {
  if constexpr (kHasTensorScale<kScheme>)
    return dequantized(code * scale, splat<Real>(tensor_scale), largest);
  else if constexpr (is_integer(kCodeOf<kScheme>))
    return dequantized_integer(code, scale, largest, 1.0f - 0.5f / largest_code(kCodeOf<kScheme>));
  else
    return dequantized(code, scale, largest);
}

}  // namespace mixprec
