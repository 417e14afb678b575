// Rounding a thread's values into a chunk, by conversion instructions where they give the bits of
// numerics/rounding.hpp.
#pragma once

#include "cuda/chunk.cuh"
#include "numerics/philox.hpp"

namespace mixprec::cuda {

// The noise of a chunk, two elements to a word.
template <int kCount>
struct ChunkNoise {
  uint32_t words[kCount / 2];
  __device__ __forceinline__ int32_t operator[](int i) const {
    return i % 2 ? words[i / 2] >> 16 : words[i / 2] & 0xFFFF;
  }
};

class NoiseSource {
 public:
  __device__ __forceinline__ NoiseSource(Rounding rounding, const Noise& noise)
      : random_(rounding == Rounding::kStochastic), seed_(noise.seed), draw_(random_ ? noise.draw() : 0) {}

  // `aligned` says that `position` is a multiple of kCount, so that one counter covers the chunk.
  template <int kCount>
  __device__ __forceinline__ ChunkNoise<kCount> at(int64_t position, bool aligned) const {
    ChunkNoise<kCount> noise{};
    if (!random_) return noise;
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
    memcpy(noise.words, words, sizeof noise.words);
    return noise;
  }

 private:
  __device__ __forceinline__ void generate(uint64_t counter, uint32_t* to) const {
    uint32_t words[4] = {uint32_t(counter), uint32_t(counter >> 32), uint32_t(draw_), uint32_t(draw_ >> 32)};
    philox(words, seed_, [](uint32_t a, uint32_t b) { return ptx::mul_wide(a, b); });
    memcpy(to, words, sizeof words);
  }

  // Selects, because an index known only at run time would put the array in local memory.
  __device__ __forceinline__ static void drop_words(uint32_t (&words)[8], bool wanted, int count) {
#pragma unroll
    for (int i = 0; i + count < 8; ++i) words[i] = wanted ? words[i + count] : words[i];
  }

  bool random_;
  uint64_t seed_, draw_;
};

namespace detail {

// Rounds to an fp8 value that is still a float32, which `cvt` then converts exactly. Scaling down
// toward zero lines the format's subnormals up with float32's, so one mask serves every binade.
template <Type kType>
__device__ __forceinline__ float round_directed_to_fp8(float x, int32_t noise) {
  constexpr Format kFormat = format_of(kType);
  constexpr int kDropped = 23 - kFormat.mantissa_bits;
  const uint32_t scaled = __float_as_uint(__fmul_rz(x, __int_as_float(kFormat.bias() << 23)));
  const uint32_t rounded = (scaled + (noise << (kDropped - kNoiseBits))) & -(1u << kDropped);
  return x == x ? __uint_as_float(rounded) * __int_as_float((254 - kFormat.bias()) << 23) : x;
}

// `cvt` to fp8 always saturates. This undoes it for what overflows.
template <Type kType, int kCount>
__device__ __forceinline__ void mark_overflows(Chunk<kType, kCount>& chunk, const float (&values)[kCount],
                                               Rounding rounding) {
  constexpr Format kFormat = format_of(kType);
  // Half a step above the largest value is a tie, which overflows if the largest code is odd.
  const int32_t tie = __float_as_int(kFormat.max()) + (1 << (22 - kFormat.mantissa_bits));
  const float threshold =
      __int_as_float(rounding == Rounding::kTowardZero ? Ieee<float>::kInfinity : tie + 1 - kFormat.max_code() % 2);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    // From the largest code to infinity with its sign, or to NaN without.
    const uint32_t byte = 1u << i % 4 * 8;
    uint32_t& word = chunk.words[i / 4];
    if (fabsf(values[i]) >= threshold) word = kFormat.has_infinity ? word + byte : (word + byte) & ~(byte << 7);
  }
}

}  // namespace detail

template <Type kType, bool kNearest, class Real, int kCount>
__device__ __forceinline__ Chunk<kType, kCount> narrow(const Real (&values)[kCount], RoundingRule rule,
                                                       ChunkNoise<kCount> noise = {}) {
  constexpr bool kFromFloat = std::is_same_v<Real, float>;
#ifdef MIXPREC_HAS_FP8_CONVERSIONS
  constexpr bool kConvertsFp8 = kFromFloat && size_of(kType) == 1;
#else
  constexpr bool kConvertsFp8 = false;
#endif
  Chunk<kType, kCount> chunk{};
  if constexpr (kConvertsFp8) {
    float rounded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      rounded[i] = kNearest ? values[i] : detail::round_directed_to_fp8<kType>(values[i], noise[i]);
#pragma unroll
    for (int i = 0; i < kCount; i += 4) chunk.words[i / 4] = ptx::cvt_rn_satfinite_x4<kType>(rounded + i);
    if (!rule.saturate) detail::mark_overflows(chunk, rounded, rule.rounding);
  } else if constexpr (kFromFloat && kNearest && (size_of(kType) == 2 || kType == Type::kFp32)) {
    const float limit = rule.saturate ? format_of(kType).max() : __int_as_float(Ieee<float>::kInfinity);
    float clamped[kCount];
    memcpy(clamped, values, sizeof clamped);
    if (rule.saturate || kType == Type::kFp32) {  // This settles NaN too, as `cvt` does for the other types.
#pragma unroll
      for (float& value : clamped) value = ptx::max_nan(ptx::min_nan(value, limit), -limit);
    }
#pragma unroll
    for (int i = 0; i < chunk.kWords; ++i) {
      if constexpr (kType == Type::kFp32)
        chunk.words[i] = __float_as_uint(clamped[i]);
      else
        chunk.words[i] = ptx::cvt_rn_x2<kType>(clamped[2 * i], clamped[2 * i + 1]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      chunk.insert(i, uint32_t(encode<kNearest>(values[i], format_of(kType), rule, noise[i])) << padding_bits(kType));
  }
  return chunk;
}

}  // namespace mixprec::cuda
