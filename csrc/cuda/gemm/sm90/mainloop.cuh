// The wgmma mainloop, in which a consumer warpgroup sums its rows of one tile over K.
#pragma once

#include <utility>

#include "cuda/gemm/sm90/cta.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "numerics/tf32x3.hpp"

namespace mixprec::cuda::gemm::sm90 {

// A thread's float32 accumulators for each m64 subtile, in wgmma's layout.
template <Config kConfig>
using Accumulators = float[kConfig.subtiles()][kConfig.tile_n / 2];

struct ConsumerThread {
  uint32_t index = ptx::fresh_thread_index() % 128;  // Within the warpgroup.

  // The position of the thread's first accumulator in a subtile. The thread also holds the next column and the row 8
  // below, and that pattern repeats every 8 columns.
  __device__ __forceinline__ uint32_t row() const { return index / 32 * 16 + index % 32 / 4; }
  __device__ __forceinline__ uint32_t column() const { return index % 4 * 2; }
};

template <Config kConfig>
class Mainloop {
 public:
  __device__ __forceinline__ Mainloop(const Arguments& arguments, SmemLayout<kConfig> smem, int first_row)
      : arguments_(arguments),
        a_(ptx::uniform(ptx::sixteenths(smem.a(0) + first_row * 128))),
        b_(ptx::uniform(ptx::sixteenths(smem.b(0)))),
        a_scales_(smem.scales(0) + 4 * (first_row + ConsumerThread().row())),
        b_scales_(smem.scales(0) +
                  4 * (kConfig.tile_m +
                       (kConfig.accum_mode == AccumMode::kBlockScaled1D1D ? ConsumerThread().column() : 0))) {}

  // Call this for a tile that does not resume. A chained mainloop needs no zeros, since its first wgmma overwrites.
  __device__ __forceinline__ static void clear(Accumulators<kConfig>& acc) {
    if constexpr (kConfig.accum_mode != AccumMode::kChained) {
#pragma unroll
      for (int i = 0; i < kSubtiles * kRegs; ++i) acc[i / kRegs][i % kRegs] = 0;
    }
  }

  // A chained mainloop calls in_flight(k)
  // while the wgmmas of its k-th stage run, and issued() as soon as it has issued those of its last stage.
  template <class InFlight, class Issued>
  __device__ __forceinline__ void run(Accumulators<kConfig>& acc, StageConsumer& stages, int k_stages, bool resumes,
                                      InFlight in_flight, Issued issued) const {
    visit_instruction<kConfig, true>(arguments_.instruction, [&]<Instruction kInstruction>() {
      if constexpr (kConfig.accum_mode == AccumMode::kChained)
        run_chained<kInstruction>(acc, stages, k_stages, resumes, in_flight, issued);
      else if constexpr (kConfig.is_tf32x3())
        run_tf32x3(acc[0], stages, k_stages);
      else if (const int left = promote_pipelined<kInstruction>(acc, stages, k_stages);
               kConfig.stages_in_flight() == 1 || left)
        run_promoted<kInstruction>(acc, stages, left);
    });
  }

 private:
  static constexpr int kSubtiles = kConfig.subtiles(), kRegs = kConfig.tile_n / 2;
  static_assert(!kConfig.ping_pong || kConfig.accum_mode == AccumMode::kChained);

  // The wgmma descriptor for step `step` of a stage, where each step is 32 bytes of K.
  template <int kRows, bool kTransposed>
  __device__ __forceinline__ static uint64_t smem_descriptor(uint32_t sixteenths, int step) {
    using Layout = StageLayout<kRows, 128, kTransposed>;
    constexpr int kStepBytes = kTransposed ? 16 * Layout::kWidth : 32;
    return ptx::matrix_descriptor<Layout::kWidth, kTransposed ? Layout::kBoxBytes : 16>(sixteenths +
                                                                                        step * (kStepBytes / 16));
  }

  // Issues the four wgmmas of one subtile and one stage. The first overwrites `regs` unless `accumulate` is set.
  template <Instruction kInstruction>
  __device__ __forceinline__ void issue(float (&regs)[kRegs], int stage, int subtile, bool accumulate) const {
    constexpr bool kTransposeA = kInstruction.a_transposed, kTransposeB = kInstruction.b_transposed;
    const uint32_t offset = stage * (kConfig.operand_bytes() / 16);
#pragma unroll
    for (int step = 0; step < 4; ++step)
      ptx::wgmma<kInstruction.a, kInstruction.b, kTransposeA, kTransposeB>(
          regs, smem_descriptor<kConfig.tile_m, kTransposeA>(a_ + offset + subtile * (kBoxBytes / 16), step),
          smem_descriptor<kConfig.tile_n, kTransposeB>(b_ + offset, step), accumulate || step > 0);
  }

