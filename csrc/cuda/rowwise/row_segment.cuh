// A thread's vectors of a row: which columns they cover, how they get to smem, and how a pass reduces or stores one.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/rowwise/plan.cuh"
#include "cuda/rowwise/values.cuh"

namespace mixprec::cuda {

// Says which elements of a vector lie in a segment of `length` columns. The vector starts `at` columns into the
// segment, and `at` is negative if it starts before the segment.
template <int kCount>
struct VecPredicate {
  int at, length;
  bool is_whole;  // If the compiler knows this to be true, all masking drops out.
  uint32_t bits = ((1 << min(length - at, kCount)) - 1) & (-1 << max(-at, 0));

  // Bit i says whether element i lies in the segment. The bits are not tested until a partial vector needs them.
  __device__ __forceinline__ uint32_t mask() const { return ptx::no_hoist(bits); }
};

// A range of columns within one part of a row, and this thread's first vector that does not end before that range.
template <int kCount>
struct RowSegment {
  int64_t first;
  int length;  // An empty segment has a length of -kCount, so that no vector starts before its end.
  int at, step;

  // Returns the columns of `part` that lie in [begin, end).
  __device__ __forceinline__ static RowSegment of(const RowPlan& plan, int64_t part, int shift, int lane, int64_t begin,
                                                  int64_t end) {
    const int stride = kCount << plan.lane_bits, span = plan.steps * stride;
    const int64_t start = part * span - shift, first = max(start, begin);
    const int at = int(start - first) + lane * kCount,
              step = ((stride - kCount - at) / unsigned(kCount)) >> plan.lane_bits;
    const int length = min(start + span, end) > first ? min(start + span, end) - first : -kCount;
    return {first, length, at + step * stride, step};
  }
};

// One input's vectors in smem. A thread reads only the slots that it has filled, so it needs no barrier.
template <DType kStorage>
class SmemVecs {
 public:
  static constexpr int kCount = vec_length(kStorage);

  // Each warp has its slots together, so that they lie at constant offsets.
  __device__ __forceinline__ SmemVecs(char* smem, Elements array, int steps) : array_(array) {
    const int bytes = kCount * element_bytes<kStorage>(array.type);
    mine_ = smem + (threadIdx.x / 32 * 32 * steps + threadIdx.x % 32) * bytes;
    end_ = smem + blockDim.x * steps * bytes;
  }

  // The address at which the next input's slots begin.
  __device__ __forceinline__ char* end() const { return end_; }

  // Starts the copy of the vector that begins at `element` of the array. It reads nothing after the segment. With
  // `exact_start` it reads nothing before the segment either, which takes synchronous loads.
  __device__ __forceinline__ void fetch(int step, int64_t element, VecPredicate<kCount> pred,
                                        bool exact_start = false) const {
    if (element_bytes<kStorage>(array_.type) == 2)
      fetch_as<DType::kBf16>(step, element, pred, exact_start);
    else if constexpr (kStorage == kAnyType)
      fetch_as<DType::kFp32>(step, element, pred, exact_start);
  }

  __device__ __forceinline__ void read(int step, float (&values)[kCount]) const {
    with_type<kStorage>(array_.type,
                        [&]<DType kType>() { widen(Vec<kType, kCount>::load(slot<kType>(step), 0), values); });
  }

  // Returns a vector without widening it. kStorage must be the array's real dtype.
  __device__ __forceinline__ Vec<kStorage, kCount> raw(int step) const {
    return Vec<kStorage, kCount>::load(slot<kStorage>(step), 0);
  }

 private:
  template <DType kType>
  __device__ __forceinline__ char* slot(int step) const {
    return mine_ + step * 32 * Vec<kType, kCount>::kBytes;
  }

