// Converts a thread's values into a Vec. It uses conversion instructions wherever they give the bits of
// numerics/rounding.hpp.
#pragma once

#include "cuda/common/vec.cuh"
#include "cuda/ptx/arithmetic.cuh"
#include "numerics/philox.hpp"

namespace mixprec::cuda {

// The random bits of a vector, two elements to a word.
template <int kCount>
struct VecRandomBits {
  uint32_t words[kCount / 2];
  __device__ __forceinline__ int32_t operator[](int i) const {
    return i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xFFFF;
  }

  // Returns bits + (element i << shift), for a shift below 8. One dp2a instruction selects, shifts and adds.
  __device__ __forceinline__ uint32_t added_to(uint32_t bits, int i, int shift) const {
    return __dp2a_lo(words[i / 2], 1u << (shift + i % 2 * 8), bits);
  }
};

class RandomBitsSource {
 public:
  __device__ __forceinline__ RandomBitsSource(Rounding rounding, const PhiloxState& rng)
      : random_(rounding == Rounding::kStochastic), seed_(rng.seed), draw_(random_ ? rng.draw() : 0) {}

  __device__ __forceinline__ bool is_random() const { return random_; }
  // Tells the compiler that rounding is stochastic. It then computes Philox's round keys once, and not behind a branch
  // for each vector.
  __device__ __forceinline__ void assume_random() { random_ = true; }

  // Computes the random bits of all of a thread's vectors. That needs no data, so it can run while they load. `skipped`
  // is added to every element's index.
  template <int kCount, int kVecs, class RangeOf>
  __device__ __forceinline__ void fill(VecRandomBits<kCount> (&rand_bits)[kVecs], RangeOf range,
                                       int skipped = 0) const {
    if (!random_) return;
    if (skipped) {
      mark_unusual();
#pragma unroll
      for (int c = 0; c < kVecs; ++c) rand_bits[c] = at<kCount>(range(c).first + skipped, false);
    } else {
#pragma unroll
      for (int c = 0; c < kVecs; ++c) rand_bits[c] = at<kCount>(range(c).first, true);
    }
  }

  // `aligned` says that `position` is a multiple of kCount, so that one counter covers the vector.
  template <int kCount>
  __device__ __forceinline__ VecRandomBits<kCount> at(int64_t position, bool aligned) const {
    VecRandomBits<kCount> rand_bits{};
    if (!random_) return rand_bits;
    const uint64_t counter = uint64_t(position) / kElementsPerCounter;
    uint32_t words[8] = {};
    generate(counter, words);
    if (aligned) {
#pragma unroll
      for (int step = 2; step >= kCount / 2; step /= 2) drop_words(words, position & 2 * step, step);
    } else {
      generate(counter + 1, words + 4);
      drop_words(words, position & 4, 2);
      drop_words(words, position & 2, 1);
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], (position & 1) * 16);
    }
    memcpy(rand_bits.words, words, sizeof rand_bits.words);
    return rand_bits;
  }

 private:
  __device__ __forceinline__ void generate(uint64_t counter, uint32_t* to) const {
    uint32_t words[4] = {uint32_t(counter), uint32_t(counter >> 32), uint32_t(draw_), uint32_t(draw_ >> 32)};
    philox(words, seed_, [](uint32_t a, uint32_t b) { return ptx::mul_wide(a, b); });
    memcpy(to, words, sizeof words);
  }

  // Shifts `words` down by `count` with selects, because an index known only at run time would put the array in local
  // memory.
  __device__ __forceinline__ static void drop_words(uint32_t (&words)[8], bool wanted, int count) {
#pragma unroll
    for (int i = 0; i + count < 8; ++i) words[i] = wanted ? words[i + count] : words[i];
  }

  bool random_;
  uint64_t seed_, draw_;
};

