// Statistics of what a format would lose. All results are integers, so they do not depend on the order of counting.
#pragma once

#include "ops/params/cast_quantize.hpp"

namespace mixprec {

// The limits are the bits of float64 values for a float64 source, and otherwise of float32 values.
struct HistogramLimits {
  static constexpr int kThresholds = 3, kCuts = 2;

  int64_t thresholds[kThresholds];  // Positive magnitudes.
  int64_t cuts[kCuts];              // Mantissas, at which every binade is divided.
};

// In memory the bins follow this header. Binade 0 holds zeros, and may also count padding. Binade 1 is that of the
// smallest subnormal, and the last binade holds infinities and NaNs.
struct ExponentHistogram {
  int64_t reaching[HistogramLimits::kThresholds];  // How many magnitudes are each threshold or more.
  int64_t largest;                                 // The bits of the largest finite magnitude.
  // The negated bits of the smallest magnitude above zero, without the sign bit, so that a maximum finds it.
  int64_t least_negated;

  MIXPREC_INLINE int64_t* bins() { return &least_negated + 1; }
};

template <class Real>
constexpr int kHistogramBins = (HistogramLimits::kCuts + 1) * (2 * Ieee<Real>::kBias + 2 + Ieee<Real>::kMantissaBits);

// `histogram` starts as zeros.
struct ExponentHistogramOp {
  Elements source;
  int64_t count;
  HistogramLimits limits;
  ExponentHistogram* histogram;
};

// The header of an ExponentHistogram, accumulated separately in each lane.
template <class Real>
struct HistogramSummary {
  using Source = Ieee<Real>;
  using Word = typename Source::Word;
  using Bits = BitsOf<Real>;

  Bits reaching[HistogramLimits::kThresholds], largest, least_negated;

  // Counts `x` as `times` elements, and returns its bin.
  MIXPREC_INLINE Bits add(Real x, const HistogramLimits& limits, Word times = 1) {
    constexpr int kMantissa = Source::kMantissaBits;
    constexpr Word kUnit = Word(1) << kMantissa;
    const Bits magnitude = magnitude_bits(x);
    for (int i = 0; i < HistogramLimits::kThresholds; ++i)
      reaching[i] += magnitude > Word(limits.thresholds[i] - 1) ? splat<Bits>(times) : Bits{};
    largest = max(largest, magnitude < Source::kInfinity ? magnitude : Bits{});
    least_negated = max(least_negated, -magnitude & Source::kMagnitudeMask);

    // A subnormal's mantissa, read as a whole number, is a normal value with the same significant bits.
    const Bits shifter = splat<Bits>((Source::kBias + kMantissa) * kUnit);
    const Bits whole = bit_cast<Bits>(bit_cast<Real>(magnitude | shifter) - bit_cast<Real>(shifter));
    const Bits subnormal = max(whole - (shifter - kUnit), splat<Bits>(-kMantissa * kUnit));
    const Bits normalised = magnitude < kUnit ? subnormal : magnitude;
    Bits bin = ((normalised >> kMantissa) + kMantissa) * (HistogramLimits::kCuts + 1);
    for (const int64_t cut : limits.cuts) bin += (normalised & (kUnit - 1)) > Word(cut - 1) ? splat<Bits>(1) : Bits{};
    return bin;
  }
};

struct UpdateCounts {
  int64_t nonzero, lost;
};

// Both arrays are fp32, bf16 or fp16, and `counts` starts as zeros.
struct LostUpdatesOp {
  Elements weights, updates;
  int64_t count;
  ValueRule to;
  UpdateCounts* counts;
};

// Whether a weight stored in the format is still the same after the exact sum with a non-zero update is rounded.
template <class Real>
MIXPREC_INLINE auto is_lost(Real weight, Real update, const ValueRule& to) {
  using Bits = BitsOf<Real>;
  weight = round_value<true>(weight, to);
  const Bits magnitude = magnitude_bits(weight);
  // Below a power of two the gap is half as wide.
  const Bits inward = (bit_cast<Bits>(weight) ^ bit_cast<Bits>(update)) >> 31;
  const Real gap = unit_in_last_place(bit_cast<Real>(max(magnitude + inward, Bits{})), to.format);
  const Real twice = 2 * bit_cast<Real>(magnitude_bits(update));
  // Only at a tie is the float32 sum sure to round as the exact one does.
  const auto stays = (twice < gap) | ((twice == gap) & (round_value<true>(weight + update, to) == weight));
  return stays & (update != 0) & (magnitude < Ieee<Real>::kInfinity);
}

// The target has the source's type.
struct AbsOp {
  Elements source;
  char* target;
  int64_t count;
};

// The mask that clears the sign bits in four bytes of elements, or in the upper four bytes of a float64.
MIXPREC_INLINE constexpr uint32_t magnitude_mask(DType type) {
  return size_of(type) == 1 ? 0x7F7F'7F7F : size_of(type) == 2 ? 0x7FFF'7FFF : 0x7FFF'FFFF;
}

}  // namespace mixprec
