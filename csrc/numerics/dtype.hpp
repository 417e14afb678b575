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

struct DTypeTraits {
  DType dtype;
  const char* name;
  const char* storage_name;  // NumPy's name for the dtype that holds it.
  int storage_bits;
  Format format;  // float64 has no Format, and carries that of float32, which is what it is narrowed to.
};

// One row for each DType, in the enum's order. Python reads its own table from this one.
inline constexpr DTypeTraits kDTypeTraits[] = {
    {DType::kFp64, "fp64", "float64", 64, {8, 23}},
    {DType::kFp32, "fp32", "float32", 32, {8, 23}},
    {DType::kTf32, "tf32", "float32", 32, {8, 10}},
    {DType::kBf16, "bf16", "bfloat16", 16, {8, 7}},
    {DType::kFp16, "fp16", "float16", 16, {5, 10}},
    {DType::kE4m3, "e4m3", "float8_e4m3fn", 8, {4, 3, false}},
    {DType::kE5m2, "e5m2", "float8_e5m2", 8, {5, 2}},
};

MIXPREC_INLINE constexpr bool is_fp8(DType type) { return type == DType::kE4m3 || type == DType::kE5m2; }
MIXPREC_INLINE constexpr bool is_half(DType type) { return type == DType::kBf16 || type == DType::kFp16; }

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
  static constexpr bool contains(DType type) { return ((type == kTypes) || ...); }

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
