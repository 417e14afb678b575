// Vectorised access to global memory. A Vec is a few neighbouring elements that one thread moves with one instruction.
#pragma once

#include "cuda/ptx/convert.cuh"
#include "numerics/rounding.hpp"

namespace mixprec::cuda {

// Marks the start of code for edges and rare values. tools/sass/check_budget.py leaves it out of a kernel's hot path.
__device__ __forceinline__ void mark_unusual() { __prof_trigger(0); }

// The elements in a vector: 16 bytes of the wider dtype, so that a warp's accesses to both arrays are contiguous.
__host__ __device__ constexpr int vec_elements(DType a, DType b) { return min(8, 16 / max(size_of(a), size_of(b))); }

template <int kBytes>
using Unit = std::conditional_t<
    kBytes == 1, uint8_t,
    std::conditional_t<kBytes == 2, uint16_t,
                       std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>>>;

template <DType kType, int kCount>
struct Vec {
  static constexpr int kElementBytes = size_of(kType), kBytes = kCount * kElementBytes, kWords = (kBytes + 3) / 4;
  using Real = std::conditional_t<kType == DType::kFp64, double, float>;

  uint32_t words[kWords];

  // `data` + `first` elements is aligned to kBytes.
  __device__ __forceinline__ static Vec load(const char* data, int64_t first) {
    const Unit<kBytes> unit = *reinterpret_cast<const Unit<kBytes>*>(data + first * kElementBytes);
    if constexpr (kBytes < 4)
      return {unit};
    else
      return bit_cast<Vec>(unit);
  }

  __device__ __forceinline__ void store(char* data, int64_t first) const {
    Unit<kBytes>& unit = *reinterpret_cast<Unit<kBytes>*>(data + first * kElementBytes);
    if constexpr (kBytes < 4)
      unit = words[0];
    else
      unit = bit_cast<Unit<kBytes>>(*this);
  }

  // Loads up to `count` elements at any alignment, and sets the rest to zero. `count` may be negative.
  __device__ __forceinline__ static Vec load_partial(const char* data, int64_t first, int count) {
    const Piece* from = reinterpret_cast<const Piece*>(data + first * kElementBytes);
    Vec vec{};
#pragma unroll
    for (int i = 0; i < kBytes / kPieceBytes; ++i)
      if (i * kPieceBytes / kElementBytes < count) vec.words[i / kPiecesPerWord] |= uint32_t(from[i]) << shift_of(i);
    return vec;
  }

  __device__ __forceinline__ void store_partial(char* data, int64_t first, int count) const {
    Piece* to = reinterpret_cast<Piece*>(data + first * kElementBytes);
#pragma unroll
    for (int i = 0; i < kBytes / kPieceBytes; ++i)
      if (i * kPieceBytes / kElementBytes < count) to[i] = words[i / kPiecesPerWord] >> shift_of(i);
  }

  // Sets element i, which must be zero, to `code`.
  __device__ __forceinline__ void insert(int i, uint32_t code) { words[i / kPiecesPerWord] |= code << shift_of(i); }

