// D = A * B^T with mma.sync, for every GPU but Hopper. Each CTA computes one tile: all its warps fill a multistage
// pipeline by cp.async, read fragments by ldmatrix, and then run the epilogue.
#include "cuda/gemm/launchers.hpp"
#include "cuda/gemm/sm80/epilogue.cuh"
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
