// Kernels over a list of tensors. The list is passed as a kernel argument, so nothing is copied to the device and a
// CUDA graph captures it. Each CTA takes one tile, and finds that tile's tensor by binary search.
#pragma once

#include <algorithm>

#include "cuda/common/convert.cuh"
#include "cuda/runtime/pdl.cuh"
#include "numerics/gradients.hpp"

namespace mixprec::cuda {

constexpr int kMultiTensorThreads = 256;

// The part of a list that one launch takes. Kernel arguments may reach 32 KB, but a launch costs more as they grow.
template <class Tensor>
struct TensorListMetadata {
  static constexpr int kCapacity = 16000 / sizeof(Tensor);

  int first, count;
  Tensor tensors[kCapacity];

  int64_t tiles() const { return tensors[count - 1].end_tile() - tensors[0].first_tile; }
};

template <class Tensor, class Body>
void multi_tensor_apply(const TensorList<Tensor>& list, Body body) {
  TensorListMetadata<Tensor> metadata;
  for (metadata.first = 0; metadata.first < list.count; metadata.first += metadata.kCapacity) {
    metadata.count = min(list.count - metadata.first, metadata.kCapacity);
    std::copy_n(list.tensors + metadata.first, metadata.count, metadata.tensors);
    body(metadata);
  }
}

template <class Tensor>
struct TensorTile {
  int64_t number;
  int index;  // The tensor's index in the TensorListMetadata.
  const Tensor& tensor;
  int64_t first;  // The index of the tile's first element in its tensor.
  int count;

  // With `backwards`, the first CTAs take the last tiles, which the previous pass has left in L2.
  __device__ __forceinline__ TensorTile(const TensorListMetadata<Tensor>& metadata, bool backwards)
      : number(metadata.tensors[0].first_tile + (backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x)),
        index(find_tensor(metadata.tensors, metadata.count, number)),
        tensor(metadata.tensors[index]),
        first((number - tensor.first_tile) * kTileElements),
        count(min<int64_t>(tensor.count - first, kTileElements)) {}

  // The elements of this thread's vector c.
  template <int kCount>
  __device__ __forceinline__ VecRange range(int c) const {
    const int offset = (c * kMultiTensorThreads + threadIdx.x) * kCount;
    return {first + offset, count - offset};
  }

  // Calls body(vectorised) with a compile-time constant. Null pointers count as aligned.
  template <int kCount, class Body, class... Pointers>
  __device__ __forceinline__ void with_alignment(Body body, Pointers... arrays) const {
    if ((reinterpret_cast<uintptr_t>(arrays) | ...) % 16 == 0 && count % kCount == 0)
      body(std::true_type{});
    else
      body(std::false_type{});
  }
};

// A Vec of fp32, bf16 or fp16 whose dtype is known only at run time, and is uniform in a CTA. A kCount of 8 implies a
// 16-bit dtype.
template <int kCount>
struct DynamicVec {
  static_assert(kListIs<WideTypes, DType::kFp32, DType::kBf16, DType::kFp16>);
  using Halves = Vec<DType::kBf16, kCount>;
  using Words = Vec<DType::kFp32, 4>;
  uint32_t words[4] = {};

  __device__ __forceinline__ static bool is_wide(DType type) { return kCount == 4 && type == DType::kFp32; }

  __device__ __forceinline__ void load(const char* data, DType type, bool vectorised, VecRange range) {
    is_wide(type) ? load_as<Words>(data, vectorised, range) : load_as<Halves>(data, vectorised, range);
  }

  __device__ __forceinline__ void store(char* data, DType type, bool vectorised, VecRange range) const {
    is_wide(type) ? store_vec(as<Words>(), data, vectorised, range) : store_vec(as<Halves>(), data, vectorised, range);
  }

  __device__ __forceinline__ void decode(DType type, float (&values)[kCount]) const {
    const auto from = [&](auto vec) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = vec[i];
    };
    if (type == DType::kBf16)
      from(as<Halves>());
    else if (!is_wide(type))
      from(as<Vec<DType::kFp16, kCount>>());
    else if constexpr (kCount == 4)
      from(as<Words>());
  }

  template <bool kNearest = true>
  __device__ __forceinline__ void encode(DType type, const float (&values)[kCount],
                                         VecRandomBits<kCount> rand_bits = {},
                                         Rounding rounding = Rounding::kStochastic) {
    const RoundingRule rule{kNearest ? Rounding::kNearest : rounding};
    if (type == DType::kBf16)
      set(convert<DType::kBf16, kNearest>(values, rule, rand_bits));
    else if (!is_wide(type))
      set(convert<DType::kFp16, kNearest>(values, rule, rand_bits));
    else if constexpr (kCount == 4)
      set(convert<DType::kFp32, true>(values, {}));
  }

 private:
  template <class Typed>
  __device__ __forceinline__ Typed as() const {
    Typed vec;
    memcpy(vec.words, words, sizeof vec.words);
    return vec;
  }

  template <class Typed>
  __device__ __forceinline__ void set(const Typed& vec) {
    memcpy(words, vec.words, sizeof vec.words);
  }

  template <class Typed>
  __device__ __forceinline__ void load_as(const char* data, bool vectorised, VecRange range) {
    Typed vecs[1];
    load_vecs(vecs, data, vectorised, [&](int) { return range; });
    set(vecs[0]);
  }
};

// Calls body.template operator()<kCount>(), where kCount elements of the widest of these dtypes fill 16 bytes.
template <class Body, class... Types>
__device__ __forceinline__ void with_vec_length(Body body, Types... types) {
  ((types == DType::kFp32) || ...) ? body.template operator()<4>() : body.template operator()<8>();
}

}  // namespace mixprec::cuda
