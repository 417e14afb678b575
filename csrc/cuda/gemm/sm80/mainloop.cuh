// The mma.sync mainloop, which sums one tile over K.
//
// The cp.async copies run `stages - 1` stages ahead of the MMAs, and the fragment reads run one step (32 bytes of K)
// ahead. Each stage has one barrier. It comes before the MMAs of the stage's last step, so that those MMAs hide the
// latency of reading the next stage's first fragments.
#pragma once

#include <utility>

#include "cuda/gemm/sm80/loader.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "numerics/tf32x3.hpp"

namespace mixprec::cuda::gemm::sm80 {

// A warp's accumulators, as MMA fragments of 16 rows by 8 columns.
template <Config kConfig>
struct WarpTile {
  static constexpr int kRows = kConfig.tile_m / kConfig.atoms_m, kColumns = kConfig.tile_n / kConfig.atoms_n;
  static constexpr int kMmasM = kRows / 16, kMmasN = kColumns / 8;

  float regs[kMmasM][kMmasN][4] = {};

  __device__ __forceinline__ static int first_row() { return threadIdx.x / 32 / kConfig.atoms_n * kRows; }
  __device__ __forceinline__ static int first_column() { return threadIdx.x / 32 % kConfig.atoms_n * kColumns; }
};

// A convolution brings its own loader of A, which also gets the constructor's last arguments.
template <Config kConfig, Instruction kInstruction,
          class LoaderA = Loader<kConfig, kConfig.tile_m, size_of(kInstruction.a), kInstruction.a_transposed>>
class Mainloop {
 public:
  using Warp = WarpTile<kConfig>;

  __device__ __forceinline__ Mainloop(const MatmulOp& op, const WorkTile& tile, SmemAddress smem, const auto&... of_a)
      : op_(op),
        smem_(smem),
        k_size_(tile.range.size),
        a_(op.a.values, tile, tile.row, tile.row_end, of_a...),
        b_(op.b.values, tile, tile.column, op.n),
        scales_(op, tile),
        a_reader_(Warp::first_row()),
        b_reader_(Warp::first_column()),
        unpadded_k_(a_.has_whole_vecs() && b_.has_whole_vecs() ? k_size_ / kTileK * kTileK : 0) {}

  __device__ __forceinline__ void run(Warp& acc) {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      copy_slice<1>(stage * kStageBytes, stage * kTileK, 0);
      end_copies(stage * kStageBytes, stage * kTileK);
    }
    await_stage();
    Fragments fragments[kBuffers];
    read(fragments[0], 0, 0);

