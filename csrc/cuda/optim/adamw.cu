// The fused AdamW step over a list of parameters, in two kernels:
//   begin_step   One thread for each parameter counts the step and computes its coefficients.
//   adamw        Each CTA updates one tile, in one pass over gradients, weights and moments.
//
// Both return at once if a gradient is not finite, so a skipped step needs no sync with the host.
// The dtypes and the kind of update are uniform in a CTA, and are chosen at run time: one list may mix them, and the
// branches cost nothing in a kernel that waits on memory.
#include "cuda/cuda.hpp"
#include "cuda/optim/multi_tensor_apply.cuh"
#include "numerics/adamw.hpp"
#include "ops/params/dtype_checks.hpp"

namespace mixprec::cuda {
namespace {

using AdamMetadata = TensorListMetadata<Parameter>;

__global__ void __launch_bounds__(AdamMetadata::kCapacity)
    begin_step_kernel(const __grid_constant__ AdamMetadata metadata, const __grid_constant__ AdamOp op) {
  pdl_wait();
  if (!op.stats->found) op.coefficients[metadata.first + threadIdx.x] = op.begin_step(metadata.tensors[threadIdx.x]);
}

// A vector of each of a parameter's arrays.
template <int kCount>
struct ParameterVec {
  DynamicVec<kCount> gradients, weights, first, second, extra;

  __device__ __forceinline__ void load(const Parameter& p, bool vectorised, VecRange range) {
    gradients.load(p.gradient, p.gradient_type, vectorised, range);
    weights.load(p.target, p.target_type, vectorised, range);
    first.load(p.first_moment, p.moment_type, vectorised, range);
    second.load(p.second_moment, p.moment_type, vectorised, range);
    if (p.extra) extra.load(p.extra, p.extra_type(), vectorised, range);
  }

  template <bool kMaster>
  __device__ __forceinline__ void widen_weights(DType type, float (&w)[kCount]) const {
    float extras[kCount], rounded[kCount];
    extra.decode(kMaster ? DType::kFp32 : DType::kBf16, extras);
#pragma unroll
    for (int i = 0; i < kCount; ++i) rounded[i] = implied_weight(kMaster, w[i], extras[i]);
    DynamicVec<kCount> codes;
    codes.encode(type, rounded);
    codes.decode(type, rounded);
#pragma unroll
    for (int i = 0; i < kCount; ++i) w[i] = full_weight(kMaster, w[i], extras[i], rounded[i]);
  }

  __device__ __forceinline__ void update(const AdamOp& op, const Parameter& p, const AdamCoefficients& coefficients,
                                         float unscale, float clip, bool vectorised, VecRange range) const {
    const auto put = [&](char* data, DType type, const float (&values)[kCount], bool stochastic, Parameter::Slot slot) {
      DynamicVec<kCount> vec;
      if (stochastic) {
        const RandomBitsSource rand_bits(Rounding::kStochastic, op.philox_state(p, slot, coefficients.step));
        vec.template encode<false>(type, values, rand_bits.at<kCount>(range.first, true));
      } else {
        vec.encode(type, values);
      }
      vec.store(data, type, vectorised, range);
      return vec;
    };
    const bool has_master = p.update == Parameter::kMaster, bf16_moments = p.moment_type != DType::kFp32;
    const DType moment_type = bf16_moments ? DType::kBf16 : DType::kFp32;
    float g[kCount], w[kCount], m[kCount], v[kCount], rest[kCount];
    gradients.decode(p.gradient_type, g);
#pragma unroll
    for (float& gradient : g) gradient *= unscale;
    if (op.stores_gradients) put(p.gradient, p.gradient_type, g, false, Parameter::kWeights);
    weights.decode(p.target_type, w);
    const DType half_type = p.target_type == DType::kBf16 ? DType::kBf16 : DType::kFp16;
    if (kCount == 4 && has_master)
      widen_weights<true>(half_type, w);
    else if (p.update == Parameter::kKahan)
      widen_weights<false>(half_type, w);
    first.decode(moment_type, m);
    second.decode(moment_type, v);
#pragma unroll
    for (int i = 0; i < kCount; ++i) adamw_update(coefficients, g[i] * clip, w[i], m[i], v[i]);

    put(p.first_moment, moment_type, m, bf16_moments, Parameter::kFirstMoment);
    put(p.second_moment, moment_type, v, bf16_moments, Parameter::kSecondMoment);
    const auto stored = put(p.target, p.target_type, w, p.update == Parameter::kStochastic, Parameter::kWeights);
    if (kCount == 4 && has_master) {
      put(p.extra, DType::kFp32, w, false, Parameter::kWeights);
    } else if (p.update == Parameter::kKahan) {
      stored.decode(p.target_type, rest);
#pragma unroll
      for (int i = 0; i < kCount; ++i) rest[i] = w[i] - rest[i];
      put(p.extra, DType::kBf16, rest, false, Parameter::kWeights);
    }
  }
};

// A thread has at least 56 bytes of loads in flight, and an SM 42 KB.
__global__ void __launch_bounds__(kMultiTensorThreads, 3)
    adamw_kernel(const __grid_constant__ AdamMetadata metadata, const __grid_constant__ AdamOp op) {
  pdl_wait();
  if (op.stats->found) return;
  const TensorTile tile(metadata, true);
  const Parameter& p = tile.tensor;
  const AdamCoefficients coefficients = op.coefficients[metadata.first + tile.index];
  const float unscale = op.stats->unscale, clip = op.stats->clip;
  const auto update_tile = [&]<int kCount>() {
    const auto sweep = [&](auto vectorised) {
      constexpr int kVecs = vectorised ? 8 / kCount : 1;
#pragma unroll 1
      for (int first = 0; first * kMultiTensorThreads * kCount < tile.count; first += kVecs) {
        ParameterVec<kCount> vecs[kVecs];
#pragma unroll
        for (int c = 0; c < kVecs; ++c) vecs[c].load(p, vectorised, tile.range<kCount>(first + c));
#pragma unroll
        for (int c = 0; c < kVecs; ++c)
          vecs[c].update(op, p, coefficients, unscale, clip, vectorised, tile.range<kCount>(first + c));
      }
    };
    tile.with_alignment<kCount>(sweep, p.gradient, p.target, p.extra, p.first_moment, p.second_moment);
  };
  with_vec_length(update_tile, p.gradient_type, p.target_type, p.moment_type, p.extra_type());
}

__global__ void store_word_kernel(const StoreWordOp op) { *op.target = op.word; }

}  // namespace

void adamw(const AdamOp& op, Stream stream) {
  check_dtypes(op);
  multi_tensor_apply(op.list, [&](const AdamMetadata& metadata) {
    launch_pdl(begin_step_kernel, {1, metadata.count}, stream, metadata, op);
    if (metadata.tiles()) launch_pdl(adamw_kernel, {metadata.tiles(), kMultiTensorThreads}, stream, metadata, op);
  });
}

void store_word(const StoreWordOp& op, Stream stream) { launch(store_word_kernel, {1, 1}, stream, op); }

}  // namespace mixprec::cuda