  // Accumulates all of K in the tensor core. One stage's wgmmas stay in flight while the next stage's are issued.
  template <Instruction kInstruction, class InFlight, class Issued>
  __device__ __forceinline__ void run_chained(Accumulators<kConfig>& acc, StageConsumer& stages, int k_stages,
                                              bool resumes, InFlight in_flight, Issued issued) const {
    int previous = 0, k = 0;
    const bool releases_early = kConfig.can_release_early() && arguments_.releases_early;
#pragma unroll
    for (auto& subtile : acc) ptx::pin(subtile);
#pragma unroll 1
    do {
      const int stage = stages.consumer_wait();
      ptx::wgmma_fence();
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile)
        issue<kInstruction>(acc[subtile], stage, subtile, k > 0 || resumes);
      ptx::wgmma_commit_group();
      releases_early ? ptx::wgmma_wait_group<0>() : ptx::wgmma_wait_group<1>();
      if (releases_early || k > 0) stages.consumer_release(releases_early ? stage : previous);
      previous = stage;
      in_flight(k);
    } while (++k < k_stages);
    issued();
    ptx::wgmma_wait_group<0>();
#pragma unroll
    for (auto& subtile : acc) ptx::pin(subtile);
    if (!releases_early) stages.consumer_release(previous);
  }

  // The block scales that this thread needs for one stage, if the kernel has any. They are read while the stage's
  // wgmmas run, and must be read before the stage is released.
  struct Scales {
    static constexpr bool kPerColumn = kConfig.accum_mode == AccumMode::kBlockScaled1D1D;
    static constexpr int kPairs = kPerColumn ? kRegs / 4 : kConfig.column_scales();
    // Two subtiles leave no room for the scales of all columns. The last are read again for each subtile, once the
    // first additions have freed some registers.
    static constexpr int kLatePairs = kPerColumn && kSubtiles > 1 ? 5 : 0, kEarlyRegs = kLatePairs ? 16 : 0;
    float rows[kSubtiles][2];
    float2 columns[kPairs];

    __device__ __forceinline__ void read(const Mainloop& from, int stage, int subtile = 0) {
      if constexpr (kConfig.scales_along_k()) {
        if (subtile > 0 && !kLatePairs) return;
        __syncwarp();  // Without this, ptxas moves the loads in between the wgmmas, which stalls the wgmmas.
        const SmemAddress a = from.a_scales_ + stage * kConfig.scale_bytes();
#pragma unroll
        for (int i = 0; i < 2 * kSubtiles; ++i)
          if (!kLatePairs || i / 2 == subtile)
            rows[i / 2][i % 2] = ptx::ld_shared<float>(a + 4 * (i / 2 * kSubtileRows + i % 2 * 8));
        if (subtile == 0) read_columns(from, stage, 0, kPairs - kLatePairs);
      }
    }

    __device__ __forceinline__ void read_columns(const Mainloop& from, int stage, int begin, int end) {
      const SmemAddress b = from.b_scales_ + stage * kConfig.scale_bytes();
#pragma unroll
      for (int i = begin; i < end; ++i) {
        if constexpr (kPerColumn)
          columns[i] = ptx::ld_shared<float2>(b + 32 * i);
        else
          columns[i].x = columns[i].y = ptx::ld_shared<float>(b + 4 * i);
      }
    }

    // Promotes a subtile's registers from `begin` to `end`.
    __device__ __forceinline__ void add(Accumulators<kConfig>& acc, int subtile, const float (&partial)[kRegs],
                                        int begin = 0, int end = kRegs) const {
#pragma unroll
      for (int i = begin; i < end; ++i) {
        float& value = acc[subtile][i];
        if constexpr (kConfig.scales_along_k()) {
          const float2 pair = columns[i / (kRegs / kPairs)];
          value = promote_scaled(value, partial[i], combine_scales(rows[subtile][i / 2 % 2], i % 2 ? pair.y : pair.x));
        } else {
          value = promote(value, partial[i]);
        }
      }
      ptx::pin(acc[subtile]);
    }
  };

  template <Instruction kInstruction>
  __device__ __forceinline__ void start_partial(float (&partial)[kRegs], int stage, int subtile,
                                                bool accumulate) const {
    ptx::pin(partial);
    ptx::wgmma_fence();
    issue<kInstruction>(partial, stage, subtile, accumulate);
    ptx::wgmma_commit_group();
  }

