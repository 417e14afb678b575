// The floating-point formats, as data.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec {

// How an array's elements are stored. tf32 is a float32 word whose low 13 bits are zero.
enum class DType : int { kFp64, kFp32, kTf32, kBf16, kFp16, kE4m3, kE5m2 };

// A format that fits in float32. A "code" is its encoding, in the low bits of a word.
struct Format {
  int exponent_bits, mantissa_bits;
  bool has_infinity = true;  // Without it the top exponent holds numbers, and only all ones is NaN.

  MIXPREC_INLINE constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  MIXPREC_INLINE constexpr int min_exponent() const { return 1 - bias(); }
  MIXPREC_INLINE constexpr int max_exponent() const { return bias() + !has_infinity; }
  MIXPREC_INLINE constexpr uint32_t sign_bit() const { return 1u << (exponent_bits + mantissa_bits); }
  MIXPREC_INLINE constexpr int32_t nan_code() const { return sign_bit() - 1; }
  // One more than this is what overflow gives: infinity, or NaN where there is none.
  MIXPREC_INLINE constexpr int32_t max_code() const { return nan_code() - (has_infinity ? 1 << mantissa_bits : 1); }
  MIXPREC_INLINE float max() const {
    return bit_cast<float>((max_code() << (23 - mantissa_bits)) + ((127 - bias()) << 23));
  }
};

// float64 has no Format; asking gives float32's, which is what it is narrowed to.
MIXPREC_INLINE constexpr Format format_of(DType type) {
  switch (type) {
    case DType::kTf32: return {8, 10};
    case DType::kBf16: return {8, 7};
    case DType::kFp16: return {5, 10};
    case DType::kE4m3: return {4, 3, false};
    case DType::kE5m2: return {5, 2};
    default: return {8, 23};
  }
}

MIXPREC_INLINE constexpr int size_of(DType type) {
  return type == DType::kFp64 ? 8 : type <= DType::kTf32 ? 4 : type <= DType::kFp16 ? 2 : 1;
}

// How far a code is shifted left in its stored word.
MIXPREC_INLINE constexpr int padding_bits(DType type) { return type == DType::kTf32 ? 13 : 0; }

// Whether every value of `from` is a value of `to`, so that the rounding mode cannot matter.
MIXPREC_INLINE constexpr bool is_exact(DType from, DType to) {
  return from != DType::kFp64 && format_of(from).exponent_bits <= format_of(to).exponent_bits &&
         format_of(from).mantissa_bits <= format_of(to).mantissa_bits;
}

template <DType... kTypes>
struct DTypeList {
  // Calls body.template operator()<T>() for the T of this list that equals `type`.
  template <class Body>
  static void visit(DType type, Body&& body) {
    ((type == kTypes ? body.template operator()<kTypes>() : void()), ...);
  }
};

using StoredTypes = DTypeList<DType::kFp64, DType::kFp32, DType::kBf16, DType::kFp16, DType::kE4m3, DType::kE5m2>;
using CastTargets = DTypeList<DType::kFp32, DType::kTf32, DType::kBf16, DType::kFp16, DType::kE4m3, DType::kE5m2>;
using WideTypes = DTypeList<DType::kFp32, DType::kBf16, DType::kFp16>;
using Fp8Types = DTypeList<DType::kE4m3, DType::kE5m2>;

}  // namespace mixprec
