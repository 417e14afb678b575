// D = A * B^T for 16-bit activations A [M, K] and quantised weights B [N, K], with the bits of the plain GEMM on
// dequantised weights. Each CTA streams 64 rows of weights once, for up to 64 rows of activations:
//   producers x4  Fill a ring of stages: codes by TMA or cp.async, activations by cp.async, and scales.
//   consumers x4  Widen the codes in registers, and sum all of K in order with mma.sync. 4-bit codes may get two teams.
#pragma once

#include "cuda/gemm/tile_scheduler.cuh"
#include "cuda/gemm/widening/consumer.cuh"
#include "cuda/runtime/pdl.cuh"

namespace mixprec::cuda::gemm::widening {

template <CodeType kCode, DType kType, int kTileM, int kTeams>
__global__ void __launch_bounds__((Tile{kCode, kTileM, kTeams}.threads()), kTileM < kMaxTileM && kTeams == 1 ? 2 : 1)
    widening_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Tile kTile{kCode, kTileM, kTeams};
  extern __shared__ __align__(1024) char memory[];
  const SmemAddress smem{ptx::uniform(ptx::smem_address(memory).bytes)};
  if (threadIdx.x < arguments.stages) {
    ptx::mbarrier_init(smem + kFullBarriers + 8 * threadIdx.x, kFullArrivals);
    ptx::mbarrier_init(smem + kEmptyBarriers + 8 * threadIdx.x, kConsumerWarps);
#if __CUDA_ARCH__ == 900
    if (threadIdx.x == 0 && arguments.uses_tma) ptx::prefetch_tensormap(arguments.codes);
    ptx::fence_mbarrier_init();
#endif
  }
  __syncthreads();
  pdl_wait();
  const WorkTile tile = TileScheduler(arguments.op, arguments.order).find(blockIdx.x, 0);
  if (!tile.is_valid()) return;

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp >= kTeams * kConsumerWarps) return Producer<kTile>(arguments, tile, smem).run(warp % kProducerWarps);
  if constexpr (kCode == CodeType::kE2m1 || kCode == CodeType::kE4m3)
    if (arguments.scale_type != ScaleType::kFp32) fill_scale_table<kTile, kType>(arguments, smem + kScaleTable);
  Consumer<kTile, kType> consumer(arguments, tile, smem, warp % kConsumerWarps);
  if constexpr (kTeams == 1)
    consumer.sum();
  else if (!consumer.sum_in_relay(warp / kConsumerWarps))
    return;
  consumer.store();
}

template <CodeType kCode, DType kType, int kTileM = kMinTileM, int kTeams = 1>
void launch_tile(const Arguments& arguments, Tile tile, const Context& context, Stream stream) {
  if constexpr (kTileM < kMaxTileM && kTeams == 1)
    if (tile.m > kTileM) return launch_tile<kCode, kType, 2 * kTileM>(arguments, tile, context, stream);
  if constexpr (Tile{kCode, kTileM}.can_relay() && kTeams == 1)
    if (tile.teams == 2) return launch_tile<kCode, kType, kTileM, 2>(arguments, tile, context, stream);
  const auto kernel = widening_kernel<kCode, kType, kTileM, kTeams>;
  thread_local PerContext is_prepared;
  is_prepared.get(context, [&] {
    allow_smem_bytes(kernel, smem_bytes_per_cta(context.device, 1));
    return true;
  });
  launch_pdl(kernel,
             {arguments.order.cluster_tiles, tile.threads(), kFirstStage + arguments.stages * tile.stage_bytes()},
             stream, arguments);
}

template <DType kType>
void launch_kernel(const Arguments& arguments, Tile tile, const Context& context, Stream stream) {
  visit_scheme(arguments.weights.scheme,
               [&]<Scheme kScheme>() { launch_tile<kCodeOf<kScheme>, kType>(arguments, tile, context, stream); });
}

}  // namespace mixprec::cuda::gemm::widening