    Warp partial, cross;
    const int promote_every = min<int64_t>(op_.promote_every, k_size_);
    uint32_t reading = 0, writing = (kStages - 1) * kStageBytes;
#pragma unroll 1
    for (int k = 0, since_promotion = 0; k < k_size_; k += kTileK) {
      const int ahead = k + (kStages - 1) * kTileK;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step == kSteps - 1) {
          end_copies(writing, ahead);
          await_stage();
          writing = reading;
          reading = reading == (kStages - 1) * kStageBytes ? 0 : reading + kStageBytes;
        }
        read(fragments[(step + 1) % kBuffers], reading, (step + 1) % kSteps);
        if (step < kSteps - 1) copy_slice<kSteps - 1>(writing, ahead, step);
        const Fragments& current = fragments[step % kBuffers];
        if (kConfig.is_tf32x3() && step % 2) {
          const Fragments& high = fragments[(step + kBuffers - 1) % kBuffers];
          mma_step(cross, current, high);
          mma_step(cross, high, current);
        } else {
          mma_step(kConfig.accum_mode == AccumMode::kChained ? acc : partial, current, current);
        }
      }
      if constexpr (kConfig.accum_mode != AccumMode::kChained) {
        if ((since_promotion += kTileK) < promote_every && k + kTileK < k_size_) continue;
        since_promotion = 0;
        promote_partials(acc, partial, cross, k);
      }
    }
  }

 private:
  static constexpr int kStages = kConfig.stages, kStageBytes = kConfig.operand_bytes();
  static constexpr int kElementBytes = size_of(kInstruction.a);
  static constexpr int kSteps = kConfig.tile_k_bytes / 32, kTileK = kConfig.tile_k_bytes / kElementBytes;
  static_assert(kStages < kScaleSlots && kSteps % 2 == 0);
  // In 3xTF32 the odd steps hold low terms, and need the high terms of the step before them too.
  static constexpr int kBuffers = kConfig.is_tf32x3() ? kSteps : 2;
  static constexpr Instruction kMma = kConfig.is_tf32x3() ? Instruction{DType::kTf32, DType::kTf32} : kInstruction;

  struct Fragments {
    uint32_t a[Warp::kMmasM][4], b[Warp::kMmasN / 2][4];
  };

  __device__ __forceinline__ SmemAddress scale_slot(unsigned k) const {
    return smem_ + kStages * kStageBytes + k / kScaleBlockK % kScaleSlots * kConfig.scale_bytes();
  }

  // `stage` is a byte offset in smem, and `k` counts from the start of the tile's K range.
  template <int kSlices>
  __device__ __forceinline__ void copy_slice(uint32_t stage, int k, int slice) const {
    a_.template copy_if<kSlices>(k < unpadded_k_, smem_ + stage, slice);
    b_.template copy_if<kSlices>(k < unpadded_k_, smem_ + stage + kConfig.a_bytes(), slice);
  }

  __device__ __forceinline__ void end_copies(uint32_t stage, int k) {
    if (__builtin_expect(k >= unpadded_k_ && k < k_size_, false)) {
      a_.copy_padded(smem_ + stage, k_size_ - k);
      b_.copy_padded(smem_ + stage + kConfig.a_bytes(), k_size_ - k);
    }
    if constexpr (kConfig.scales_along_k())
      if (k % kScaleBlockK == 0 && k < k_size_) scales_.copy_next(scale_slot(k));
    a_.advance(), b_.advance();
    ptx::cp_async_commit_group();
  }

  __device__ __forceinline__ static void await_stage() {
    ptx::cp_async_wait_group<kStages - 2>();
    __syncthreads();
  }

  __device__ __forceinline__ void read(Fragments& fragments, uint32_t stage, int step) const {
    a_reader_.read(fragments.a, smem_ + stage, step);
    b_reader_.read(fragments.b, smem_ + stage + kConfig.a_bytes(), step);
  }

  // The MMAs run in serpentine order, so that each MMA reuses an operand register of the previous one.
  __device__ __forceinline__ static void mma_step(Warp& warp, const Fragments& left, const Fragments& right) {
#pragma unroll
    for (int j = 0; j < Warp::kMmasN; ++j)
#pragma unroll
      for (int mma_m = 0; mma_m < Warp::kMmasM; ++mma_m) {
        const int i = j % 2 ? Warp::kMmasM - 1 - mma_m : mma_m;
        ptx::mma<kMma.a, kMma.b>(warp.regs[i][j], left.a[i], right.b[j / 2] + j % 2 * 2);
      }
  }

  __device__ __forceinline__ void promote_partials(Warp& acc, Warp& partial, Warp& cross, int k) const {
    float rows[Warp::kMmasM][2];
    const SmemAddress first_row = scale_slot(k) + 4 * (Warp::first_row() + threadIdx.x % 32 / 4);
    const SmemAddress first_column = scale_slot(k) + 4 * (kConfig.tile_m + Warp::first_column() + threadIdx.x % 4 * 2);
    if constexpr (kConfig.scales_along_k()) {
#pragma unroll
      for (int i = 0; i < 2 * Warp::kMmasM; ++i) rows[i / 2][i % 2] = ptx::ld_shared<float>(first_row + 32 * i);
    }
#pragma unroll
    for (int j = 0; j < Warp::kMmasN; ++j) {
      float2 columns;
      if constexpr (kConfig.scales_along_k()) columns = ptx::ld_shared<float2>(first_column + 32 * j);
#pragma unroll
      for (int i = 0; i < 4 * Warp::kMmasM; ++i) {
        float &value = acc.regs[i / 4][j][i % 4], &term = partial.regs[i / 4][j][i % 4];
        if constexpr (kConfig.scales_along_k())
          value = promote_scaled(value, term, combine_scales(rows[i / 4][i / 2 % 2], i % 2 ? columns.y : columns.x));
        else if constexpr (kConfig.is_tf32x3())
          value = tf32x3::promote(value, term, std::exchange(cross.regs[i / 4][j][i % 4], 0));
        else
          value = promote(value, term);
        term = 0;
      }
    }
  }

  const MatmulOp& op_;
  SmemAddress smem_;
  int k_size_;
  LoaderA a_;
  Loader<kConfig, kConfig.tile_n, kElementBytes, kInstruction.b_transposed> b_;
  ScaleLoader<kConfig> scales_;
  FragmentReader<kConfig, kConfig.tile_m, kInstruction.a_transposed, false> a_reader_;
  FragmentReader<kConfig, kConfig.tile_n, kInstruction.b_transposed, true> b_reader_;
  int unpadded_k_;  // The elements of K that the fast path copies. Later stages need padding.
};

}  // namespace mixprec::cuda::gemm::sm80