namespace detail {

// Rounds element i of a vector, stochastically or toward zero, to an fp8 or bf16 value that is still a float32. `cvt`
// then converts that value exactly.
//
// Scaling down toward zero lines the format's subnormals up with float32's, so one mask serves every binade. Adding the
// random bits can carry out of a NaN. The final FMA adds a tiny multiple of x, which restores a NaN and is too small to
// change any number.
template <DType kType, int kCount>
__device__ __forceinline__ float round_directed(float x, VecRandomBits<kCount> rand_bits, int i) {
  constexpr Format kFormat = format_of(kType);
  constexpr int kDropped = 23 - kFormat.mantissa_bits;
  const auto rounded = [&](float value) {
    return __uint_as_float(rand_bits.added_to(__float_as_uint(value), i, kDropped - kRandomBits) & -(1u << kDropped));
  };
  if constexpr (kType == DType::kBf16) return __fmaf_rn(x, 0x1p-100f, rounded(x));
  const float scaled = __fmul_rz(x, __int_as_float(kFormat.bias() << 23));
  return __fmaf_rn(rounded(scaled), __int_as_float((254 - kFormat.bias()) << 23), scaled);
}

// Returns x plus a random fraction of an fp16 ulp, for the caller to truncate. round_directed cannot serve fp16,
// because float32 has too few bits below fp16's subnormals.
__device__ __forceinline__ float add_fp16_rand_bits(float x, int32_t rand_bits, RoundingRule rule) {
  const int32_t binade = __float_as_int(fminf(fmaxf(fabsf(x), 0x1p-14f), 0x1p15f)) & Ieee<float>::kInfinity;
  const float share = __int_as_float(__float_as_int(0x1p-3f) + rand_bits) - 0x1p-3f;  // rand_bits * 2^-26
  const float sum = __fmaf_rz(copysignf(__int_as_float(binade), x), share, x);
  // Truncation never overflows, so a value that should overflow is scaled past float32's own limit, and back.
  const bool overflows = rule.rounding == Rounding::kStochastic;
  return sum * (overflows ? 0x1p112f : 1.0f) * (overflows ? 0x1p-112f : 1.0f);
}

// `cvt` to fp8 always saturates. This replaces the saturated code of each value that should have overflowed.
template <DType kType, int kCount>
__device__ __forceinline__ void mark_overflows(Vec<kType, kCount>& vec, const float (&values)[kCount],
                                               Rounding rounding) {
  constexpr Format kFormat = format_of(kType);
  uint32_t carries = 0;  // A byte's top bit is set if its code is the largest or above.
#pragma unroll
  for (uint32_t word : vec.words) carries |= (word & 0x7F7F'7F7F) + (0x80 - kFormat.max_code()) * 0x0101'0101;
  if (__builtin_expect(!(carries & 0x8080'8080), true)) return;
  mark_unusual();

  // Half a step above the largest value is a tie, which overflows if the largest code is odd.
  const int32_t tie = __float_as_int(kFormat.max()) + (1 << (22 - kFormat.mantissa_bits));
  const float threshold =
      __int_as_float(rounding == Rounding::kTowardZero ? Ieee<float>::kInfinity : tie + 1 - kFormat.max_code() % 2);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    // The code after the largest is infinity, which keeps its sign, or NaN, which loses it.
    const uint32_t byte = 1u << i % 4 * 8;
    uint32_t& word = vec.words[i / 4];
    if (fabsf(values[i]) >= threshold) word = kFormat.has_infinity ? word + byte : (word + byte) & ~(byte << 7);
  }
}

}  // namespace detail

template <DType kType, bool kNearest, class Real, int kCount>
__device__ __forceinline__ Vec<kType, kCount> convert(const Real (&values)[kCount], RoundingRule rule,
                                                      VecRandomBits<kCount> rand_bits = {}) {
  constexpr bool kFromFloat = std::is_same_v<Real, float>;
#ifdef MIXPREC_HAS_FP8_CONVERSIONS
  constexpr bool kConvertsFp8 = kFromFloat && is_fp8(kType);
#else
  constexpr bool kConvertsFp8 = false;
#endif
  Vec<kType, kCount> vec{};
  if constexpr (kConvertsFp8) {
    float rounded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      rounded[i] = kNearest ? values[i] : detail::round_directed<kType>(values[i], rand_bits, i);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) vec.words[i / 4] = ptx::cvt_rn_satfinite_x4<kType>(rounded + i);
    if (!rule.saturate) detail::mark_overflows(vec, rounded, rule.rounding);
  } else if constexpr (kFromFloat && (is_half(kType) || (kNearest && kType == DType::kFp32))) {
    static_assert(WideTypes::contains(kType));
    const float limit = rule.saturate ? format_of(kType).max() : __int_as_float(Ieee<float>::kInfinity);
    float clamped[kCount];
    memcpy(clamped, values, sizeof clamped);
    // The clamp also makes NaN canonical, as `cvt` does for the other dtypes.
    if (rule.saturate || kType == DType::kFp32) {
#pragma unroll
      for (float& value : clamped) value = ptx::max_nan(ptx::min_nan(value, limit), -limit);
    }
#pragma unroll
    for (int i = 0; i < kCount; i += 4 / size_of(kType)) {
      if constexpr (kType == DType::kFp32)
        vec.words[i] = __float_as_uint(clamped[i]);
      else if constexpr (kNearest)
        vec.words[i / 2] = ptx::cvt_rn_x2<kType>(clamped[i], clamped[i + 1]);
      else if constexpr (kType == DType::kBf16)
        vec.words[i / 2] = ptx::cvt_rn_x2<kType>(detail::round_directed<kType>(clamped[i], rand_bits, i),
                                                 detail::round_directed<kType>(clamped[i + 1], rand_bits, i + 1));
      else
        vec.words[i / 2] = ptx::cvt_rz_f16x2(detail::add_fp16_rand_bits(clamped[i], rand_bits[i], rule),
                                             detail::add_fp16_rand_bits(clamped[i + 1], rand_bits[i + 1], rule));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      vec.insert(i, uint32_t(encode<kNearest>(values[i], format_of(kType), rule, rand_bits[i])) << padding_bits(kType));
  }
  return vec;
}

// Converts to nearest even. A float32 NaN keeps its bits.
template <DType kType, int kCount>
__device__ __forceinline__ Vec<kType, kCount> convert_rn(const float (&values)[kCount]) {
  if constexpr (kType != DType::kFp32) {
    return convert<kType, true>(values, {});
  } else {
    Vec<kType, kCount> vec;
    memcpy(vec.words, values, sizeof values);
    return vec;
  }
}

// Calls body.template operator()<type>(). The launcher must have checked that `type` is one of WideTypes.
template <class Body>
__device__ __forceinline__ void visit_wide(DType type, Body body) {
  static_assert(kListIs<WideTypes, DType::kFp32, DType::kBf16, DType::kFp16>);
  if (type == DType::kBf16)
    body.template operator()<DType::kBf16>();
  else if (type == DType::kFp16)
    body.template operator()<DType::kFp16>();
  else
    body.template operator()<DType::kFp32>();
}

}  // namespace mixprec::cuda
