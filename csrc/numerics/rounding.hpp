// Rounding to a format and back. This is the definition: where a back end uses a conversion
// instruction instead, it must give these bits.
#pragma once

#include "numerics/dtype.hpp"

namespace mixprec {

enum class Rounding : int { kNearest, kStochastic, kTowardZero };

constexpr int kRandomBits = 16;

struct RoundingRule {
  Rounding rounding = Rounding::kNearest;
  bool saturate = false;
};

namespace detail {

// For a format with the source's exponent range, rounding is an add and a shift, subnormals too.
template <bool kNearest, class Bits>
MIXPREC_INLINE Bits round_mantissa(Bits magnitude, int dropped, Bits rand_bits) {
  if (dropped == 0) return magnitude;
  if constexpr (kNearest)
    return (magnitude + ((splat<Bits>(1) << (dropped - 1)) - 1) + ((magnitude >> dropped) & 1)) >> dropped;
  const Bits increment =
      dropped >= kRandomBits ? rand_bits << (dropped - kRandomBits) : rand_bits >> (kRandomBits - dropped);
  return (magnitude + increment) >> dropped;
}

// The unsigned code in a format of smaller range. What overflows comes out above max_code().
template <bool kNearest, class Real, class Bits>
MIXPREC_INLINE Bits round_and_rebias(Bits magnitude, Format format, Bits rand_bits) {
  using Source = Ieee<Real>;
  using Word = typename Source::Word;
  constexpr int kMantissa = Source::kMantissaBits;
  const int dropped = kMantissa - format.mantissa_bits;
  const Bits smallest_normal = splat<Bits>(Word(Source::kBias + format.min_exponent()) << kMantissa);
  magnitude = min(magnitude, splat<Bits>(Word(Source::kBias + format.max_exponent() + 1) << kMantissa));

  if constexpr (kNearest) {
    // Adding a power of two whose last place is the format's makes the adder do the rounding.
    const Bits binade = max(magnitude & Source::kInfinity, smallest_normal);
    const Bits shifter = binade + (Word(dropped) << kMantissa);
    const Bits significand = bit_cast<Bits>(bit_cast<Real>(magnitude) + bit_cast<Real>(shifter)) - shifter;
    return significand + ((binade - smallest_normal) >> dropped);
  } else {
    // The code in fixed point, cut to kRandomBits of fraction.
    const Bits binade = min(magnitude & Source::kInfinity, smallest_normal);
    const Bits rebiased = magnitude - binade + (Word(1) << kMantissa);
    const Bits below_normal = min((smallest_normal - binade) >> kMantissa, splat<Bits>(Word(Source::kWidth - 1)));
    const Bits fixed =
        dropped >= kRandomBits ? rebiased >> (dropped - kRandomBits) : rebiased << (kRandomBits - dropped);
    return ((fixed >> below_normal) + rand_bits) >> kRandomBits;
  }
}

// Rounds a number from 0 to 2^24 to a whole number.
template <bool kNearest, class Real>
MIXPREC_INLINE Real round_to_whole(Real x, BitsOf<Real> rand_bits) {
  using Source = Ieee<Real>;
  using Word = typename Source::Word;
  const Real rand_fraction = bit_cast<Real>(Word(Source::kBias) << Source::kMantissaBits |
                                            rand_bits << (Source::kMantissaBits - kRandomBits)) -
                             1;
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Real, float>) return kNearest ? rintf(x) : truncf(__fadd_rz(x, rand_fraction));
#endif
  const Real shifter = splat<Real>(float(Word(1) << Source::kMantissaBits));
  const Real nearest = x < shifter ? x + shifter - shifter : x;
  if constexpr (kNearest) return nearest;
  const Real below = nearest > x ? nearest - 1 : nearest;
  return x - below >= 1 - rand_fraction ? below + 1 : below;
}

}  // namespace detail

// Returns the code of `x`, rounded once. `kNearest` must agree with `rule`. The other two roundings share an
// implementation: it steps away from zero when floor(fraction * 2^16) + rand_bits >= 2^16, and for rounding toward zero
// `rand_bits` is zero.
template <bool kNearest, class Real>
MIXPREC_INLINE BitsOf<Real> encode(Real x, Format format, RoundingRule rule, BitsOf<Real> rand_bits = {}) {
  using Source = Ieee<Real>;
  using Word = typename Source::Word;
  using Bits = BitsOf<Real>;
  const Bits magnitude = magnitude_bits(x);
  const Bits largest = splat<Bits>(Word(format.max_code()));
  const Bits overflow = largest + Word(!rule.saturate);

  Bits code = format.bias() == Source::kBias
                  ? detail::round_mantissa<kNearest>(min(magnitude, splat<Bits>(Source::kInfinity)),
                                                     Source::kMantissaBits - format.mantissa_bits, rand_bits)
                  : detail::round_and_rebias<kNearest, Real>(magnitude, format, rand_bits);
  code = min(code, overflow);
  if (!kNearest && rule.rounding == Rounding::kTowardZero)
    code = magnitude < Source::kInfinity ? min(code, largest) : code;

  const Bits nan = splat<Bits>(Word(format.nan_code()));
  Bits signed_code = code | ((bit_cast<Bits>(x) >> (Source::kWidth - 1)) & Word(format.sign_bit()));
  if (!format.has_infinity && !rule.saturate) signed_code = code > largest ? nan : signed_code;
  return magnitude > Source::kInfinity ? nan : signed_code;
}

