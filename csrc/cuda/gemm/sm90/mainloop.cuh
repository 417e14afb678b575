// A consumer warpgroup's walk along K.
#pragma once

#include "cuda/gemm/sm90/block.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace mixprec::cuda::gemm::sm90 {

// A thread's float32 totals, in wgmma's layout.
template <Kernel kKernel>
using Totals = float[kKernel.slabs()][kKernel.tile_n / 2];

struct Thread {
  uint32_t index = ptx::fresh_thread_index() % 128;  // In its warpgroup.

  // Of its first total in a slab. The others are 8 rows and 1 column further, then every 8 columns.
  __device__ __forceinline__ uint32_t row() const { return index / 32 * 16 + index % 32 / 4; }
  __device__ __forceinline__ uint32_t column() const { return index % 4 * 2; }
};

template <Kernel kKernel>
class Multiplier {
 public:
  using Stages = StageReader<kKernel.stages>;

  __device__ __forceinline__ Multiplier(const Arguments& arguments, SharedLayout<kKernel> shared, int first_row)
      : arguments_(arguments),
        a_(ptx::uniform(ptx::sixteenths(shared.a(0) + first_row * 128))),
        b_(ptx::uniform(ptx::sixteenths(shared.b(0)))),
        a_scales_(shared.scales(0) + 4 * (first_row + Thread().row())),
        b_scales_(shared.scales(0) + 4 * (kKernel.tile_m + (kKernel.column_scales() > 1 ? Thread().column() : 0))) {}

  // Calls issued() once the last stage is in the tensor core's hands.
  template <class Issued>
  __device__ __forceinline__ void multiply(Totals<kKernel>& totals, Stages& stages, int k_stages, Issued issued) const {
    if constexpr (kKernel.sums != Sums::kChained) {
#pragma unroll
      for (int i = 0; i < kSlabs * kCount; ++i) totals[i / kCount][i % kCount] = 0;
    }
    visit_instruction<kKernel, true>(arguments_.instruction, [&]<Instruction kInstruction>() {
      if constexpr (kKernel.sums == Sums::kChained)
        chain<kInstruction>(totals, stages, k_stages, issued);
      else
        chain_and_promote<kInstruction>(totals, stages, k_stages);
    });
  }

 private:
  static constexpr int kSlabs = kKernel.slabs(), kCount = kKernel.tile_n / 2;
  static_assert(kKernel.teams == 1 || kKernel.sums == Sums::kChained);

  // 32 bytes of K, `step` such into a stage.
  template <int kRows, bool kTransposed>
  __device__ __forceinline__ static uint64_t describe(uint32_t sixteenths, int step) {
    using Layout = StageLayout<kRows, 128, kTransposed>;
    constexpr int kStepBytes = kTransposed ? 16 * Layout::kWidth : 32;
    return ptx::matrix_descriptor<Layout::kWidth, kTransposed ? Layout::kBoxBytes : 16>(sixteenths +
                                                                                        step * (kStepBytes / 16));
  }

  // Issues one slab's products for a stage. The first overwrites `sums` unless `accumulate`.
  template <Instruction kInstruction>
  __device__ __forceinline__ void issue(float (&sums)[kCount], int stage, int slab, bool accumulate) const {
    constexpr bool kTransposeA = kInstruction.a_transposed, kTransposeB = kInstruction.b_transposed;
    const uint32_t offset = stage * (kKernel.operand_bytes() / 16);
#pragma unroll
    for (int step = 0; step < 4; ++step)
      ptx::wgmma<kInstruction.a, kInstruction.b, kTransposeA, kTransposeB>(
          sums, describe<kKernel.tile_m, kTransposeA>(a_ + offset + slab * (kBoxBytes / 16), step),
          describe<kKernel.tile_n, kTransposeB>(b_ + offset, step), accumulate || step > 0);
  }

  // All of K in the tensor core. One stage's products stay in flight while the next one's are issued.
  template <Instruction kInstruction, class Issued>
  __device__ __forceinline__ void chain(Totals<kKernel>& totals, Stages& stages, int k_stages, Issued issued) const {
    int previous = 0, k = 0;
#pragma unroll
    for (auto& slab : totals) ptx::pin(slab);
#pragma unroll 1
    do {
      const int stage = stages.acquire();
      ptx::wgmma_fence();
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) issue<kInstruction>(totals[slab], stage, slab, k > 0);
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
      if (k > 0) stages.release(previous);
      previous = stage;
    } while (++k < k_stages);
    issued();
    ptx::wgmma_wait_group<0>();
#pragma unroll
    for (auto& slab : totals) ptx::pin(slab);
    stages.release(previous);
  }

  // The scales of a stage that this thread needs. They are read before it is released.
  struct Scales {
    static constexpr int kPairs = kKernel.sums == Sums::kFullyScaled ? kCount / 4 : 1;
    float rows[kSlabs][2];
    float2 columns[kPairs];

    __device__ __forceinline__ void read(SharedAddress a, SharedAddress b) {
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i)
        rows[i / 2][i % 2] = ptx::ld_shared<float>(a + 4 * (i / 2 * kSlabRows + i % 2 * 8));
      if constexpr (kPairs == 1) {
        columns[0].x = columns[0].y = ptx::ld_shared<float>(b);
      } else {
#pragma unroll
        for (int i = 0; i < kPairs; ++i) columns[i] = ptx::ld_shared<float2>(b + 32 * i);
      }
    }

    __device__ __forceinline__ float of(int slab, int i) const {
      const float2 pair = columns[i / 4 % kPairs];
      return combine_scales(rows[slab][i / 2 % 2], i % 2 ? pair.y : pair.x);
    }
  };

  // The tensor core keeps only 13 fraction bits of an fp8 sum, so short chains start from zero and are added to
  // their totals in float32. Nothing overlaps within a warpgroup: its additions run under the other's products.
  template <Instruction kInstruction>
  __device__ __forceinline__ void chain_and_promote(Totals<kKernel>& totals, Stages& stages, int k_stages) const {
    constexpr bool kLongChains = kKernel.sums == Sums::kPromoted && kSlabs == 1;
    float partial[kCount];
    int chained = 0;
#pragma unroll 1
    do {
      const int stage = stages.acquire();
      Scales scales;
      if constexpr (kKernel.scales_along_k())
        scales.read(a_scales_ + stage * kKernel.scale_bytes(), b_scales_ + stage * kKernel.scale_bytes());
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        ptx::pin(partial);
        ptx::wgmma_fence();
        issue<kInstruction>(partial, stage, slab, kLongChains && chained > 0);
        ptx::wgmma_commit_group();
        ptx::wgmma_wait_group<0>();
        ptx::pin(partial);
        if (slab == kSlabs - 1) stages.release(stage);
        if (kLongChains && ++chained < arguments_.stages_promoted && k_stages > 1) continue;
        chained = 0;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          float& total = totals[slab][i];
          if constexpr (kKernel.scales_along_k())
            total = promote_scaled(total, partial[i], scales.of(slab, i));
          else
            total = promote(total, partial[i]);
        }
        ptx::pin(totals[slab]);
      }
    } while (--k_stages > 0);
  }

  const Arguments& arguments_;
  uint32_t a_, b_;                     // Stage 0, for descriptors.
  SharedAddress a_scales_, b_scales_;  // Likewise, from this thread's first row and column.
};

}  // namespace mixprec::cuda::gemm::sm90
