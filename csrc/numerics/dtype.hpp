// The dtypes and their floating-point formats. kDTypeTraits is the one table from which every fact about a dtype comes.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec {

// How an array's elements are stored. tf32 is a float32 word whose low 13 bits are zero.
// kCount is not a dtype, and stays last.
enum class DType : int { kFp64, kFp32, kTf32, kBf16, kFp16, kE4m3, kE5m2, kCount };

// The families of dtypes that kernels load, convert and store alike.
enum class DTypeKind : int { kDouble, kSingle, kHalf, kFp8 };

// A format that fits in float32. A "code" is its encoding, in the low bits of a word.
struct Format {
  int exponent_bits, mantissa_bits;
  bool has_infinity = true;  // Without it the top exponent holds numbers, and only all ones is NaN.

  bool operator==(const Format&) const = default;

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
  Format format;  // float64 has no Format of its own. It carries that of float32, to which it is converted.
  DTypeKind kind;
};

// One row for each DType, in the enum's order. Python reads its own table from this one.
inline constexpr DTypeTraits kDTypeTraits[] = {
    {DType::kFp64, "fp64", "float64", 64, {8, 23}, DTypeKind::kDouble},
    {DType::kFp32, "fp32", "float32", 32, {8, 23}, DTypeKind::kSingle},
    {DType::kTf32, "tf32", "float32", 32, {8, 10}, DTypeKind::kSingle},
    {DType::kBf16, "bf16", "bfloat16", 16, {8, 7}, DTypeKind::kHalf},
    {DType::kFp16, "fp16", "float16", 16, {5, 10}, DTypeKind::kHalf},
    {DType::kE4m3, "e4m3", "float8_e4m3fn", 8, {4, 3, false}, DTypeKind::kFp8},
    {DType::kE5m2, "e5m2", "float8_e5m2", 8, {5, 2}, DTypeKind::kFp8},
};

constexpr int kDTypeCount = int(DType::kCount);
static_assert(sizeof kDTypeTraits / sizeof(DTypeTraits) == kDTypeCount, "kDTypeTraits needs a row for each DType");
static_assert(
    [] {
      for (int row = 0; row < kDTypeCount; ++row)
        if (kDTypeTraits[row].dtype != DType(row)) return false;
      return true;
    }(),
    "the rows of kDTypeTraits must be in the order of DType");

namespace detail {

struct BytesColumn {
  static constexpr int of(const DTypeTraits& row) { return row.storage_bits / 8; }
};
struct FormatColumn {
  static constexpr Format of(const DTypeTraits& row) { return row.format; }
};
struct KindColumn {
  static constexpr DTypeKind of(const DTypeTraits& row) { return row.kind; }
};

template <class Column, int kRow>
constexpr auto kCell = Column::of(kDTypeTraits[kRow]);

// Reads one column of kDTypeTraits. Device code cannot index a host array at run time, so this unrolls the column into
// selects, one for each run of rows [kFirst, kRow] that have the same value.
template <class Column, int kFirst = 0, int kRow = 0>
MIXPREC_INLINE constexpr auto look_up(DType type) {
  constexpr auto kValue = kCell<Column, kRow>;
  if constexpr (kRow + 1 == kDTypeCount) {
    return kValue;
  } else if constexpr (kCell<Column, kRow + 1> == kValue) {
    return look_up<Column, kFirst, kRow + 1>(type);
  } else {
    const bool in_run = kFirst == kRow ? type == DType(kRow) : type <= DType(kRow);
    return in_run ? kValue : look_up<Column, kRow + 1, kRow + 1>(type);
  }
}

}  // namespace detail

MIXPREC_INLINE constexpr int size_of(DType type) { return detail::look_up<detail::BytesColumn>(type); }
MIXPREC_INLINE constexpr Format format_of(DType type) { return detail::look_up<detail::FormatColumn>(type); }
MIXPREC_INLINE constexpr DTypeKind kind_of(DType type) { return detail::look_up<detail::KindColumn>(type); }

MIXPREC_INLINE constexpr bool is_fp8(DType type) { return kind_of(type) == DTypeKind::kFp8; }
MIXPREC_INLINE constexpr bool is_half(DType type) { return kind_of(type) == DTypeKind::kHalf; }

// How far a code is shifted left in its stored word.
MIXPREC_INLINE constexpr int padding_bits(DType type) {
  const Format format = format_of(type);
  return kind_of(type) == DTypeKind::kDouble ? 0 : 8 * size_of(type) - 1 - format.exponent_bits - format.mantissa_bits;
}

// Whether every value of `from` is a value of `to`, so that the rounding mode cannot matter.
MIXPREC_INLINE constexpr bool is_exact(DType from, DType to) {
  return from != DType::kFp64 && format_of(from).exponent_bits <= format_of(to).exponent_bits &&
         format_of(from).mantissa_bits <= format_of(to).mantissa_bits;
}

// Throws std::invalid_argument, naming `type` and the dtypes whose bits are set in `listed`. It is out of line because
// the files that are built for each instruction set must not instantiate std::string (see cpu/kernel_table.hpp).
[[noreturn]] void throw_unlisted_dtype(DType type, uint64_t listed);

// The dtypes that a kernel is built for.
template <DType... kTypes>
struct DTypeList {
  MIXPREC_INLINE static constexpr bool contains(DType type) { return ((type == kTypes) || ...); }

  // Throws unless `type` is in this list. Launchers call it for kernels that branch on a dtype at run time.
  [[gnu::always_inline]] static void require(DType type) {
    if (!contains(type)) throw_unlisted_dtype(type, ((uint64_t(1) << int(kTypes)) | ...));
  }

  // Calls body.template operator()<T>() for the T of this list that equals `type`, and throws if there is none.
  template <class Body>
  static void visit(DType type, Body&& body) {
    require(type);
    ((type == kTypes ? body.template operator()<kTypes>() : void()), ...);
  }
};

using StoredTypes = DTypeList<DType::kFp64, DType::kFp32, DType::kBf16, DType::kFp16, DType::kE4m3, DType::kE5m2>;
using CastTargets = DTypeList<DType::kFp32, DType::kTf32, DType::kBf16, DType::kFp16, DType::kE4m3, DType::kE5m2>;
using WideTypes = DTypeList<DType::kFp32, DType::kBf16, DType::kFp16>;
using Fp8Types = DTypeList<DType::kE4m3, DType::kE5m2>;
using SumTypes = DTypeList<DType::kFp64, DType::kFp32>;

// Code that branches on a dtype at run time, and so cannot throw, asserts this of the list whose last member it takes
// for granted. A new member of the list then stops the build at each place that must learn of it.
template <class List, DType... kTypes>
constexpr bool kListIs = std::is_same_v<List, DTypeList<kTypes...>>;

}  // namespace mixprec
