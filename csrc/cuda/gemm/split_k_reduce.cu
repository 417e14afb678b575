// The second kernel of split-K. Each thread adds four columns of every split's result and runs the epilogue on them.
// The splits are added in K order, without atomics, so results repeat bit for bit.
#include "cuda/gemm/direct_epilogue.cuh"
#include "cuda/gemm/launchers.hpp"
#include "cuda/gemm/tile_scheduler.cuh"
#include "cuda/ptx/control.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/pdl.cuh"

namespace mixprec::cuda::gemm {
namespace {

constexpr int kRows = 4, kColumns = 128;  // A CTA's tile. Each warp takes one row.

__global__ void __launch_bounds__(32 * kRows)
    split_k_reduce_kernel(const __grid_constant__ MatmulOp op, const __grid_constant__ RasterOrder order, int splits) {
  pdl_wait();
  const WorkTile tile = TileScheduler(op, order).find(blockIdx.x, 0);
  const int row = tile.row + threadIdx.x / 32, column = tile.column + threadIdx.x % 32 * 4;
  if (!tile.is_valid() || row >= tile.row_end || column >= op.n) return;

  const char* from = op.partials.address(tile.batch_coord, row, column);
  float acc[1][4];
  const auto add = [&](int split, auto combine) {
    const auto terms = Vec<DType::kFp32, 4>::load(from + split * op.partials.batch_strides[kSplitAxis], 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[0][i] = combine(acc[0][i], terms[i]);
  };
  add(0, [](float, float first) { return first; });
#pragma unroll 4
  for (int split = 1; split < splits; ++split) add(split, promote<float>);
  DirectEpilogue(op, tile, column).run(acc, row, 0);
}

}  // namespace

void split_k_reduce(const MatmulOp& op, Stream stream) {
  const DeviceInfo& device = device_info(stream.device);
  const RasterOrder order = make_order(op, kRows, kColumns, {}, device.sms);
  launch_pdl(split_k_reduce_kernel, {order.cluster_tiles, 32 * kRows}, stream, op, order,
             ceil_div(op.k, op.k_per_split));
}

}  // namespace mixprec::cuda::gemm
