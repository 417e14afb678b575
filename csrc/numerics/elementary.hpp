// Elementary functions of a float or a vector of them.
//
// On a CPU they are made of additions and multiplications alone, so every instruction set gives the same bits. A GPU
// fuses those operations, and uses its special function unit wherever that is accurate enough.
#pragma once

#include "numerics/lanes.hpp"

#ifdef __CUDACC__
// The CUDA back end defines these.
namespace mixprec::ptx {
__device__ __forceinline__ float ex2_approx_ftz(float x);
__device__ __forceinline__ float rcp_approx_ftz(float x);
}  // namespace mixprec::ptx
#endif

namespace mixprec {

constexpr float kInfinity = __builtin_huge_valf(), kNan = __builtin_nanf("");
constexpr float kLog2E = 1.44269504f;

// a * b + c
template <class A, class B, class C>
MIXPREC_INLINE auto multiply_add(A a, B b, C c) {
#ifdef __CUDA_ARCH__
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// a * b + c, where b is a power of two. The product needs no rounding, so a CPU with FMA gives the same bits as one
// without, provided that the product does not overflow, and underflows only beside a c that is zero or far larger.
template <class Real>
MIXPREC_INLINE Real scale_add(Real a, float b, float c) {
#if !defined(__CUDACC__) && (defined(__FMA__) || defined(__ARM_FEATURE_FMA))
  Real sum;
  for (unsigned i = 0; i < sizeof a / sizeof b; ++i) sum[i] = __builtin_fmaf(a[i], b, c);
  return sum;
#else
  return multiply_add(a, b, c);
#endif
}

// NaN stays NaN.
template <class Real>
MIXPREC_INLINE Real clamped(Real x, float low, float high) {
  return min(splat<Real>(high), max(splat<Real>(low), x));
}

MIXPREC_INLINE float inverse_square_root(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / square_root(x);
#endif
}

// sum / count, for a `count` of at least 1. The result is exact if the quotient is a float, and is NaN or infinite if
// the sum is infinite.
MIXPREC_INLINE float average(float sum, float count) {
#ifdef __CUDA_ARCH__
  const float inverse = ptx::rcp_approx_ftz(count), rough = sum * inverse;
  return fmaf(fmaf(-rough, count, sum), inverse, rough);
#else
  return sum / count;
#endif
}

namespace detail {

// Adding this rounds to a whole number, and leaves that number in the low bits.
constexpr float kRounder = 0x1.8p23f;

// ln 2 in two parts. The first times any float's exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// Coefficients are highest first.
template <class Real, class... Rest>
MIXPREC_INLINE Real polynomial(Real x, float highest, Rest... rest) {
  Real sum = splat<Real>(highest);
  ((sum = multiply_add(sum, x, rest)), ...);
  return sum;
}

// e^x for |x| up to ln(2) / 2. It is a minimax fit, with a relative error of 1.54 * 2^-24.
template <class Real>
MIXPREC_INLINE Real exp_near_zero(Real x) {
  return polynomial(x, 0.008290293f, 0.04189812f, 0.16667637f, 0.49999148f, 0.9999997f, 1.0f);
}

// The same fit for 2^x, with |x| up to 1 / 2. Estrin's scheme evaluates it in pairs of terms that are independent.
template <class Real>
MIXPREC_INLINE Real exp2_near_zero(Real x) {
  const Real square = x * x;
  const Real high =
      multiply_add(polynomial(x, 0.0013264692f, 0.009671557f), square, polynomial(x, 0.05550734f, 0.24022241f));
  return multiply_add(high, square, polynomial(x, 0.69314694f, 1.0f));
}

template <class Real>
MIXPREC_INLINE Real without_ln2s(Real x, Real count) {
  return multiply_add(count, -kLn2Low, multiply_add(count, -kLn2High, x));
}

// x * 2^n for |n| up to 250, where `rounded` is n + kRounder. Each of the two factors is a normal number.
template <class Real>
MIXPREC_INLINE Real times_power_of_two(Real x, Real rounded) {
  const BitsOf<Real> both = bit_cast<BitsOf<Real>>(rounded) - (bit_cast<int32_t>(kRounder) - 2 * 127), half = both >> 1;
  return x * bit_cast<Real>(half << 23) * bit_cast<Real>((both - half) << 23);
}

// A positive, finite x as 2^exponent * e^rest, where |rest| is at most ln(2) / 2.
template <class Real>
struct Logarithm {
  Real exponent, rest;

  MIXPREC_INLINE explicit Logarithm(Real x) {
    using Bits = BitsOf<Real>;
    constexpr int32_t kRootOfHalf = 0x3F35'04F3;
    const auto subnormal = x < 0x1p-126f;
    const Bits bits = magnitude_bits(subnormal ? x * 0x1p23f : x) - kRootOfHalf;
    exponent = bit_cast<Real>((bits >> 23) + bit_cast<int32_t>(kRounder)) -
               (subnormal ? splat<Real>(kRounder + 23) : splat<Real>(kRounder));
    const Real f = bit_cast<Real>((bits & 0x7F'FFFF) + kRootOfHalf) - 1.0f;
    // A minimax fit of ln(1 + f), with a relative error of 0.51 * 2^-24.
    const Real tail = polynomial(f, 0.08734912f, -0.14307642f, 0.14918002f, -0.16570495f, 0.19962068f, -0.25001755f,
                                 0.3333395f, -0.4999999f);
    rest = multiply_add(f * f, tail, f);
  }
};

}  // namespace detail

template <class Real>
MIXPREC_INLINE Real exponential(Real x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  x = clamped(x, -110, 90);
  const Real rounded = x * kLog2E + detail::kRounder;
  const Real near_one = detail::exp_near_zero(detail::without_ln2s(x, rounded - detail::kRounder));
  return detail::times_power_of_two(near_one, rounded);
#endif
}

// e^x, accurate enough for a result that is rounded to 16 bits.
template <class Real>
MIXPREC_INLINE Real coarse_exponential(Real x) {
#ifdef __CUDA_ARCH__
  return exp2f(x * kLog2E);
#else
  const Real power = clamped(x * kLog2E, -160, 130), rounded = power + detail::kRounder;
  return detail::times_power_of_two(detail::exp2_near_zero(power - (rounded - detail::kRounder)), rounded);
#endif
}

// e^x for an x that is at most 89, or NaN. A subnormal result may be flushed to zero, and a result near overflow may be
// infinite.
template <class Real>
MIXPREC_INLINE Real softmax_exp(Real x) {
#ifdef __CUDA_ARCH__
  return ptx::ex2_approx_ftz(x * kLog2E);
#else
  constexpr float kBiasedRounder = detail::kRounder + 127;
  // At -127 the biased exponent is 0, and so `scale` is zero.
  const Real power = max(splat<Real>(-127.0f), x * kLog2E);
  const Real rounded = power + kBiasedRounder, scale = bit_cast<Real>(bit_cast<BitsOf<Real>>(rounded) << 23);
  return detail::exp2_near_zero(power - (rounded - kBiasedRounder)) * scale;
#endif
}

template <class Real>
MIXPREC_INLINE Real logarithm(Real x) {
  const detail::Logarithm<Real> log(x);
  Real result = multiply_add(log.exponent, detail::kLn2High, multiply_add(log.exponent, detail::kLn2Low, log.rest));
  result = x < kInfinity ? result : x;
  result = x < 0.0f ? splat<Real>(kNan) : result;
  return x == 0.0f ? splat<Real>(-kInfinity) : result;
}

// ln x, accurate enough for a result that is rounded to 16 bits.
template <class Real>
MIXPREC_INLINE Real coarse_logarithm(Real x) {
#ifdef __CUDA_ARCH__
  // The hardware's error is absolute, 2^-22, which is too much near 1.
  const float f = x - 1;
  return fabsf(f) < 0x1p-5f ? fmaf(f * f, fmaf(f, 1.0f / 3, -0.5f), f) : __logf(x);
#else
  return logarithm(x);
#endif
}

// x^p. The caller picks the method that form() names: whole, root or general.
class Power {
 public:
  enum class Form : int { kWhole, kRoot, kGeneral };

  MIXPREC_INLINE explicit Power(double p) : p_(p), inverse_(p < 0) {
    const double size = p < 0 ? -p : p;
    const bool whole = size >= 0x1p53 || double(int64_t(size)) == size;
    form_ = whole && size <= 4 ? Form::kWhole : size == 0.5 ? Form::kRoot : Form::kGeneral;
    factors_ = form_ == Form::kWhole ? int(size) : 0;
    high_ = bit_cast<float>(bit_cast<int32_t>(p_) & -4096);
    low_ = p - high_;
    of_negative_ = whole ? 1 : kNan;
    sign_mask_ = whole && size < 0x1p53 && int64_t(size) % 2 ? INT32_MIN : 0;
  }

  MIXPREC_INLINE Form form() const { return form_; }

  template <class Real>
  MIXPREC_INLINE Real whole(Real x) const {
    const Real one = splat<Real>(1.0f);
    if (factors_ == 0) return x == x ? one : x;
    if (inverse_) x = 1.0f / x;
    const Real square = x * x;
    return factors_ == 1 ? x : square * (factors_ == 2 ? one : factors_ == 3 ? x : square);
  }

  template <class Real>
  MIXPREC_INLINE Real root(Real x) const {
    x = square_root(x + 0.0f);  // The root of -0 is +0.
    return inverse_ ? 1.0f / x : x;
  }

  // 2^(p log2 |x|). The large part of that product is exact, so the error does not grow with x's exponent.
  template <class Real>
  MIXPREC_INLINE Real general(Real x) const {
    const Real size = bit_cast<Real>(magnitude_bits(x));
    const detail::Logarithm<Real> log(size);
    const Real large = log.exponent * high_, small = multiply_add(log.exponent, low_, log.rest * kLog2E * p_);
    const Real rounded = clamped(large + small, -200, 200) + detail::kRounder;
    const Real fraction = clamped(large - (rounded - detail::kRounder) + small, -1, 1);
    Real result = detail::times_power_of_two(detail::exp2_near_zero(fraction), rounded);
    result = size < kInfinity ? result : size;
    result = size == kInfinity ? splat<Real>(inverse_ ? 0 : kInfinity) : result;
    return with_sign(size == 0.0f ? splat<Real>(inverse_ ? kInfinity : 0) : result, x);
  }

#ifdef __CUDACC__
  // Whether `coarse` is good for a result that is rounded to 16 bits. It magnifies the logarithm's error by p.
  bool may_be_coarse() const { return fabsf(p_) <= 256 && fabsf(p_) >= 0x1p-126f; }
  __device__ __forceinline__ float coarse(float x) const { return with_sign(exp2f(p_ * __log2f(fabsf(x))), x); }
#endif

 private:
  template <class Real>
  MIXPREC_INLINE Real with_sign(Real size, Real x) const {
    using Bits = BitsOf<Real>;
    return bit_cast<Real>(bit_cast<Bits>(x < 0.0f ? size * of_negative_ : size) | (bit_cast<Bits>(x) & sign_mask_));
  }

  float p_, high_, low_;  // p is high_ + low_, and high_ has 12 significant bits.
  bool inverse_;
  Form form_;
  int factors_;
  float of_negative_;  // NaN where a negative number has no such power.
  int32_t sign_mask_;
};

}  // namespace mixprec
