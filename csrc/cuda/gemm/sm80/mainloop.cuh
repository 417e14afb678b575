// A block's walk along K with mma.sync.
//
// Copies run all but one stage ahead, and fragments one step of 32 bytes ahead, so the only barrier of a stage comes
// before its last step's products, which then cover the first fragments of the next.
#pragma once

#include "cuda/gemm/sm80/loader.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace mixprec::cuda::gemm::sm80 {

// A warp's share of the tile, in fragments of 16 rows by 8 columns.
template <Kernel kKernel>
struct WarpTile {
  static constexpr int kRows = kKernel.tile_m / kKernel.split_m, kColumns = kKernel.tile_n / kKernel.split_n;
  static constexpr int kDown = kRows / 16, kAcross = kColumns / 8;

  float sums[kDown][kAcross][4] = {};

  __device__ __forceinline__ static int first_row() { return threadIdx.x / 32 / kKernel.split_n * kRows; }
  __device__ __forceinline__ static int first_column() { return threadIdx.x / 32 % kKernel.split_n * kColumns; }
};

template <Kernel kKernel, Instruction kInstruction>
class Multiplier {
 public:
  using Warp = WarpTile<kKernel>;

  __device__ __forceinline__ Multiplier(const MatmulOp& op, const Tile& tile, SmemAddress shared)
      : op_(op),
        shared_(shared),
        depth_(tile.depth),
        a_(op.a.values, tile, tile.row, tile.row_end),
        b_(op.b.values, tile, tile.column, op.n),
        scales_(op, tile),
        a_reader_(Warp::first_row()),
        b_reader_(Warp::first_column()),
        whole_depth_(a_.has_whole_chunks() && b_.has_whole_chunks() ? depth_ / kStageDepth * kStageDepth : 0) {}

  __device__ __forceinline__ void multiply(Warp& totals) {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) {
      copy_share<1>(stage * kStageBytes, stage * kStageDepth, 0);
      end_copies(stage * kStageBytes, stage * kStageDepth);
    }
    await_stage();
    Fragments fragments[2];
    read(fragments[0], 0, 0);

