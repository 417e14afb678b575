// Decodes packed weights in registers. Each value is exactly the float32 `code * scale`, so a tiny scale loses nothing,
// and a value that overflows shows as a sum that is not finite.
//
// A class of weights provides:
//   kBits            the size of a code
//   kStep            the elements that a kernel takes at a time, which share one scale
//   kBlockIsStep     whether the scale changes at every step
//   kIsInterleaved   whether lane i of a vector holds element interleaved_lane(i), and not element i
//   scale(address)   what `values` needs of a stored scale, as a Scale
//   values(codes, scale)   kLanes values
#pragma once

#include "cpu/gemm/native/packed_matmul.hpp"
#include "cpu/simd/vec_io.hpp"

#define MIXPREC_UNROLL_TILE _Pragma("GCC unroll 16")

namespace mixprec::cpu::MIXPREC_ISA {

constexpr int interleaved_lane(int i) { return i / 2 + i % 2 * (kLanes / 2); }
constexpr int deinterleaved_lane(int i) { return i % (kLanes / 2) * 2 + i / (kLanes / 2); }

template <class Weights>
MIXPREC_INLINE F32 in_order(F32 vector) {
  return Weights::kIsInterleaved ? shuffle<deinterleaved_lane>(vector, vector) : vector;
}

// The value of each 4-bit code.
struct NibbleTable {
  static constexpr int kVectors = 16 / kLanes;
  F32 vectors[kVectors];
};

// The values of kLanes 4-bit codes. Each lane shifts its code out of a broadcast word. Sixteen lanes need two words,
// which alternate.
constexpr bool kNibblesAreInterleaved = kLanes == 16;
MIXPREC_INLINE F32 look_up_nibbles(const char* codes, const NibbleTable& table) {
#if defined(__AVX512F__)
  const U32 shifts = {0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28};
  return _mm512_permutexvar_ps(__m512i(U32(splat<U64>(load<uint64_t>(codes))) >> shifts), table.vectors[0]);
#elif defined(__AVX2__)
  const U32 index = splat<U32>(load<uint32_t>(codes)) >> U32{0, 4, 8, 12, 16, 20, 24, 28};
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table.vectors[0], __m256i(index)),
                          _mm256_permutevar8x32_ps(table.vectors[1], __m256i(index)), F32(index << 28));
#elif defined(__x86_64__)
  const unsigned word = load<uint16_t>(codes);
  const float* const values = reinterpret_cast<const float*>(table.vectors);
  return F32{values[word & 15], values[word >> 4 & 15], values[word >> 8 & 15], values[word >> 12]};
#else
  const U32 index = splat<U32>(uint32_t(load<uint16_t>(codes))) >> U32{0, 4, 8, 12} & 15;
  const uint8x16x4_t bytes = {uint8x16_t(table.vectors[0]), uint8x16_t(table.vectors[1]), uint8x16_t(table.vectors[2]),
                              uint8x16_t(table.vectors[3])};
  return F32(vqtbl4q_u8(bytes, uint8x16_t(index * 0x0404'0404 + 0x0302'0100)));
#endif
}

#ifdef MIXPREC_HAS_FP16_CONVERSIONS
typedef uint16_t U16Half __attribute__((vector_size(kVectorBytes / 2)));

MIXPREC_INLINE U16Half load_sign_extended(const char* bytes) {
#if defined(__AVX512F__)
  return U16Half(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
#elif defined(__AVX2__)
  return U16Half(_mm_cvtepi8_epi16(_mm_loadu_si64(bytes)));
#else
  return U16Half(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(bytes)))));
#endif
}

// fp8 is widened as fp16, whose bias is 8 more than e4m3's. The scale makes up for that.
template <CodeType kCode>
constexpr float kByteShortfall = kCode == CodeType::kE4m3 ? 256 : 1;
#else
template <CodeType kCode>
constexpr float kByteShortfall = 1;
#endif

