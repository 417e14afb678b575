// The mma.sync kernels' side of the epilogue.
#pragma once

#include "cuda/gemm/direct_epilogue.cuh"
#include "cuda/gemm/sm80/mainloop.cuh"

namespace mixprec::cuda::gemm::sm80 {

// Each warp passes its accumulators through smem, 16 rows at a time. That rearranges mma's layout into four consecutive
// columns for each thread, so that the global stores are coalesced.
template <Config kConfig>
__device__ __forceinline__ void store(const MatmulOp& op, const WorkTile& tile, const WarpTile<kConfig>& acc,
                                      SmemAddress smem) {
  using Warp = WarpTile<kConfig>;
  constexpr int kPitch = 4 * (Warp::kColumns + 8), kLanesAcross = Warp::kColumns / 4, kRowStep = 32 / kLanesAcross;
  static_assert(kConfig.threads() / 2 * kPitch <= kConfig.smem_bytes());
  const int lane = threadIdx.x % 32, x = lane % kLanesAcross * 4;
  // If eight lanes span two rows, they take rows that are two apart, because those rows lie in different banks.
  const int y = kLanesAcross > 4 ? lane / kLanesAcross : lane / 16 * 4 + lane / 8 % 2 + lane / 4 % 2 * 2;
  const SmemAddress buffer = smem + threadIdx.x / 32 * 16 * kPitch, to = buffer + lane / 4 * kPitch + lane % 4 * 8;
  const DirectEpilogue epilogue(op, tile, tile.column + Warp::first_column() + x);

  // This loop stays rolled to keep the code small.
#pragma unroll 1
  for (int mma_m = 0, row = tile.row + Warp::first_row(); mma_m < Warp::kMmasM && row < tile.row_end;
       ++mma_m, row += 16) {
#pragma unroll
    for (int i = 0; i < Warp::kMmasM; ++i) {
      if (i != mma_m) continue;
#pragma unroll
      for (int j = 0; j < 2 * Warp::kMmasN; ++j) {
        const float* pair = acc.regs[i][j / 2] + j % 2 * 2;
        ptx::st_shared(to + j % 2 * 8 * kPitch + j / 2 * 32, pair[0], pair[1]);
      }
    }
    __syncwarp();
    float values[16 / kRowStep][4];
#pragma unroll
    for (int i = 0; i < 16 / kRowStep; ++i) {
      const float4 four = ptx::ld_shared<float4>(buffer + (y + i * kRowStep) * kPitch + 4 * x);
      memcpy(values[i], &four, sizeof four);
    }
    epilogue.run(values, row + y, kRowStep);
    __syncwarp();
  }
}

}  // namespace mixprec::cuda::gemm::sm80