  // The tensor core keeps only 13 fraction bits of an fp8 sum. So each partial sum starts from zero, and is then
  // promoted: added to the accumulators in float32. One warpgroup promotes while the other's wgmmas run.
  template <Instruction kInstruction>
  __device__ __forceinline__ void run_promoted(Accumulators<kConfig>& acc, StageConsumer& stages, int k_stages) const {
    constexpr bool kLongPartials = kConfig.accum_mode == AccumMode::kPromoted && kSubtiles == 1;
    bool is_full = false;
    float partial[kRegs];
    // Unless `partial` is zeroed here, ptxas 12.8 initialises it inside the loop and serialises the wgmmas.
    if constexpr (kLongPartials) {
#pragma unroll
      for (float& sum : partial) sum = 0;
      ptx::pin(partial);
    }
    int since_promotion = 0;
#pragma unroll 1
    do {
      const int stage = kConfig.polls_early() ? stages.consumer_wait(is_full) : stages.consumer_wait();
      Scales scales;
#pragma unroll
      for (int subtile = 0; subtile < kSubtiles; ++subtile) {
        start_partial<kInstruction>(partial, stage, subtile, kLongPartials && since_promotion > 0);
        scales.read(*this, stage, subtile);
        ptx::wgmma_wait_group<0>();
        ptx::pin(partial);
        if constexpr (Scales::kLatePairs > 0) {
          scales.add(acc, subtile, partial, 0, Scales::kEarlyRegs);
          scales.read_columns(*this, stage, Scales::kPairs - Scales::kLatePairs, Scales::kPairs);
        }
        if (subtile == kSubtiles - 1) {
          stages.consumer_release(stage);
          if constexpr (kConfig.polls_early()) is_full = stages.consumer_poll();
        }
        if (kLongPartials && ++since_promotion < arguments_.stages_per_promotion && k_stages > 1) continue;
        since_promotion = 0;
        scales.add(acc, subtile, partial, Scales::kEarlyRegs);
      }
    } while (--k_stages > 0);
  }

  // A stage holds two pairs of steps, each with the high and then the low terms of the same values. The tensor core
  // truncates its sums, so both partial sums are promoted every few stages, while the other warpgroup's wgmmas run.
  __device__ __forceinline__ void run_tf32x3(float (&acc)[kRegs], StageConsumer& stages, int k_stages) const {
    static_assert(kSubtiles == 1);
    constexpr int kStagesPerPromotion = tf32x3::words_in(tf32x3::kPromoteEvery) * sizeof(float) / 128;
    float high[kRegs] = {}, cross[kRegs] = {};
    int since_promotion = 0;
#pragma unroll 1
    do {
      const int stage = stages.consumer_wait();
      const uint32_t offset = stage * (kConfig.operand_bytes() / 16);
      const auto multiply = [&](float (&sums)[kRegs], int a_step, int b_step, bool accumulate) {
        ptx::wgmma<DType::kTf32, DType::kTf32, false, false>(
            sums, smem_descriptor<kConfig.tile_m, false>(a_ + offset, a_step),
            smem_descriptor<kConfig.tile_n, false>(b_ + offset, b_step), accumulate);
      };
      ptx::pin(high), ptx::pin(cross);
      ptx::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; step += 2) {
        multiply(high, step, step, step > 0 || since_promotion > 0);
        multiply(cross, step + 1, step, step > 0 || since_promotion > 0);
        multiply(cross, step, step + 1, true);
      }
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<0>();
      ptx::pin(high), ptx::pin(cross);
      stages.consumer_release(stage);
      if (++since_promotion < kStagesPerPromotion && k_stages > 1) continue;
      since_promotion = 0;
#pragma unroll
      for (int i = 0; i < kRegs; ++i) acc[i] = tf32x3::promote(acc[i], high[i], cross[i]);
      ptx::pin(acc);
    } while (--k_stages > 0);
  }

  // With one consumer warpgroup, no other hides the wait for a wgmma, so this loop keeps the partial sums of several
  // stages in flight. Returns the number of stages left over for run_promoted.
  template <Instruction kInstruction>
  __device__ __forceinline__ int promote_pipelined(Accumulators<kConfig>& acc, StageConsumer& stages,
                                                   int k_stages) const {
    if constexpr (constexpr int kInFlight = kConfig.stages_in_flight(); kInFlight > 1) {
      if (arguments_.stages_per_promotion > 1 || arguments_.stages < kInFlight) return k_stages;
#pragma unroll 1
      for (; k_stages >= kInFlight; k_stages -= kInFlight) {
        float partials[kInFlight][kRegs];
        Scales scales[kInFlight];
        int held[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          held[i] = stages.consumer_wait();
          start_partial<kInstruction>(partials[i], held[i], 0, false);
          scales[i].read(*this, held[i]);
        }
        const auto finish = [&]<int kIndex>() {
          ptx::wgmma_wait_group<kInFlight - 1 - kIndex>();
          ptx::pin(partials[kIndex]);
          stages.consumer_release(held[kIndex]);
          scales[kIndex].add(acc, 0, partials[kIndex]);
        };
        [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
          (finish.template operator()<kIndex>(), ...);
        }(std::make_integer_sequence<int, kInFlight>());
      }
    }
    return k_stages;
  }

  const Arguments& arguments_;
  uint32_t a_, b_;                   // The addresses of stage 0, in the descriptors' units of 16 bytes.
  SmemAddress a_scales_, b_scales_;  // The scales in stage 0 for this thread's first row and column.
};

}  // namespace mixprec::cuda::gemm::sm90