  template <DType kType>
  __device__ __forceinline__ void fetch_as(int step, int64_t element, VecPredicate<kCount> pred,
                                           bool exact_start) const {
    constexpr int kSize = size_of(kType), kBytes = kCount * kSize;
    const Unit<kSize>* from = reinterpret_cast<const Unit<kSize>*>(array_.data) + element;
    const ptx::SmemAddress to = ptx::smem_address(slot<kType>(step));
    if (pred.is_whole) return ptx::cp_async<kBytes>(to, from);
    if (exact_start && pred.at < 0) {
      Vec<kType, kCount> vec{};
      const uint32_t mask = pred.mask();
#pragma unroll
      for (int i = 1; i < kCount; ++i)
        if (mask >> i & 1) vec.insert(i, from[i]);
      return vec.store(slot<kType>(step), 0);
    }
    const int bytes = min(pred.length - ptx::no_hoist(pred.at), kCount) * kSize;
    kBytes == 16 ? ptx::cp_async_16_padded(to, from, bytes) : ptx::cp_async_8_padded(to, from, bytes);
  }

  char *mine_, *end_;
  Elements array_;
};

// Whether other threads may be storing to x while it is read.
template <class Program>
__device__ __forceinline__ bool overwrites(const RowwiseOp& op) {
  return Program::kMayOverwrite && op.out.data == op.x.data;
}

// A vector of everything that a Cell holds.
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

// Reduces terms_at(i) into `totals`, for the elements of a vector that lie in its segment.
template <class ReduceOp, int kSize, int kCount, class TermsAt>
__device__ __forceinline__ void reduce_vec(Terms<float, kSize>& totals, VecPredicate<kCount> pred, TermsAt terms_at) {
  const auto reduce = [&](auto has) {
    float values[kSize][kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Terms<float, kSize> next = terms_at(i);
#pragma unroll
      for (int t = 0; t < kSize; ++t) values[t][i] = has(i) ? next[t] : ReduceOp::kIdentity;
    }
#pragma unroll
    for (int t = 0; t < kSize; ++t)
      totals[t] = ReduceOp::combine(totals[t], reduce_values<ReduceOp, kCount>(values[t]));
  };
  if (pred.is_whole)
    reduce([](int) { return true; });
  else
    reduce([mask = pred.mask()](int i) { return mask >> i & 1; });
}

// -inf in each element of a word.
template <DType kType>
constexpr uint32_t kNegInfWord =
    (format_of(kType).sign_bit() | (format_of(kType).max_code() + 1)) * (is_half(kType) ? 0x1'0001 : 1);

// The maximum of whole vectors, computed on packed elements without widening them.
template <DType kType>
class VecMax {
 public:
  __device__ __forceinline__ void add(const Vec<kType, vec_length(kType)>& vec) {
#pragma unroll
    for (uint32_t word : vec.words) {
      if constexpr (kType == DType::kFp32)
        highest_ = __float_as_uint(Max::combine(__uint_as_float(highest_), __uint_as_float(word)));
      else
        highest_ = ptx::max_x2<kType>(highest_, word);
    }
  }

  __device__ __forceinline__ float result() const {
    constexpr int kCount = 4 / size_of(kType);
    float values[kCount];
    widen(Vec<kType, kCount>{highest_}, values);
    return reduce_values<Max, kCount>(values);
  }

 private:
  uint32_t highest_ = kNegInfWord<kType>;
};

// Stores value_at(i) for the elements of a vector that lie in its segment. The vector begins with out[element].
template <DType kStorage, int kCount, class ValueAt>
__device__ __forceinline__ void write_vec(Elements out, int64_t element, VecPredicate<kCount> pred, ValueAt value_at) {
  float values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = value_at(i);
  with_type<kStorage>(out.type, [&]<DType kType>() {
    constexpr int kSize = size_of(kType);
    const Vec<kType, kCount> vec = convert_rn<kType>(values);
    Unit<kSize>* to = reinterpret_cast<Unit<kSize>*>(out.data) + element;
    if (pred.is_whole) return vec.store(reinterpret_cast<char*>(to), 0);
    const uint32_t mask = pred.mask();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (mask >> i & 1) to[i] = vec.words[i * kSize / 4] >> i * kSize % 4 * 8;
  });
}

}  // namespace mixprec::cuda
