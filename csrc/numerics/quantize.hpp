// How each row of kQuantFormats chooses a block's scale, and rounds a scaled value to a code. quant_format.hpp has the
// way back.
#pragma once

#include "numerics/quant_format.hpp"
#include "numerics/scaling.hpp"

namespace mixprec {

// How an amax becomes a power of two. kUp never clips, kFloor is the OCP text's, and kEven rounds the amax first.
enum class MxRule : int { kUp, kFloor, kEven };

// What a scheme's scale depends on besides the amax of its block.
struct ScaleChoice {
  ScaleRule float_rule;  // For float32 scales.
  MxRule mx_rule;        // For e8m0 scales.
};

// The value that a block's amax is mapped to. For integers it lies between the highest code and the lowest.
MIXPREC_INLINE constexpr float amax_target(CodeType type) { return largest_code(type) - (is_integer(type) ? 0.5f : 0); }

// The two factors of a scheme with a tensor scale. Both are NaN if the tensor is not finite.
struct TensorScale {
  float multiplier = 1, scale = 1;

  template <Scheme kScheme>
  MIXPREC_INLINE static TensorScale from(const float* amax) {
    if constexpr (!kHasTensorScale<kScheme>) return {1, 1};
    constexpr float kLargest = largest_code(CodeType::kE4m3) * largest_code(kCodeOf<kScheme>);
    const float multiplier = multiplier_for<float>(magnitude_bits(*amax), {kLargest, 0, false});
    return {multiplier, scale_for(multiplier)};
  }
};

template <class Real>
struct BlockScale {
  BitsOf<Real> stored;  // A byte, or the word of a float32.
  Real multiplier;      // A NaN makes every code of the block NaN, or 0 in a type that has no NaN.
};

template <Scheme kScheme, class Real>
MIXPREC_INLINE BlockScale<Real> block_scale(BitsOf<Real> amax_bits, const ScaleChoice& choice, TensorScale tensor) {
  using Bits = BitsOf<Real>;
  constexpr float kLargest = largest_code(kCodeOf<kScheme>), kInverse = 1.0f / kLargest;
  const Bits nan = splat<Bits>(Ieee<float>::kMagnitudeMask);
  if constexpr (kScaleOf<kScheme> == ScaleType::kFp32) {
    const Real multiplier = multiplier_for<Real>(amax_bits, choice.float_rule);
    return {bit_cast<Bits>(scale_for(multiplier)), multiplier};
  } else if constexpr (kScaleOf<kScheme> == ScaleType::kE8m0) {
    constexpr Format kElement = kCodeOf<kScheme> == CodeType::kE2m1 ? Format{2, 1, false} : Format{4, 3, false};
    const Bits finite = min(amax_bits, splat<Bits>(Ieee<float>::kInfinity));
    Bits byte;
    if (choice.mx_rule == MxRule::kUp) {
      const Bits ratio = bit_cast<Bits>(bit_cast<Real>(finite) * kInverse);
      byte = ratio <= 0x40'0000 ? Bits{} : (ratio + 0x7F'FFFF) >> 23;
    } else {
      const int32_t half_step = choice.mx_rule == MxRule::kEven ? 1 << (22 - kElement.mantissa_bits) : 0;
      byte = max<Bits>(((finite + half_step) >> 23) - kElement.max_exponent(), Bits{});
    }
    const auto is_finite = amax_bits < Ieee<float>::kInfinity;
    return {is_finite ? byte : splat<Bits>(255), bit_cast<Real>(is_finite ? (254 - byte) << 23 : nan)};
  } else {
    const Bits byte = encode<true>(bit_cast<Real>(amax_bits) * (tensor.multiplier * kInverse), format_of(DType::kE4m3),
                                   {Rounding::kNearest, true}, Bits{});
    const Real inverse = 1.0f / (decode_scale<ScaleType::kE4m3, Real>(byte) * tensor.scale);
    return {byte, byte == 0 ? bit_cast<Real>(nan) : min(splat<Real>(0x1.FFFFFEp127f), inverse)};
  }
}

// The 4-bit or integer code of a scaled value that is not NaN. It saturates, but for integers the magnitude must be
// under largest_code, as it is once scaled for amax_target. The bits above the code are junk.
template <CodeType kCode, bool kNearest, class Real>
MIXPREC_INLINE BitsOf<Real> encode_number(Real scaled, BitsOf<Real> rand_bits) {
  using Bits = BitsOf<Real>;
  constexpr float kLargest = largest_code(kCode);
  // Adding it rounds to a whole number, which the last bits of the sum hold in two's complement.
  constexpr float kShifter = 0x1.8p23f;
  const auto bits = [](Real x) MIXPREC_INLINE_LAMBDA { return bit_cast<Bits>(x); };
  if constexpr (kCode == CodeType::kE2m1) {
    const Bits sign = bits(scaled) >> 28 & 8, capped = min(magnitude_bits(scaled), bits(splat<Real>(kLargest)));
    if constexpr (!kNearest) return detail::round_and_rebias<false, Real>(capped, {2, 1, false}, rand_bits) | sign;
    // Before it is rounded, the code of a magnitude x is the least of 2x, x + 2 and x / 2 + 4.
    const Real x = bit_cast<Real>(capped);
    return min(min(bits(x + x + kShifter), bits(x + (kShifter + 2))), bits(0.5f * x + (kShifter + 4))) | sign;
  } else {
    Real value = scaled;
    if constexpr (!kNearest) {
      const Real whole = detail::round_to_whole<false>(bit_cast<Real>(magnitude_bits(scaled)), rand_bits);
      value = bit_cast<Real>(bits(whole) | (bits(scaled) & INT32_MIN));
    }
    return min(bits(value + kShifter), bits(splat<Real>(kShifter + (kLargest - 1))));
  }
}

// The code of any scaled value, in a word whose other bits are zero. It saturates, so rounding toward zero is
// stochastic rounding with random bits of zero. A NaN becomes 0 in a type that has no NaN.
template <CodeType kCode, bool kNearest, class Real>
MIXPREC_INLINE BitsOf<Real> encode_code(Real scaled, BitsOf<Real> rand_bits) {
  if constexpr (is_fp8(kCode)) {
    return encode<kNearest>(scaled, format_of(fp8_dtype(kCode)),
                            {kNearest ? Rounding::kNearest : Rounding::kStochastic, true}, rand_bits);
  } else {
    const BitsOf<Real> code = encode_number<kCode, kNearest>(scaled, rand_bits) & ((1 << bits_of(kCode)) - 1);
    return scaled == scaled ? code : BitsOf<Real>{};
  }
}

}  // namespace mixprec
