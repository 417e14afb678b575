// The inputs of kernels that map flat tiles.
#pragma once

#include "cuda/rowwise/values.cuh"

namespace mixprec::cuda {

// A thread's vectors of one input. They are not widened until they are used, so the next input's loads need not wait.
template <DType kStorage, int kThreads, int kVecs>
class FlatInput {
 public:
  static constexpr int kCount = vec_length(kStorage);
  using Tile = FlatTile<kThreads, kVecs, kCount>;

  __device__ __forceinline__ FlatInput(Elements array, const Tile& tile) : type_(array.type) {
    if (element_bytes<kStorage>(type_) == 2)
      load_as<DType::kBf16>(array.data, tile);
    else if constexpr (kStorage == kAnyType)
      load_as<DType::kFp32>(array.data, tile);
  }

  __device__ __forceinline__ void read(int c, float (&values)[kCount]) const {
    with_type<kStorage>(type_, [&]<DType kType>() {
      Vec<kType, kCount> vec;
      memcpy(vec.words, words_[c], sizeof vec.words);
      widen(vec, values);
    });
  }

 private:
  template <DType kType>
  __device__ __forceinline__ void load_as(const char* data, const Tile& tile) {
    Vec<kType, kCount> vecs[kVecs];
    load_vecs(vecs, data, tile.whole_vecs, tile);
#pragma unroll
    for (int c = 0; c < kVecs; ++c) memcpy(words_[c], vecs[c].words, sizeof vecs[c].words);
  }

  DType type_;
  uint32_t words_[kVecs][4] = {};
};

}  // namespace mixprec::cuda
