// A thread's chunks of a row: which they are, their way into shared memory, and what a pass does with one.
#pragma once

#include "cuda/islands/plan.cuh"
#include "cuda/islands/values.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/staging.cuh"

namespace mixprec::cuda {

// A chunk in a stretch of columns. It starts `at` columns into the stretch, which may be a little before it.
template <int kCount>
struct Spot {
  int at, length;
  bool is_whole;  // Where this is known to be true as it is compiled, all masking drops out.

  // Bit i says whether element i lies in the stretch. It is not worked out until a partial chunk needs it.
  __device__ __forceinline__ uint32_t mask() const {
    const int from = ptx::here(at);
    return ((1 << lesser(length - from, kCount)) - 1) & (-1 << greater(-from, 0));
  }
};

// Some consecutive columns of one part, and the first of this thread's chunks that is not before them.
template <int kCount>
struct Stretch {
  int64_t first;
  int length;  // So far below zero that no chunk starts before it, if there are no columns.
  int at, step;

  // The columns of `part` that lie in [begin, end).
  __device__ __forceinline__ static Stretch of(const RowPlan& plan, int64_t part, int shift, int lane, int64_t begin,
                                               int64_t end) {
    const int stride = kCount << plan.lane_bits, span = plan.steps * stride;
    const int64_t start = part * span - shift, first = greater(start, begin);
    const int at = int(start - first) + lane * kCount,
              step = ((stride - kCount - at) / unsigned(kCount)) >> plan.lane_bits;
    const int length = lesser(start + span, end) > first ? lesser(start + span, end) - first : -kCount;
    return {first, length, at + step * stride, step};
  }
};

// One input's chunks in shared memory. A thread reads only the slots that it has filled, so it needs no barrier.
template <Type kStorage>
class Slots {
 public:
  static constexpr int kCount = chunk_length(kStorage);

  __device__ __forceinline__ Slots(char* memory, Elements array) : memory_(memory), array_(array) {}

  // Where the next input's begin.
  __device__ __forceinline__ char* end(int steps) const {
    return memory_ + steps * blockDim.x * kCount * element_bytes<kStorage>(array_.type);
  }

  // Starts the copy of a chunk, whose stretch begins with element `first`. Nothing after the stretch is read, and with
  // kAlone nothing before it either.
  template <bool kAlone>
  __device__ __forceinline__ void fetch(int step, int64_t first, Spot<kCount> spot) const {
    if (element_bytes<kStorage>(array_.type) == 2)
      fetch_as<Type::kBf16, kAlone>(step, first, spot);
    else if constexpr (kStorage == kAnyType)
      fetch_as<Type::kFp32, kAlone>(step, first, spot);
  }

  __device__ __forceinline__ void read(int step, float (&values)[kCount]) const {
    with_type<kStorage>(array_.type,
                        [&]<Type kType>() { widen(Chunk<kType, kCount>::load(slot<kType>(step), 0), values); });
  }

  // As it is stored, where that is known.
  __device__ __forceinline__ Chunk<kStorage, kCount> raw(int step) const {
    return Chunk<kStorage, kCount>::load(slot<kStorage>(step), 0);
  }

 private:
  template <Type kType>
  __device__ __forceinline__ char* slot(int step) const {
    return memory_ + (step * blockDim.x + threadIdx.x) * Chunk<kType, kCount>::kBytes;
  }

  template <Type kType, bool kAlone>
  __device__ __forceinline__ void fetch_as(int step, int64_t first, Spot<kCount> spot) const {
    constexpr int kSize = size_of(kType), kBytes = kCount * kSize;
    const char* from = array_.data + (first + spot.at) * kSize;
    const ptx::SharedAddress to = ptx::shared_address(slot<kType>(step));
    if (spot.is_whole) return ptx::cp_async<kBytes>(to, from);
    if (kAlone && spot.at < 0) {
      Chunk<kType, kCount> chunk{};
      const uint32_t mask = spot.mask();
#pragma unroll
      for (int i = 1; i < kCount; ++i)
        if (mask >> i & 1) chunk.insert(i, reinterpret_cast<const Unit<kSize>*>(from)[i]);
      return chunk.store(slot<kType>(step), 0);
    }
    const int bytes = lesser(spot.length - ptx::here(spot.at), kCount) * kSize;
    kBytes == 16 ? ptx::cp_async_16_padded(to, from, bytes) : ptx::cp_async_8_padded(to, from, bytes);
  }

  char* memory_;
  Elements array_;
};

// A chunk of everything that a Cell holds.
template <int kCount>
struct Cells {
  float x[kCount], dy[kCount], weight[kCount], bias[kCount];
  int marked;

  __device__ __forceinline__ Cell<float> operator[](int i) const {
    return {x[i], dy[i], weight[i], bias[i], i == marked};
  }
};

template <class F>
using TermsOf = decltype(std::declval<F>()(Cell<float>{}));

// Folds terms_at(i) into `totals`, for the elements of a chunk that lie in its stretch.
template <class Fold, int kSize, int kCount, class TermsAt>
__device__ __forceinline__ void fold_chunk(Terms<float, kSize>& totals, Spot<kCount> spot, TermsAt terms_at) {
  const auto fold = [&](auto has) {
    float values[kSize][kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Terms<float, kSize> next = terms_at(i);
#pragma unroll
      for (int t = 0; t < kSize; ++t) values[t][i] = has(i) ? next[t] : Fold::kIdentity;
    }
#pragma unroll
    for (int t = 0; t < kSize; ++t) totals[t] = Fold::of(totals[t], fold_values<Fold, kCount>(values[t]));
  };
  if (spot.is_whole)
    fold([](int) { return true; });
  else
    fold([mask = spot.mask()](int i) { return mask >> i & 1; });
}

// Stores value_at(i) for the elements of a chunk that lie in its stretch, which begins with element `first`.
template <Type kStorage, int kCount, class ValueAt>
__device__ __forceinline__ void write_chunk(Elements out, int64_t first, Spot<kCount> spot, ValueAt value_at) {
  float values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = value_at(i);
  with_type<kStorage>(out.type, [&]<Type kType>() {
    constexpr int kSize = size_of(kType);
    const Chunk<kType, kCount> chunk = rounded<kType>(values);
    char* to = out.data + (first + spot.at) * kSize;
    if (spot.is_whole) return chunk.store(to, 0);
    const uint32_t mask = spot.mask();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (mask >> i & 1) reinterpret_cast<Unit<kSize>*>(to)[i] = chunk.words[i * kSize / 4] >> i * kSize % 4 * 8;
  });
}

}  // namespace mixprec::cuda
