// A norm's weights by column, and the partial sums of their gradients.
#pragma once

#include "cuda/rowwise/row_segment.cuh"

namespace mixprec::cuda {

__device__ __forceinline__ int64_t first_channel(const RowPlan& plan, int64_t row) {
  return plan.by_groups.divmod(row) * plan.group_channels;
}

// Loads the weights or biases for the vector at `column`, in a row whose norm group starts with `channel`.
template <int kCount>
__device__ __forceinline__ void load_parameters(const RowwiseOp& op, const RowPlan& plan, Elements parameters,
                                                float otherwise, int64_t channel, int64_t column,
                                                float (&values)[kCount]) {
  if (!parameters.data) {
#pragma unroll
    for (float& value : values) value = otherwise;
  } else if (op.norm.spatial == 1 && op.columns % kCount == 0) {
    with_type<kAnyType>(parameters.type, [&]<DType kType>() {
      constexpr int kAtOnce = min(kCount, 16 / size_of(kType));
#pragma unroll
      for (int i = 0; i < kCount; i += kAtOnce)
        widen(Vec<kType, kAtOnce>::load(parameters.data, channel + column + i),
              reinterpret_cast<float (&)[kAtOnce]>(values[i]));
    });
  } else {
    int64_t quotient = max<int64_t>(column, 0);
    int within = plan.by_spatial.divmod(quotient) + min<int64_t>(column, 0);
    const int size = element_bytes<kAnyType>(parameters.type), last = min<int64_t>(op.columns - column, kCount) - 1;
    const char* from = parameters.data + (channel + quotient) * size;
    uint32_t words[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      words[i] = size == 4 ? *reinterpret_cast<const uint32_t*>(from) : *reinterpret_cast<const uint16_t*>(from);
      if (++within == int(op.norm.spatial) && i < last) within = 0, from += size;
    }
    with_type<kAnyType>(parameters.type, [&]<DType kType>() {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = Vec<kType, 4 / size_of(kType)>{words[i]}[0];
    });
  }
}

// Stores a vector's wgrad sums or, with kAdds, adds them to what is there. `to` is the address for its first element.
template <bool kAdds, int kCount>
__device__ __forceinline__ void store_sums(float2* to, VecPredicate<kCount> pred, const float2 (&sums)[kCount]) {
  // A row group's sums are laid out like its rows, so a vector of them is aligned too.
  if (pred.is_whole) {
    float4 pairs[kCount / 2];
    memcpy(pairs, sums, sizeof pairs);
    if constexpr (kAdds) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) {
        const float4 old = reinterpret_cast<float4*>(to)[i];
        pairs[i] = {old.x + pairs[i].x, old.y + pairs[i].y, old.z + pairs[i].z, old.w + pairs[i].w};
      }
    }
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) reinterpret_cast<float4*>(to)[i] = pairs[i];
  } else {
    const uint32_t mask = pred.mask();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      if (mask >> i & 1) to[i] = kAdds ? float2{to[i].x + sums[i].x, to[i].y + sums[i].y} : sums[i];
  }
}

}  // namespace mixprec::cuda
