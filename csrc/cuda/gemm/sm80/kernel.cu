// D = A * B^T with mma.sync, for every GPU but Hopper. Each CTA computes one tile: all its warps fill a multistage
// pipeline by cp.async, read fragments by ldmatrix, and then run the epilogue.
#include "cuda/gemm/direct_epilogue.cuh"
#include "cuda/gemm/launchers.hpp"
#include "cuda/gemm/sm80/mainloop.cuh"
#include "cuda/gemm/tile_scheduler.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda::gemm {
namespace sm80 {
namespace {

#ifdef MIXPREC_HAS_FP8_CONVERSIONS
constexpr bool kHasFp8Mma = true;
#else
constexpr bool kHasFp8Mma = false;
#endif

struct Arguments {
  MatmulOp op;
  RasterOrder order;
  int instruction;
};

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

template <int kIndex>
__global__ void __launch_bounds__(kConfigs[kIndex].threads())
    sm80_gemm_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Config kConfig = kConfigs[kIndex];
  static_assert(kConfig.smem_bytes() <= kMaxA100SmemBytes);
  extern __shared__ __align__(128) char memory[];
  const SmemAddress smem = ptx::smem_address(memory);
  const WorkTile tile = TileScheduler(arguments.op, arguments.order).find(blockIdx.x, 0);
  if (!tile.is_valid()) return;

  WarpTile<kConfig> acc;
  visit_instruction<kConfig, kHasFp8Mma>(arguments.instruction, [&]<Instruction kInstruction>() {
    Mainloop<kConfig, kInstruction>(arguments.op, tile, smem).run(acc);
  });
  __syncthreads();
  store(arguments.op, tile, acc, smem);
}

template <int kIndex>
struct Entry {
  static void launch(const MatmulOp& op, const Plan& plan, const Context& context, Stream stream, const Workspace&) {
    constexpr Config kConfig = kConfigs[kIndex];
    thread_local PerContext smem_bytes;
    const int bytes = smem_bytes.get(context, [&] {
      allow_smem_bytes(sm80_gemm_kernel<kIndex>, kConfig.smem_bytes());
      return kConfig.smem_bytes();
    });
    cuda::launch(sm80_gemm_kernel<kIndex>, {plan.order.cluster_tiles, kConfig.threads(), bytes}, stream,
                 Arguments{op, plan.order, instruction_of(op)});
  }
};

}  // namespace
}  // namespace sm80

template <>
Launcher find_launcher<sm80::Config, MIXPREC_SHARD>(int index) {
  return launcher_in_shard<sm80::Entry, std::size(sm80::kConfigs)>(index);
}

}  // namespace mixprec::cuda::gemm
