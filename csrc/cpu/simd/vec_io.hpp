// Loads and stores in quads. A quad is four float32 vectors, which have as many elements as one vector of fp8.
#pragma once

#include "cpu/simd/simd.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

constexpr int kQuadVectors = 4;
constexpr int kQuadElements = kQuadVectors * kLanes;

// A run is the elements that a kernel handles between two refills of its random bits and scales, which stay in L1.
constexpr int kRun = 2048;

#define MIXPREC_UNROLL _Pragma("GCC unroll 8")

// Loads kLanes elements as float32. float64 is rounded to nearest.
template <DType kType>
MIXPREC_INLINE F32 load_values(const char* from) {
  if constexpr (kType == DType::kFp64) {
    typedef double Wide __attribute__((vector_size(2 * kVectorBytes)));
    Wide wide;
    memcpy(&wide, from, sizeof wide);
    return __builtin_convertvector(wide, F32);
  } else if constexpr (kind_of(kType) == DTypeKind::kSingle) {
    return load<F32>(from);
#ifdef MIXPREC_HAS_FP16_CONVERSIONS
  } else if constexpr (kType == DType::kFp16) {
    return load_fp16(from);
#endif
  } else {
    static_assert(is_half(kType) || is_fp8(kType));
    return decode<F32>(is_half(kType) ? load_halves(from) : load_bytes(from), format_of(kType));
  }
}

// Stores a quad's results. Streaming (non-temporal) stores save the read that a cached write begins with.
struct QuadWriter {
  char* to;
  bool streaming;

  MIXPREC_INLINE void put(int index, I32 vector) const {
    streaming ? stream(to + index * kVectorBytes, vector) : store(to + index * kVectorBytes, vector);
  }

  template <DType kType>
  MIXPREC_INLINE void put_codes(const I32 (&codes)[kQuadVectors]) const {
    if constexpr (is_fp8(kType)) {
      put(0, pack_bytes(codes[0], codes[1], codes[2], codes[3]));
    } else if constexpr (is_half(kType)) {
      put(0, pack_halves(codes[0], codes[1]));
      put(1, pack_halves(codes[2], codes[3]));
    } else {
      static_assert(kind_of(kType) == DTypeKind::kSingle);
      MIXPREC_UNROLL
      for (int v = 0; v < kQuadVectors; ++v) put(v, codes[v] << padding_bits(kType));
    }
  }

  // Rounds and writes a quad. `rand_bits` is read only if !kNearest.
  template <DType kType, bool kNearest>
  MIXPREC_INLINE void put_values(const F32 (&values)[kQuadVectors], RoundingRule rule,
                                 const uint16_t* rand_bits) const {
#ifdef MIXPREC_HAS_FP16_CONVERSIONS
    if constexpr (kType == DType::kFp16 && kNearest) {
      if (!rule.saturate) {
        put(0, pack_fp16(canonicalize_nan(values[0]), canonicalize_nan(values[1])));
        put(1, pack_fp16(canonicalize_nan(values[2]), canonicalize_nan(values[3])));
        return;
      }
    }
#endif
    I32 codes[kQuadVectors];
    if constexpr (kType == DType::kBf16 && kNearest) {
      // With neither NaN nor saturation, the carry may run into the exponent. That takes a third of encode's
      // instructions.
      if (__builtin_expect(!rule.saturate && !any_nan(values[0], values[1]) && !any_nan(values[2], values[3]), true)) {
        MIXPREC_UNROLL
        for (int v = 0; v < kQuadVectors; ++v)
          codes[v] = I32((U32(values[v]) + 0x7FFF + (U32(values[v]) >> 16 & 1)) >> 16);
        return put_codes<kType>(codes);
      }
    }
    MIXPREC_UNROLL
    for (int v = 0; v < kQuadVectors; ++v) {
      if (kType == DType::kFp32 && !rule.saturate)
        codes[v] = I32(canonicalize_nan(values[v]));
      else
        codes[v] =
            encode<kNearest>(values[v], format_of(kType), rule, kNearest ? I32{} : load_halves(rand_bits + v * kLanes));
    }
    put_codes<kType>(codes);
  }
};

// An output this large would push its own beginning out of the caches anyway.
MIXPREC_INLINE bool is_worth_streaming(int64_t count, DType type) { return count * size_of(type) >= 16 << 20; }

// Calls body(from, writer, i) for the quad at each element i of a run. A short last quad goes
// through buffers, so nothing outside the run is read or written.
template <int kSourceBytes, int kTargetBytes, class Body>
MIXPREC_INLINE void map_quads(const char* source, char* target, int64_t count, bool streaming, Body body) {
  const auto sweep = [body](const char* from, QuadWriter writer, int64_t begin,
                            int64_t end) __attribute__((noinline, flatten)) {
    const Body local = body;  // Stores through char* could alias what `body` captured, but not this copy.
    for (int64_t i = begin; i < end;
         i += kQuadElements, from += kQuadElements * kSourceBytes, writer.to += kQuadElements * kTargetBytes)
      local(from, writer, i);
  };
  const int64_t whole = count / kQuadElements * kQuadElements;
  sweep(source, {target, streaming && reinterpret_cast<uintptr_t>(target) % kVectorBytes == 0}, 0, whole);
  if (whole == count) return;
  char in[kQuadElements * kSourceBytes] = {}, out[kQuadElements * kTargetBytes];
  memcpy(in, source + whole * kSourceBytes, (count - whole) * kSourceBytes);
  sweep(in, {out, false}, whole, count);
  memcpy(target + whole * kTargetBytes, out, (count - whole) * kTargetBytes);
}

// Calls body(first, count) for the runs of [begin, end). The first run is cut short where that
// brings the others' output to the start of a cache line, as streaming needs.
template <class Body>
MIXPREC_INLINE void for_each_run(Elements target, int64_t begin, int64_t end, Body body) {
  const int size = size_of(target.type);
  const int64_t head = -reinterpret_cast<uintptr_t>(target.data + begin * size) % 64 / size;
  for (int64_t count = head && end - begin > kRun ? head : kRun; begin < end; begin += count, count = kRun)
    body(begin, min(count, end - begin));
  finish_streaming();
}

// Loads `count` elements, which is fewer than kLanes, and fills the other lanes with zeros.
template <DType kType>
MIXPREC_INLINE F32 load_partial_values(const char* from, int64_t count) {
  char padded[kLanes * size_of(kType)] = {};
  memcpy(padded, from, count * size_of(kType));
  return load_values<kType>(padded);
}

}  // namespace mixprec::cpu::MIXPREC_ISA