// kLanes 8-bit codes, divided by kByteShortfall.
template <CodeType kCode>
MIXPREC_INLINE F32 widen_bytes(const char* codes) {
#ifdef MIXPREC_HAS_FP16_CONVERSIONS
  if constexpr (is_fp8(kCode)) {
    U16Half halves = load_sign_extended(codes) << (kCode == CodeType::kE5m2 ? 8 : 7);
    // The top bit of e4m3's exponent now holds a copy of the sign. Adding one to the code flips that bit only for NaN,
    // so this sets it for NaN and clears it for the rest.
    if constexpr (kCode == CodeType::kE4m3) halves ^= (halves + 0x80) & 0x4000;
    return load_fp16(&halves);
  }
#endif
  return decode_code<kCode, F32>(load_bytes(codes));
}

template <DType kType>
struct PlainWeights {
  static constexpr int kBits = 16, kStep = kPackedStep;
  static constexpr bool kBlockIsStep = false, kIsInterleaved = false;
  struct Scale {};

  void prepare(const PackedMatmulOp&) {}
  MIXPREC_INLINE Scale scale(const char*) const { return {}; }
  MIXPREC_INLINE F32 values(const char* codes, Scale) const { return load_values<kType>(codes); }
  static bool can_overflow(const char*, float) { return false; }
};

template <Scheme kScheme>
class ScaledWeights {
  static constexpr CodeType kCode = kCodeOf<kScheme>;
  static constexpr ScaleType kScale = kScaleOf<kScheme>;

 public:
  static constexpr int kBits = bits_of(kCode);
  static constexpr bool kBlockIsStep = kScale != ScaleType::kFp32;
  static constexpr int kStep = kBlockIsStep ? kQuantFormats[int(kScheme)].block_columns : kPackedStep;
  static constexpr bool kIsInterleaved = kBits == 4 && kNibblesAreInterleaved;
  using Scale = std::conditional_t<kBits == 4, NibbleTable, float>;

  void prepare(const PackedMatmulOp& op) {
    if constexpr (kBits == 4)
      for (int code = 0; code < 16; ++code)
        unscaled_.vectors[code / kLanes][code % kLanes] = decode_code<kCode, float>(code);
    if constexpr (kBlockIsStep)
      for (int byte = 0; byte < 256; ++byte)
        by_byte_[byte] = applied(decode_scale<kScale, float>(byte), op.tensor_scale);
  }

  MIXPREC_INLINE Scale scale(const char* address) const {
    if constexpr (kBlockIsStep) return by_byte_[uint8_t(*address)];
    return applied(load<float>(address), 1);
  }

  MIXPREC_INLINE F32 values(const char* codes, const Scale& scale) const {
    if constexpr (kBits == 4)
      return look_up_nibbles(codes, scale);
    else
      return widen_bytes<kCode>(codes) * scale;
  }

  // Whether this scale is finite, but may take a finite code past bf16's range.
  static bool can_overflow(const char* address, float tensor_scale) {
    const float scale = decode_scale<kScale, float>(kBlockIsStep ? uint8_t(*address) : load<int32_t>(address));
    return magnitude_bits(scale) < Ieee<float>::kInfinity &&
           !stays_in_range<kScheme>(scale, tensor_scale, format_of(DType::kBf16).max());
  }

 private:
  MIXPREC_INLINE Scale applied(float scale, float tensor_scale) const {
    if constexpr (kBits == 4) {
      NibbleTable table;
      MIXPREC_UNROLL
      for (int v = 0; v < NibbleTable::kVectors; ++v)
        table.vectors[v] = plain_value<kScheme>(unscaled_.vectors[v], splat<F32>(scale), tensor_scale);
      return table;
    } else {
      static_assert(!kHasTensorScale<kScheme>);
      return scale * kByteShortfall<kCode>;
    }
  }

  NibbleTable unscaled_;
  Scale by_byte_[kBlockIsStep ? 256 : 1];
};

}  // namespace mixprec::cpu::MIXPREC_ISA
