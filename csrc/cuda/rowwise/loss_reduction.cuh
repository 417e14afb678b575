// Reduces a loss in a fixed order, with no atomics. Each CTA sums its terms in float64, and one more CTA sums the CTAs.
#pragma once

#include "cuda/common/warp_reduce.cuh"
#include "cuda/rowwise/workspace.hpp"

namespace mixprec::cuda {

constexpr int kLossThreads = 256;

struct alignas(16) LossPartial {
  double sum, count;
};

constexpr int kMaxLossCtas = kTotalWorkspaceBytes / sizeof(LossPartial);

struct LossReduction {
  enum class Kind : int { kSum, kMean, kCount } kind;
  float* result;
  LossPartial* partials;  // One for each CTA.

  static Kind kind_of(Reduction reduction) { return reduction == Reduction::kMean ? Kind::kMean : Kind::kSum; }

  // Reduces over the CTA, which has kLossThreads threads, and all of which must call it once. If the grid has one CTA,
  // this stores the result, and otherwise a partial sum.
  __device__ __forceinline__ void add(LossPartial mine) const {
    __shared__ LossPartial from_warps[kLossThreads / 32];
    for (int distance = 16; distance > 0; distance /= 2) {
      mine.sum += __shfl_xor_sync(kAllLanes, mine.sum, distance);
      mine.count += __shfl_xor_sync(kAllLanes, mine.count, distance);
    }
    if (threadIdx.x % 32 == 0) from_warps[threadIdx.x / 32] = mine;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (int warp = 1; warp < kLossThreads / 32; ++warp)
      mine.sum += from_warps[warp].sum, mine.count += from_warps[warp].count;
    if (gridDim.x > 1)
      partials[blockIdx.x] = mine;
    else
      *result = canonicalize_nan(
          float(kind == Kind::kCount ? mine.count : mine.sum / (kind == Kind::kMean ? mine.count : 1)));
  }

  // Call this after launching the kernel whose CTAs call `add`.
  void finish(int ctas, Stream stream) const;
};

// Computes the sum or mean of the rows' losses, or the count of the rows that are not ignored.
void reduce_row_losses(const CrossEntropyArguments& loss, int64_t rows, const LossReduction& reduction, Stream stream);

}  // namespace mixprec::cuda