  __device__ __forceinline__ Real operator[](int i) const {
    const uint32_t word = words[i * kElementBytes / 4];
    if constexpr (kType == DType::kFp64) {
      return __hiloint2double(words[2 * i + 1], word);
    } else if constexpr (kind_of(kType) == DTypeKind::kSingle) {
      return __uint_as_float(word);
    } else if constexpr (kType == DType::kBf16) {
      return __uint_as_float(i % 2 ? word & 0xFFFF'0000 : word << 16);
    } else if constexpr (kType == DType::kFp16) {
      return ptx::cvt_f32_f16(word >> shift_of(i));
    } else if constexpr (kType == DType::kE5m2) {  // The upper byte of an fp16.
      return ptx::cvt_f32_f16(__byte_perm(word, 0, i & 2 ? 0x3424 : 0x1404) >> i % 2 * 16);
    } else {
      static_assert(kType == DType::kE4m3);
#ifdef MIXPREC_HAS_FP8_CONVERSIONS
      return ptx::cvt_f32_f16(ptx::cvt_f16x2_e4m3x2(word >> (i & 2) * 8) >> i % 2 * 16);
#else
      return decode<float>(word >> shift_of(i) & 0xFF, format_of(kType));
#endif
    }
  }

 private:
  static constexpr int kPieceBytes = min(kElementBytes, 4), kPiecesPerWord = 4 / kPieceBytes;
  using Piece = Unit<kPieceBytes>;
  __device__ __forceinline__ static constexpr int shift_of(int i) { return i % kPiecesPerWord * kPieceBytes * 8; }
};

// The elements of an array that one vector covers.
struct VecRange {
  int64_t first;
  int count;  // How many of them exist. It may be above the vector's length, or below zero.
};

// Loads kVecs vectors of one thread, where `range(i)` gives the VecRange of vector i. All loads are issued before any
// is used. `vectorised` means that every vector is aligned, and is either whole or absent. It is uniform in the CTA.
template <class VecType, int kVecs, class RangeOf>
__device__ __forceinline__ void load_vecs(VecType (&vecs)[kVecs], const char* data, bool vectorised, RangeOf range) {
  if (vectorised) {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) vecs[i] = range(i).count > 0 ? VecType::load(data, range(i).first) : VecType{};
  } else {
#pragma unroll
    for (int i = 0; i < kVecs; ++i) vecs[i] = VecType::load_partial(data, range(i).first, range(i).count);
  }
}

template <class VecType>
__device__ __forceinline__ void store_vec(const VecType& vec, char* data, bool vectorised, VecRange range) {
  if (!vectorised)
    vec.store_partial(data, range.first, range.count);
  else if (range.count > 0)
    vec.store(data, range.first);
}

// store_vec for fp8 codes. Each store of a warp goes to L2 by itself, so an unaligned vector is stored in the widest
// pieces that its address allows.
template <DType kType, int kCount>
__device__ __forceinline__ void store_codes(const Vec<kType, kCount>& vec, char* data, bool vectorised,
                                            VecRange range) {
  static_assert(is_fp8(kType) && kCount % 4 == 0);
  if (vectorised || range.count < kCount) return store_vec(vec, data, vectorised, range);
  constexpr int kLast = kCount / 4 - 1;
  char* const to = data + range.first;
  const uint32_t head = -uint32_t(reinterpret_cast<uintptr_t>(to)) % 4;  // Bytes before the first aligned word.
  uint32_t* const words = reinterpret_cast<uint32_t*>(to + head);
  if (head % 2) to[0] = vec.words[0], to[kCount - 1] = vec.words[kLast] >> 24;
  if (head >= 2) reinterpret_cast<uint16_t*>(words)[-1] = vec.words[0] >> head % 2 * 8;
#pragma unroll
  for (int w = 0; w < kLast; ++w) words[w] = __funnelshift_r(vec.words[w], vec.words[w + 1], 8 * head);
  if (head == 0) words[kLast] = vec.words[kLast];
  if (head == 1 || head == 2) *reinterpret_cast<uint16_t*>(words + kLast) = vec.words[kLast] >> 8 * head;
}

// Transposes the kPack x kPack units held in kPack words.
template <int kPack, class Word>
__device__ __forceinline__ void transpose_words(Word (&words)[kPack]) {
  if constexpr (kPack > 1) {
    constexpr uint32_t kLow = kPack == 2 ? 0x5410 : 0x5140, kHigh = kPack == 2 ? 0x7632 : 0x7362;
#pragma unroll
    for (int done = 1; done < kPack; done *= 2) {
      Word shuffled[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        shuffled[i] = __byte_perm(words[i / 2], words[i / 2 + kPack / 2], i % 2 ? kHigh : kLow);
      memcpy(words, shuffled, sizeof shuffled);
    }
  }
}

// One thread's view of a tile of a flat array. A tile has kVecs vectors for each of kThreads threads.
template <int kThreads, int kVecs, int kCount>
struct FlatTile {
  static constexpr int kElements = kThreads * kVecs * kCount;

  int64_t first;  // The first element of this thread's first vector.
  int left;       // Elements from there to the end of the array or the tile.
  bool whole_vecs, is_whole;

  __device__ __forceinline__ FlatTile(int64_t tile, int64_t count) : first(tile * kElements + threadIdx.x * kCount) {
    const int in_tile = min<int64_t>(count - tile * kElements, kElements);
    left = in_tile - int(threadIdx.x) * kCount;
    whole_vecs = in_tile % kCount == 0, is_whole = in_tile == kElements;
  }

  __device__ __forceinline__ VecRange operator()(int i) const {
    return {first + i * kThreads * kCount, left - i * kThreads * kCount};
  }
};

}  // namespace mixprec::cuda
