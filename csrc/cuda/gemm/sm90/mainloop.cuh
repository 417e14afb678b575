// A consumer warpgroup's walk along K.
#pragma once

#include <utility>

#include "cuda/gemm/sm90/cta.cuh"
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
  __device__ __forceinline__ Multiplier(const Arguments& arguments, SharedLayout<kKernel> shared, int first_row)
      : arguments_(arguments),
        a_(ptx::uniform(ptx::sixteenths(shared.a(0) + first_row * 128))),
        b_(ptx::uniform(ptx::sixteenths(shared.b(0)))),
        a_scales_(shared.scales(0) + 4 * (first_row + Thread().row())),
        b_scales_(shared.scales(0) +
                  4 * (kKernel.tile_m + (kKernel.sums == Sums::kFullyScaled ? Thread().column() : 0))) {}

  // Calls issued() once the last stage is in the tensor core's hands.
  template <class Issued>
  __device__ __forceinline__ void multiply(Totals<kKernel>& totals, StageReader& stages, int k_stages,
                                           Issued issued) const {
    if constexpr (kKernel.sums != Sums::kChained) {
#pragma unroll
      for (int i = 0; i < kSlabs * kCount; ++i) totals[i / kCount][i % kCount] = 0;
    }
    visit_instruction<kKernel, true>(arguments_.instruction, [&]<Instruction kInstruction>() {
      if constexpr (kKernel.sums == Sums::kChained)
        chain<kInstruction>(totals, stages, k_stages, issued);
      else if (const int left = promote_batches<kInstruction>(totals, stages, k_stages); kKernel.batch() == 1 || left)
        chain_and_promote<kInstruction>(totals, stages, left);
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
  __device__ __forceinline__ void chain(Totals<kKernel>& totals, StageReader& stages, int k_stages,
                                        Issued issued) const {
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

  // The scales of a stage that this thread needs, if any. They are read under its products, before it is released.
  struct Scales {
    static constexpr int kPairs = kKernel.sums == Sums::kFullyScaled ? kCount / 4 : kKernel.column_scales();
    float rows[kSlabs][2];
    float2 columns[kPairs];

    __device__ __forceinline__ void read(const Multiplier& from, int stage) {
      if constexpr (kKernel.scales_along_k()) {
        __syncwarp();  // Or ptxas moves the reads in among the wgmmas, and holds those up.
        const int offset = stage * kKernel.scale_bytes();
        const SmemAddress a = from.a_scales_ + offset, b = from.b_scales_ + offset;
#pragma unroll
        for (int i = 0; i < 2 * kSlabs; ++i)
          rows[i / 2][i % 2] = ptx::ld_shared<float>(a + 4 * (i / 2 * kSlabRows + i % 2 * 8));
#pragma unroll
        for (int i = 0; i < kPairs; ++i) {
          if constexpr (kKernel.sums == Sums::kFullyScaled)
            columns[i] = ptx::ld_shared<float2>(b + 32 * i);
          else
            columns[i].x = columns[i].y = ptx::ld_shared<float>(b + 4 * i);
        }
      }
    }

    __device__ __forceinline__ void add(Totals<kKernel>& totals, int slab, const float (&partial)[kCount]) const {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        float& total = totals[slab][i];
        if constexpr (kKernel.scales_along_k()) {
          const float2 pair = columns[i / (kCount / kPairs)];
          total = promote_scaled(total, partial[i], combine_scales(rows[slab][i / 2 % 2], i % 2 ? pair.y : pair.x));
        } else {
          total = promote(total, partial[i]);
        }
      }
      ptx::pin(totals[slab]);
    }
  };

  template <Instruction kInstruction>
  __device__ __forceinline__ void start_chain(float (&partial)[kCount], int stage, int slab, bool accumulate) const {
    ptx::pin(partial);
    ptx::wgmma_fence();
    issue<kInstruction>(partial, stage, slab, accumulate);
    ptx::wgmma_commit_group();
  }

  // The tensor core keeps only 13 fraction bits of an fp8 sum, so short chains start from zero and are added to
  // their totals in float32. One warpgroup's additions run under the other's products.
  template <Instruction kInstruction>
  __device__ __forceinline__ void chain_and_promote(Totals<kKernel>& totals, StageReader& stages, int k_stages) const {
    constexpr bool kLongChains = kKernel.sums == Sums::kPromoted && kSlabs == 1;
    float partial[kCount];
    if constexpr (kLongChains) {  // Or ptxas 12.8 gives them a value inside the loop, and serialises the wgmmas.
#pragma unroll
      for (float& sum : partial) sum = 0;
      ptx::pin(partial);
    }
    int chained = 0;
#pragma unroll 1
    do {
      const int stage = stages.acquire();
      Scales scales;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        start_chain<kInstruction>(partial, stage, slab, kLongChains && chained > 0);
        if (slab == 0) scales.read(*this, stage);
        ptx::wgmma_wait_group<0>();
        ptx::pin(partial);
        if (slab == kSlabs - 1) stages.release(stage);
        if (kLongChains && ++chained < arguments_.stages_promoted && k_stages > 1) continue;
        chained = 0;
        scales.add(totals, slab, partial);
      }
    } while (--k_stages > 0);
  }

  // A lone warpgroup has no other to cover its waits, so it keeps the chains of several stages in flight. Returns
  // the stages that are left over.
  template <Instruction kInstruction>
  __device__ __forceinline__ int promote_batches(Totals<kKernel>& totals, StageReader& stages, int k_stages) const {
    if constexpr (constexpr int kBatch = kKernel.batch(); kBatch > 1) {
      if (arguments_.stages_promoted > 1 || arguments_.stages < kBatch) return k_stages;
#pragma unroll 1
      for (; k_stages >= kBatch; k_stages -= kBatch) {
        float partials[kBatch][kCount];
        Scales scales[kBatch];
        int held[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          held[i] = stages.acquire();
          start_chain<kInstruction>(partials[i], held[i], 0, false);
          scales[i].read(*this, held[i]);
        }
        const auto finish = [&]<int kIndex>() {
          ptx::wgmma_wait_group<kBatch - 1 - kIndex>();
          ptx::pin(partials[kIndex]);
          stages.release(held[kIndex]);
          scales[kIndex].add(totals, 0, partials[kIndex]);
        };
        [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
          (finish.template operator()<kIndex>(), ...);
        }(std::make_integer_sequence<int, kBatch>());
      }
    }
    return k_stages;
  }

  const Arguments& arguments_;
  uint32_t a_, b_;                   // Stage 0, for descriptors.
  SmemAddress a_scales_, b_scales_;  // Likewise, from this thread's first row and column.
};

}  // namespace mixprec::cuda::gemm::sm90