// The format that round_value rounds to. `largest` is the format's largest value, or less if the result is stored in a
// dtype that lacks that value.
struct ValueRule {
  Format format;
  double largest;
  RoundingRule rule;
};

// What `encode` does, for any format, with the result as a value of x's type.
// `kInRange` promises that |x| <= largest.
template <bool kNearest, bool kInRange = false, class Real>
MIXPREC_INLINE Real round_value(Real x, const ValueRule& to, BitsOf<Real> rand_bits = BitsOf<Real>()) {
  using Source = Ieee<Real>;
  using Word = typename Source::Word;
  using Bits = BitsOf<Real>;
  constexpr int kMantissa = Source::kMantissaBits;
  const auto power = [](int exponent)
                         MIXPREC_INLINE_LAMBDA { return splat<Bits>(Word(Source::kBias + exponent) << kMantissa); };
  const Bits magnitude = magnitude_bits(x), sign = bit_cast<Bits>(x) ^ magnitude;
  const Bits capped = kInRange ? magnitude : min(magnitude, power(to.format.max_exponent() + 1));
  const int dropped = kMantissa - to.format.mantissa_bits;

  Bits rounded;
  if (to.format.bias() == Source::kBias) {
    rounded = detail::round_mantissa<kNearest>(capped, dropped, rand_bits) << dropped;
  } else {
    // Count the format's steps in x's binade, and round that count to a whole number. All of it is exact.
    const Bits step =
        max(capped & Source::kInfinity, power(to.format.min_exponent())) - (Word(to.format.mantissa_bits) << kMantissa);
    const Real steps = bit_cast<Real>(capped) * bit_cast<Real>(power(0) + (power(0) - step));
    rounded = bit_cast<Bits>(detail::round_to_whole<kNearest>(steps, rand_bits) * bit_cast<Real>(step));
  }
  if constexpr (kInRange) return bit_cast<Real>(rounded | sign);

  const Bits largest = bit_cast<Bits>(splat<Real>(typename Source::Scalar(to.largest))),
             nan = splat<Bits>(Source::kMagnitudeMask);
  Bits overflow = to.rule.saturate ? largest : to.format.has_infinity ? splat<Bits>(Source::kInfinity) : nan;
  if (!kNearest && to.rule.rounding == Rounding::kTowardZero)
    overflow = magnitude < Source::kInfinity ? largest : overflow;
  rounded = rounded > largest ? overflow : rounded;
  return bit_cast<Real>(max(magnitude, rounded) > Source::kInfinity ? nan : rounded | sign);
}

// The float32 value of a code. A NaN comes out as some NaN.
template <class Real>
MIXPREC_INLINE Real decode(BitsOf<Real> code, Format format) {
  using Bits = BitsOf<Real>;
  const int dropped = 23 - format.mantissa_bits;
  if (format.bias() == 127) return bit_cast<Real>(code << dropped);

  const Bits magnitude = code & format.nan_code();
  const Bits normal = (magnitude << dropped) + ((127 - format.bias()) << 23);
  // Subnormal codes are decoded by subtracting normal numbers, since many CPUs multiply a subnormal in microcode.
  const float smallest_normal = bit_cast<float>((127 + format.min_exponent()) << 23);
  const Bits subnormal = bit_cast<Bits>(bit_cast<Real>(normal + (1 << 23)) - smallest_normal);
  Bits bits = magnitude < (1 << format.mantissa_bits) ? subnormal : normal;
  bits = magnitude > format.max_code() ? normal | Ieee<float>::kInfinity : bits;
  return bit_cast<Real>(bits | ((code ^ magnitude) << (31 - format.exponent_bits - format.mantissa_bits)));
}

// The gap between the format's values in x's binade; NaN where x is not finite.
template <class Real>
MIXPREC_INLINE Real unit_in_last_place(Real x, Format format) {
  using Source = Ieee<Real>;
  using Word = typename Source::Word;
  using Bits = BitsOf<Real>;
  const Bits smallest_normal = splat<Bits>(Word(Source::kBias + format.min_exponent()) << Source::kMantissaBits);
  const Bits epsilon = splat<Bits>(Word(Source::kBias - format.mantissa_bits) << Source::kMantissaBits);
  const Bits binade = max(bit_cast<Bits>(x) & Source::kInfinity, smallest_normal);
  const Bits gap = bit_cast<Bits>(bit_cast<Real>(binade) * bit_cast<Real>(epsilon));
  return bit_cast<Real>(binade == Source::kInfinity ? splat<Bits>(Source::kMagnitudeMask) : gap);
}

}  // namespace mixprec
