// Reads a vector as float32 values, whichever dtype it is stored in.
#pragma once

#include "cuda/common/convert.cuh"
#include "cuda/ptx/arithmetic.cuh"
#include "cuda/rowwise/storage.hpp"
#include "numerics/rowwise/row.hpp"

namespace mixprec::cuda {

// Calls body.template operator()<type>(). Unless kStorage is kAnyType, `type` is known to equal kStorage.
template <DType kStorage, class Body>
__device__ __forceinline__ void with_type(DType type, Body body) {
  if constexpr (kStorage != kAnyType)
    body.template operator()<kStorage>();
  else
    visit_wide(type, body);
}

template <DType kStorage>
__device__ __forceinline__ int element_bytes(DType type) {
  return kStorage == kAnyType && type == DType::kFp32 ? 4 : 2;
}

template <DType kType, int kCount>
__device__ __forceinline__ void widen(const Vec<kType, kCount>& vec, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = vec[i];
}

// Reduces pairwise, which has a shorter dependency chain and is more accurate than reducing in sequence.
template <class ReduceOp, int kCount>
__device__ __forceinline__ float reduce_values(const float* values) {
  if constexpr (kCount == 1)
    return values[0];
  else
    return ReduceOp::combine(reduce_values<ReduceOp, kCount / 2>(values),
                             reduce_values<ReduceOp, kCount / 2>(values + kCount / 2));
}

}  // namespace mixprec::cuda
