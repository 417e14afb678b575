// The float32 buffers in L1 on which row-wise and elementwise operations compute: how to fill them and reduce them.
#pragma once

#include <new>

#include "cpu/simd/vec_io.hpp"
#include "numerics/rowwise/row.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

// Loops read and write whole vectors, so every buffer has room for one past its values.
template <int kCount>
struct alignas(64) FloatBuffer {
  float values[kCount + kLanes];
};

// A zeroed array on the heap, which also has room for one vector past its values.
template <class T>
class HeapArray {
 public:
  explicit HeapArray(int64_t count) : data_(count ? new (kAlignment) T[count + kLanes]() : nullptr) {}
  HeapArray(const HeapArray&) = delete;
  ~HeapArray() { operator delete[](data_, kAlignment); }

  T* data() const { return data_; }
  T& operator[](int64_t i) const { return data_[i]; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
};

// Converts `count` elements from `first` on to float32, and writes a vector of zeros after them.
void widen(Elements source, int64_t first, int64_t count, float* to);

// Prefetches the next elements while the current ones are being computed on. An address past the end is harmless.
class Lookahead {
 public:
  MIXPREC_INLINE Lookahead(Elements source, int64_t first)
      : size_(size_of(source.type)), address_(reinterpret_cast<uintptr_t>(source.data) + first * size_) {}

  // Call this for at least every sixteenth element. It is not a lambda, because GCC drops a call to a lambda that only
  // prefetches.
  MIXPREC_INLINE void fetch(int64_t i) const {
    __builtin_prefetch(reinterpret_cast<const void*>(address_ + i * size_), 0, 2);
  }

 private:
  int64_t size_;
  uintptr_t address_;
};

MIXPREC_INLINE I32 lane_indices() {
  I32 indices;
  for (int i = 0; i < kLanes; ++i) indices[i] = i;
  return indices;
}

template <class ReduceOp, int kDistance = kLanes / 2>
MIXPREC_INLINE float reduce_lanes(F32 vector) {
  if constexpr (kDistance == 0)
    return vector[0];
  else
    return reduce_lanes<ReduceOp, kDistance / 2>(
        ReduceOp::combine(vector, shuffle<opposite_lane<kDistance>>(vector, vector)));
}

// Reduces each of the Terms that terms_at(i) gives for the vectors of [0, count), and prefetches through `ahead`.
//
// Element i goes to accumulator i % kAccumulators, and the accumulators are then reduced in halves. That order does not
// depend on the width of a vector, so every instruction set gives the same bits.
template <class ReduceOp, class TermsAt, class... Lookaheads>
MIXPREC_INLINE auto reduce(int count, TermsAt terms_at, const Lookaheads&... ahead) {
  constexpr int kAccumulators = 32, kVectors = kAccumulators / kLanes, kSize = decltype(terms_at(0))::kSize;
  const F32 identity = splat<F32>(ReduceOp::kIdentity);
  F32 accumulators[kSize][kVectors];
  MIXPREC_UNROLL
  for (auto& vectors : accumulators) {
    MIXPREC_UNROLL
    for (F32& vector : vectors) vector = identity;
  }

  int i = 0;
  for (; i + kAccumulators <= count; i += kAccumulators) {
    ((ahead.fetch(i), ahead.fetch(i + kAccumulators / 2)), ...);
    MIXPREC_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto next = terms_at(i + v * kLanes);
      MIXPREC_UNROLL
      for (int t = 0; t < kSize; ++t) accumulators[t][v] = ReduceOp::combine(accumulators[t][v], next[t]);
    }
  }
  MIXPREC_UNROLL
  for (int v = 0; v < kVectors; ++v, i += kLanes) {
    if (i >= count) break;
    const auto next = terms_at(i);
    const I32 exists = lane_indices() < count - i;
    MIXPREC_UNROLL
    for (int t = 0; t < kSize; ++t)
      accumulators[t][v] = exists ? ReduceOp::combine(accumulators[t][v], next[t]) : accumulators[t][v];
  }

  Terms<float, kSize> result;
  MIXPREC_UNROLL
  for (int t = 0; t < kSize; ++t) {
    MIXPREC_UNROLL
    for (int half = kVectors / 2; half > 0; half /= 2) {
      MIXPREC_UNROLL
      for (int v = 0; v < half; ++v)
        accumulators[t][v] = ReduceOp::combine(accumulators[t][v], accumulators[t][v + half]);
    }
    result[t] = reduce_lanes<ReduceOp>(accumulators[t][0]);
  }
  return result;
}

}  // namespace mixprec::cpu::MIXPREC_ISA
