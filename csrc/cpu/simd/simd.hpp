// The vector types of one instruction set, and the few things that need its intrinsics. All other
// vector code is written with the compiler's operators.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#include "numerics/lanes.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr int kLanes = kVectorBytes / 4;

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef double F64 __attribute__((vector_size(kVectorBytes)));
typedef uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef uint64_t U64 __attribute__((vector_size(kVectorBytes)));
using I32 = BitsOf<F32>;
using I64 = BitsOf<F64>;

template <class Vector>
MIXPREC_INLINE Vector load(const void* from) {
  Vector vector;
  memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
MIXPREC_INLINE void store(void* to, Vector vector) {
  memcpy(to, &vector, sizeof vector);
}

// Each instruction set defines:
//   load_bytes, load_halves   kLanes unsigned 8- or 16-bit values, one to a lane
//   pack_bytes, pack_halves   the reverse, from four or two vectors whose lanes fit
//   multiply_low_words        the 64-bit product of each lane's low word and a constant
//   any_nan                   whether a lane of either vector is NaN
//   stream                    an aligned store that bypasses the caches; finish_streaming orders them
// and, where MIXPREC_HAS_FP16_CONVERSIONS is set, load_fp16 and pack_fp16 (to nearest even).
#if defined(__AVX512F__)

#define MIXPREC_HAS_FP16_CONVERSIONS
MIXPREC_INLINE I32 load_bytes(const void* from) { return I32(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
MIXPREC_INLINE I32 load_halves(const void* from) { return I32(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
MIXPREC_INLINE F32 load_fp16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
MIXPREC_INLINE I32 pack_halves(I32 a, I32 b) {
  const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
  return I32(_mm512_permutexvar_epi64(order, _mm512_packus_epi32(__m512i(a), __m512i(b))));
}
MIXPREC_INLINE I32 pack_bytes(I32 a, I32 b, I32 c, I32 d) {
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const __m512i low = _mm512_packus_epi32(__m512i(a), __m512i(b)), high = _mm512_packus_epi32(__m512i(c), __m512i(d));
  return I32(_mm512_permutexvar_epi32(order, _mm512_packus_epi16(low, high)));
}
MIXPREC_INLINE I32 pack_fp16(F32 a, F32 b) {
  const __m512i low = _mm512_castsi256_si512(_mm512_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
  return I32(_mm512_inserti64x4(low, _mm512_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT), 1));
}
MIXPREC_INLINE U64 multiply_low_words(U64 a, uint32_t b) {
  return U64(_mm512_mul_epu32(__m512i(a), _mm512_set1_epi64(b)));
}
MIXPREC_INLINE bool any_nan(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_UNORD_Q); }
MIXPREC_INLINE void stream(void* to, I32 vector) { _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(vector)); }
MIXPREC_INLINE void finish_streaming() { _mm_sfence(); }

#elif defined(__AVX2__)

#define MIXPREC_HAS_FP16_CONVERSIONS
MIXPREC_INLINE I32 load_bytes(const void* from) { return I32(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
MIXPREC_INLINE I32 load_halves(const void* from) { return I32(_mm256_cvtepu16_epi32(load<__m128i>(from))); }
MIXPREC_INLINE F32 load_fp16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
MIXPREC_INLINE I32 pack_halves(I32 a, I32 b) {
  return I32(_mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(a), __m256i(b)), 0b11'01'10'00));
}
MIXPREC_INLINE I32 pack_bytes(I32 a, I32 b, I32 c, I32 d) {
  const __m256i low = _mm256_packus_epi32(__m256i(a), __m256i(b)), high = _mm256_packus_epi32(__m256i(c), __m256i(d));
  return I32(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
MIXPREC_INLINE I32 pack_fp16(F32 a, F32 b) {
  return I32(
      _mm256_setr_m128i(_mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT), _mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT)));
}
MIXPREC_INLINE U64 multiply_low_words(U64 a, uint32_t b) {
  return U64(_mm256_mul_epu32(__m256i(a), _mm256_set1_epi64x(b)));
}
MIXPREC_INLINE bool any_nan(F32 a, F32 b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)); }
MIXPREC_INLINE void stream(void* to, I32 vector) { _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(vector)); }
MIXPREC_INLINE void finish_streaming() { _mm_sfence(); }

#elif defined(__x86_64__)

MIXPREC_INLINE I32 load_bytes(const void* from) {
  return I32(_mm_unpacklo_epi16(_mm_unpacklo_epi8(_mm_cvtsi32_si128(load<int>(from)), __m128i{}), __m128i{}));
}
MIXPREC_INLINE I32 load_halves(const void* from) { return I32(_mm_unpacklo_epi16(_mm_loadu_si64(from), __m128i{})); }
// SSE2 packs 32-bit lanes only with signed saturation, so the halves are sign-extended first.
MIXPREC_INLINE I32 pack_halves(I32 a, I32 b) {
  return I32(_mm_packs_epi32(__m128i(a << 16 >> 16), __m128i(b << 16 >> 16)));
}
MIXPREC_INLINE I32 pack_bytes(I32 a, I32 b, I32 c, I32 d) {
  return I32(_mm_packus_epi16(_mm_packs_epi32(__m128i(a), __m128i(b)), _mm_packs_epi32(__m128i(c), __m128i(d))));
}
MIXPREC_INLINE U64 multiply_low_words(U64 a, uint32_t b) { return U64(_mm_mul_epu32(__m128i(a), _mm_set1_epi64x(b))); }
MIXPREC_INLINE bool any_nan(F32 a, F32 b) { return _mm_movemask_ps(_mm_cmpunord_ps(a, b)); }
MIXPREC_INLINE void stream(void* to, I32 vector) { _mm_stream_si128(static_cast<__m128i*>(to), __m128i(vector)); }
MIXPREC_INLINE void finish_streaming() { _mm_sfence(); }

#else

#define MIXPREC_HAS_FP16_CONVERSIONS
MIXPREC_INLINE I32 load_bytes(const void* from) {
  return I32(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}
MIXPREC_INLINE I32 load_halves(const void* from) { return I32(vmovl_u16(load<uint16x4_t>(from))); }
MIXPREC_INLINE F32 load_fp16(const void* from) { return F32(vcvt_f32_f16(load<float16x4_t>(from))); }
MIXPREC_INLINE I32 pack_halves(I32 a, I32 b) { return I32(vuzp1q_u16(uint16x8_t(a), uint16x8_t(b))); }
MIXPREC_INLINE I32 pack_bytes(I32 a, I32 b, I32 c, I32 d) {
  return I32(vuzp1q_u8(uint8x16_t(pack_halves(a, b)), uint8x16_t(pack_halves(c, d))));
}
MIXPREC_INLINE I32 pack_fp16(F32 a, F32 b) {
  return I32(vcvt_high_f16_f32(vcvt_f16_f32(float32x4_t(a)), float32x4_t(b)));
}
MIXPREC_INLINE U64 multiply_low_words(U64 a, uint32_t b) { return U64(vmull_n_u32(vmovn_u64(uint64x2_t(a)), b)); }
MIXPREC_INLINE bool any_nan(F32 a, F32 b) { return vmaxvq_u32(uint32x4_t((a != a) | (b != b))); }
// Arm cores notice a run of whole-line writes and stop allocating by themselves.
MIXPREC_INLINE void stream(void* to, I32 vector) { store(to, vector); }
MIXPREC_INLINE void finish_streaming() {}

#endif

template <int... kIndex>
struct LaneIndices {};
template <int kCount, int... kIndex>
struct MakeLaneIndices : MakeLaneIndices<kCount - 1, kCount - 1, kIndex...> {};
template <int... kIndex>
struct MakeLaneIndices<0, kIndex...> : LaneIndices<kIndex...> {};

// The vector whose lane i is lane kPick(i) of `a` followed by `b`.
template <auto kPick, class Vector>
MIXPREC_INLINE Vector shuffle(Vector a, Vector b) {
  return [&]<int... kIndex>(LaneIndices<kIndex...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(a, b, kPick(kIndex)...);
  }(MakeLaneIndices<sizeof(Vector) / sizeof(a[0])>{});
}

constexpr int even_lane(int i) { return 2 * i; }
constexpr int odd_lane(int i) { return 2 * i + 1; }
constexpr int swap_middle_lanes(int i) { return i / 2 + i % 2 * 2; }

// combine(even lanes, odd lanes) of `a` followed by `b`. 32-bit lanes may reach `combine` in another order.
template <class Vector, class Combine>
MIXPREC_INLINE Vector combine_pairs(Vector a, Vector b, Combine combine) {
  if constexpr (kVectorBytes == 32 && sizeof(a[0]) == 4) {
    // AVX2's shuffles across 128 bits are slow on AMD's cores, so only the result crosses.
    const Vector mixed = combine(__builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14),
                                 __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15));
    return Vector(shuffle<swap_middle_lanes>(F64(mixed), F64(mixed)));
  } else {
    return combine(shuffle<even_lane>(a, b), shuffle<odd_lane>(a, b));
  }
}

template <int kDistance>
constexpr int opposite_lane(int i) {
  return i ^ kDistance;
}

// Converts the lower or the upper half of the lanes to float64.
template <int kHalf>
MIXPREC_INLINE F64 widen(F32 x) {
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, kHalf));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm256_extractf128_ps(x, kHalf));
#elif defined(__x86_64__)
  return _mm_cvtps_pd(kHalf ? _mm_movehl_ps(x, x) : x);
#else
  return F64(kHalf ? vcvt_high_f64_f32(float32x4_t(x)) : vcvt_f64_f32(vget_low_f32(float32x4_t(x))));
#endif
}

// The low words of a's lanes, then of b's.
MIXPREC_INLINE I32 pack_words(I64 a, I64 b) {
  return I32(combine_pairs(F32(a), F32(b), [](F32 low, F32) { return low; }));
}

template <int kDistance = kLanes / 2>
MIXPREC_INLINE int32_t max_lane(I32 vector) {
  if constexpr (kDistance == 0)
    return vector[0];
  else
    return max_lane<kDistance / 2>(max(vector, shuffle<opposite_lane<kDistance>>(vector, vector)));
}

}  // namespace mixprec::cpu::MIXPREC_ISA
