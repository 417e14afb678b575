// A consumer warpgroup's walk along K, tile after tile.
#pragma once

#include "cuda/gemm/pipeline.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace mixprec::cuda::gemm {

// A thread's float32 totals, in wgmma's layout.
template <Kernel kKernel>
using Totals = float[kKernel.slabs()][kKernel.tile_n / 2];

template <Kernel kKernel>
class Multiplier {
 public:
  __device__ __forceinline__ Multiplier(SharedLayout<kKernel> shared, Cluster cluster, int first_row)
      : ring_(shared, cluster),
        a_{ptx::uniform(ptx::MatrixDescriptor::at(shared.a(0) + first_row * kStageRowBytes).low)},
        b_{ptx::uniform(ptx::MatrixDescriptor::at(shared.b(0)).low)},
        a_scales_(shared.a_scales(0) + 4 * (first_row + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4)),
        b_scale_(shared.b_scale(0)) {}

  __device__ __forceinline__ void multiply(Totals<kKernel>& totals, int k_stages) {
    if constexpr (kKernel.accumulation == Accumulation::kChained)
      multiply_chained(totals, k_stages);
    else
      multiply_promoted(totals, k_stages);
  }

 private:
  static constexpr int kSlabs = kKernel.slabs(), kCount = kKernel.tile_n / 2;

  // Issues one slab's products for a stage. The first overwrites `sums` unless `accumulate`.
  __device__ __forceinline__ void issue(float (&sums)[kCount], int stage, int slab, bool accumulate) const {
    constexpr int kStageBytes = SharedLayout<kKernel>::kOperandBytes;
    const auto a = a_.stepped(stage, kStageBytes).stepped(slab, kSlabRows * kStageRowBytes),
               b = b_.stepped(stage, kStageBytes);
#pragma unroll
    for (int step = 0; step < kStageRowBytes / 32; ++step)
      ptx::wgmma<kKernel.a, kKernel.b>(sums, a.stepped(step, 32), b.stepped(step, 32), accumulate || step > 0);
  }

  // All of K in the tensor core. One stage's products stay in flight while the next one's are issued.
  __device__ __forceinline__ void multiply_chained(Totals<kKernel>& totals, int k_stages) {
    int previous = 0, k = 0;
#pragma unroll
    for (auto& slab : totals) ptx::pin(slab);
#pragma unroll 1
    do {
      const int stage = ring_.acquire();
      ptx::wgmma_fence();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) issue(totals[slab], stage, slab, k > 0);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (k > 0) ring_.release(previous);
      previous = stage;
    } while (++k < k_stages);
    ptx::wgmma_wait_group<0>();
#pragma unroll
    for (auto& slab : totals) ptx::pin(slab);
    ring_.release(previous);
  }

  // The tensor core keeps only 13 fraction bits of an fp8 sum, so each stage of each slab starts from
  // zero and is added to its total in float32. Nothing overlaps within a warpgroup: its additions run
  // under the other consumer's products.
  __device__ __forceinline__ void multiply_promoted(Totals<kKernel>& totals, int k_stages) {
    static_assert(kKernel.stage_k() == kScaleDepth && (!kKernel.block_scaled() || kKernel.tile_n == 128));
#pragma unroll
    for (auto& slab : totals)
#pragma unroll
      for (float& total : slab) total = 0;

#pragma unroll 1
    do {
      const int stage = ring_.acquire();
      // The scales live in the stage, so they are read before it is released.
      float a_scales[kSlabs][2], b_scale;
      if constexpr (kKernel.block_scaled()) {
        const int offset = stage * kKernel.scale_bytes();
        b_scale = ptx::ld_shared_f32(b_scale_ + offset);
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; ++i)
          a_scales[i / 2][i % 2] = ptx::ld_shared_f32(a_scales_ + offset + 4 * (i / 2 * kSlabRows + i % 2 * 8));
      }
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        float partial[kCount];
        ptx::pin(partial);
        ptx::wgmma_fence();
        issue(partial, stage, slab, false);
        ptx::wgmma_commit_group();
        ptx::wgmma_wait_group<0>();
        ptx::pin(partial);
        if (slab == kSlabs - 1) ring_.release(stage);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          float& total = totals[slab][i];
          if constexpr (kKernel.block_scaled())
            total = promote_scaled(total, partial[i], combine_scales(a_scales[slab][i / 2 % 2], b_scale));
          else
            total = promote(total, partial[i]);
        }
        ptx::pin(totals[slab]);
      }
    } while (--k_stages > 0);
  }

  ConsumerRing<kKernel> ring_;
  ptx::MatrixDescriptor a_, b_;       // Of stage 0.
  SharedAddress a_scales_, b_scale_;  // Likewise, from this thread's first row.
};

}  // namespace mixprec::cuda::gemm
