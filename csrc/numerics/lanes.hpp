// Helpers that let one piece of arithmetic serve a GPU thread (a scalar) and a CPU (a compiler vector).
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

// Always inlined: the CPU kernels are compiled once per instruction set, and the linker would
// hand an out-of-line AVX-512 copy of a shared function to every caller.
#ifdef __CUDACC__
#define MIXPREC_INLINE __host__ __device__ __forceinline__
#else
#define MIXPREC_INLINE [[gnu::always_inline]] inline
#endif
#define MIXPREC_INLINE_LAMBDA __attribute__((always_inline))

namespace mixprec {

template <class To, class From>
MIXPREC_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
MIXPREC_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
MIXPREC_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}

// `value` in every lane. Subtracting zero keeps the sign of -0; adding it would not.
template <class Lanes, class Scalar>
MIXPREC_INLINE constexpr Lanes splat(Scalar value) {
  return value - Lanes{};
}

// The IEEE encoding of float, double or a vector of either. `Bits` is signed, because magnitudes
// order the same either way and AVX2 compares only signed integers.
template <class Real>
struct Ieee : Ieee<std::remove_cvref_t<decltype(Real{}[0])>> {
  using Bits = decltype(Real{} < Real{});
};

template <>
struct Ieee<float> {
  using Scalar = float;
  using Word = int32_t;
  using Bits = Word;
  static constexpr int kWidth = 32, kMantissaBits = 23, kBias = 127;
  static constexpr Word kInfinity = 0x7F80'0000, kMagnitudeMask = 0x7FFF'FFFF;
};

template <>
struct Ieee<double> {
  using Scalar = double;
  using Word = int64_t;
  using Bits = Word;
  static constexpr int kWidth = 64, kMantissaBits = 52, kBias = 1023;
  static constexpr Word kInfinity = 0x7FF0'0000'0000'0000, kMagnitudeMask = 0x7FFF'FFFF'FFFF'FFFF;
};

template <class Real>
using BitsOf = typename Ieee<Real>::Bits;

// The bits of |x|. As integers they order like the values, with NaN above infinity.
template <class Real>
MIXPREC_INLINE BitsOf<Real> magnitude_bits(Real x) {
  return bit_cast<BitsOf<Real>>(x) & Ieee<Real>::kMagnitudeMask;
}

// Any NaN becomes the one with the sign clear and every other bit set.
template <class Real>
MIXPREC_INLINE Real canonicalize_nan(Real x) {
  const Real nan = bit_cast<Real>(splat<BitsOf<Real>>(Ieee<Real>::kMagnitudeMask));
  return x != x ? nan : x;
}

// The square root is correctly rounded on every back end. Compilers turn the loop into one instruction.
template <class Real>
MIXPREC_INLINE Real square_root(Real x) {
  if constexpr (std::is_same_v<Real, float>) {
    return sqrtf(x);
  } else if constexpr (std::is_same_v<Real, double>) {
    return sqrt(x);
  } else {
    Real roots;
    for (unsigned lane = 0; lane < sizeof x / sizeof x[0]; ++lane) roots[lane] = square_root(x[lane]);
    return roots;
  }
}

// log2 of the least power of two that is `count` or more.
MIXPREC_INLINE constexpr int ceil_log2(int64_t count) {
  int shift = 0;
  while (int64_t(1) << shift < count) ++shift;
  return shift;
}

MIXPREC_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
MIXPREC_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace mixprec