    Warp partial;
    const int promote_every = min<int64_t>(op_.promote_every, depth_);
    uint32_t reading = 0, writing = (kStages - 1) * kStageBytes;
#pragma unroll 1
    for (int k = 0, chained = 0; k < depth_; k += kStageDepth) {
      const int ahead = k + (kStages - 1) * kStageDepth;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step == kSteps - 1) {
          end_copies(writing, ahead);
          await_stage();
          writing = reading;
          reading = reading == (kStages - 1) * kStageBytes ? 0 : reading + kStageBytes;
        }
        read(fragments[(step + 1) % 2], reading, (step + 1) % kSteps);
        if (step < kSteps - 1) copy_share<kSteps - 1>(writing, ahead, step);
        multiply_step(kKernel.sums == Sums::kChained ? totals : partial, fragments[step % 2]);
      }
      if constexpr (kKernel.sums != Sums::kChained) {
        if ((chained += kStageDepth) < promote_every && k + kStageDepth < depth_) continue;
        chained = 0;
        promote_chains(totals, partial, k);
      }
    }
  }

 private:
  static constexpr int kStages = kKernel.stages, kStageBytes = kKernel.operand_bytes();
  static constexpr int kElementBytes = size_of(kInstruction.a);
  static constexpr int kSteps = kKernel.row_bytes / 32, kStageDepth = kKernel.row_bytes / kElementBytes;
  static_assert(kStages < kScaleSlots && kSteps % 2 == 0);

  struct Fragments {
    uint32_t a[Warp::kDown][4], b[Warp::kAcross / 2][4];
  };

  __device__ __forceinline__ SmemAddress scale_slot(unsigned k) const {
    return shared_ + kStages * kStageBytes + k / kScaleBlockK % kScaleSlots * kKernel.scale_bytes();
  }

  // `stage` is an offset in shared memory, and `k` counts from the tile's start.
  template <int kShares>
  __device__ __forceinline__ void copy_share(uint32_t stage, int k, int share) const {
    a_.template copy_if<kShares>(k < whole_depth_, shared_ + stage, share);
    b_.template copy_if<kShares>(k < whole_depth_, shared_ + stage + kKernel.a_bytes(), share);
  }

  __device__ __forceinline__ void end_copies(uint32_t stage, int k) {
    if (__builtin_expect(k >= whole_depth_ && k < depth_, false)) {
      a_.copy_padded(shared_ + stage, depth_ - k);
      b_.copy_padded(shared_ + stage + kKernel.a_bytes(), depth_ - k);
    }
    if constexpr (kKernel.scales_along_k())
      if (k % kScaleBlockK == 0 && k < depth_) scales_.copy_next(scale_slot(k));
    a_.advance(), b_.advance();
    ptx::cp_async_commit_group();
  }

  __device__ __forceinline__ static void await_stage() {
    ptx::cp_async_wait_group<kStages - 2>();
    __syncthreads();
  }

  __device__ __forceinline__ void read(Fragments& fragments, uint32_t stage, int step) const {
    a_reader_.read(fragments.a, shared_ + stage, step);
    b_reader_.read(fragments.b, shared_ + stage + kKernel.a_bytes(), step);
  }

  // Back and forth, so that each product shares an operand register with the last.
  __device__ __forceinline__ static void multiply_step(Warp& warp, const Fragments& fragments) {
#pragma unroll
    for (int j = 0; j < Warp::kAcross; ++j)
#pragma unroll
      for (int down = 0; down < Warp::kDown; ++down) {
        const int i = j % 2 ? Warp::kDown - 1 - down : down;
        ptx::mma<kInstruction.a, kInstruction.b>(warp.sums[i][j], fragments.a[i], fragments.b[j / 2] + j % 2 * 2);
      }
  }

  __device__ __forceinline__ void promote_chains(Warp& totals, Warp& partial, int k) const {
    float rows[Warp::kDown][2];
    const SmemAddress first_row = scale_slot(k) + 4 * (Warp::first_row() + threadIdx.x % 32 / 4);
    const SmemAddress first_column = scale_slot(k) + 4 * (kKernel.tile_m + Warp::first_column() + threadIdx.x % 4 * 2);
    if constexpr (kKernel.scales_along_k()) {
#pragma unroll
      for (int i = 0; i < 2 * Warp::kDown; ++i) rows[i / 2][i % 2] = ptx::ld_shared<float>(first_row + 32 * i);
    }
#pragma unroll
    for (int j = 0; j < Warp::kAcross; ++j) {
      float2 columns;
      if constexpr (kKernel.scales_along_k()) columns = ptx::ld_shared<float2>(first_column + 32 * j);
#pragma unroll
      for (int i = 0; i < 4 * Warp::kDown; ++i) {
        float &total = totals.sums[i / 4][j][i % 4], &chain = partial.sums[i / 4][j][i % 4];
        if constexpr (kKernel.scales_along_k())
          total = promote_scaled(total, chain, combine_scales(rows[i / 4][i / 2 % 2], i % 2 ? columns.y : columns.x));
        else
          total = promote(total, chain);
        chain = 0;
      }
    }
  }

  const MatmulOp& op_;
  SmemAddress shared_;
  int depth_;
  Loader<kKernel, kKernel.tile_m, kElementBytes, kInstruction.a_transposed> a_;
  Loader<kKernel, kKernel.tile_n, kElementBytes, kInstruction.b_transposed> b_;
  ScaleLoader<kKernel> scales_;
  FragmentReader<kKernel, kKernel.tile_m, kInstruction.a_transposed, false> a_reader_;
  FragmentReader<kKernel, kKernel.tile_n, kInstruction.b_transposed, true> b_reader_;
  int whole_depth_;  // How much of K is copied without padding.
};

}  // namespace mixprec::cuda::gemm::sm80
