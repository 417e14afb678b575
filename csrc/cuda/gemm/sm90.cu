// D = A * B^T on Hopper, for K-major A [M, K] and B [N, K].
//
// One persistent block per SM, three warpgroups:
//   producer      One thread fills a ring of stages by TMA, 128 bytes of K at a time, and runs on
//                 into the next tile during the epilogue. In a cluster of two, each block loads half
//                 of the operand that they share and multicasts it.
//   consumers x2  Each multiplies half of the tile's rows and stores them.
//
// K is summed in order whatever the tile, so results repeat bit for bit. TMA fills ragged edges with zeros.
#include <array>
#include <utility>

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/plan.hpp"
#include "cuda/gemm/sm90_mainloop.cuh"
#include "cuda/gemm/tensor_map.hpp"
#include "cuda/launch.cuh"
#include "cuda/ptx/control.cuh"

namespace mixprec::cuda {
namespace gemm {
namespace {

constexpr int kThreads = 128 * (1 + kConsumers);
// The block starts with 168 registers a thread; these add up to no more.
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

struct Arguments {
  CUtensorMap a, b, a_scales, out;
  MatmulOp op;
  TileOrder order;
  int k_stages;
  bool stores_by_tma;
};

// Calls body(row, column) for each tile of this block.
template <Kernel kKernel, class Body>
__device__ __forceinline__ void for_each_tile(const TileOrder& order, Body body) {
  const int shift = order.cluster.size() / 2;
  for (int patch = blockIdx.x >> shift; patch < order.patches(); patch += gridDim.x >> shift) {
    const TileIndex tile = order.tile(patch, blockIdx.x & shift);
    body(tile.m * kKernel.tile_m, tile.n * kKernel.tile_n);
  }
}

// Loads kRows rows of an operand, or this block's half of them for both blocks.
template <int kRows>
__device__ __forceinline__ void load_operand(SharedAddress to, const CUtensorMap& map, int k, int row,
                                             bool shared_by_two, SharedAddress full) {
  const int half = blockIdx.x % 2 * (kRows / 2);
  if (shared_by_two)
    ptx::tma_load_multicast(to + half * kStageRowBytes, map, k, row + half, full, 0b11);
  else
    ptx::tma_load(to, map, k, row, full);
}

template <Kernel kKernel>
__device__ __forceinline__ void produce(const Arguments& arguments, SharedLayout<kKernel> shared) {
  const Cluster cluster = arguments.order.cluster;
  const Operand& b = arguments.op.b;
  RingPosition<kKernel.stages()> ring;
  for_each_tile<kKernel>(arguments.order, [&](int row, int column) {
    // B has one scale a stage, too little for TMA. A tile outside the output borrows the last row's.
    const float* b_scale = b.scales + lesser<int>(column, arguments.op.n - 1) / kKernel.tile_n * b.scale_row_stride;
#pragma unroll 1
    for (int k = 0; k < arguments.k_stages; ++k, ring.advance(), b_scale += b.scale_k_stride) {
      const SharedAddress full = shared.full(ring.stage);
      ptx::mbarrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
      // A block expects what it receives, whoever sends it.
      ptx::mbarrier_arrive_expect_tx(full, shared.kOperandBytes + kKernel.a_scale_bytes());
      load_operand<kKernel.tile_m>(shared.a(ring.stage), arguments.a, k * kKernel.stage_k(), row, cluster.n > 1, full);
      load_operand<kKernel.tile_n>(shared.b(ring.stage), arguments.b, k * kKernel.stage_k(), column, cluster.m > 1,
                                   full);
      if constexpr (kKernel.block_scaled()) {
        ptx::tma_load(shared.a_scales(ring.stage), arguments.a_scales, row, k, full);
        ptx::cp_async_4(shared.b_scale(ring.stage), b_scale);
        ptx::cp_async_mbarrier_arrive_noinc(full);
      }
    }
  });
  // One more lap: the other block's consumers must be done with these barriers before they go away.
  for (int i = 0; i < kKernel.stages(); ++i, ring.advance())
    ptx::mbarrier_wait(shared.empty(ring.stage), ring.parity ^ 1);
}

template <Kernel kKernel>
__device__ __forceinline__ void consume(const Arguments& arguments, SharedLayout<kKernel> shared, int consumer) {
  constexpr bool kScalesAtEnd = size_of(kKernel.a) == 1 && !kKernel.block_scaled();
  const MatmulOp& op = arguments.op;
  const int first_row = consumer * kKernel.slabs() * kSlabRows;
  Multiplier<kKernel> multiplier(shared, arguments.order.cluster, first_row);
  Epilogue<kKernel> epilogue(op, arguments.stores_by_tma ? &arguments.out : nullptr, shared.store_buffers(consumer),
                             consumer);
  float scale = 1;
  if constexpr (kScalesAtEnd)
    scale = combine_scales(op.a.scales ? *op.a.scales : 1.0f, op.b.scales ? *op.b.scales : 1.0f);

  for_each_tile<kKernel>(arguments.order, [&](int row, int column) {
    Totals<kKernel> totals;
    multiplier.multiply(totals, arguments.k_stages);
#pragma unroll
    for (int slab = 0; slab < kKernel.slabs(); ++slab) {
      const auto value = [&](int i) { return kScalesAtEnd ? apply_scale(totals[slab][i], scale) : totals[slab][i]; };
      epilogue.store_slab(value, row + first_row + slab * kSlabRows, column);
    }
  });
  epilogue.drain();
}

template <int kIndex>
__global__ void __launch_bounds__(kThreads, 1) sm90_gemm_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Kernel kKernel = kKernels[kIndex];
  extern __shared__ __align__(1024) char memory[];
  const SharedLayout<kKernel> shared{{ptx::uniform(ptx::shared_address(memory).bytes)}};
  const int warp = ptx::uniform(threadIdx.x / 32);

  if (warp == 0 && ptx::elect_sync()) {
    ptx::prefetch_tensormap(arguments.a);
    ptx::prefetch_tensormap(arguments.b);
    if (kKernel.block_scaled()) ptx::prefetch_tensormap(arguments.a_scales);
    if (arguments.stores_by_tma) ptx::prefetch_tensormap(arguments.out);
    shared.init_barriers(arguments.order.cluster);
  }
  __syncwarp();
  ptx::barrier_cluster_sync();
  ptx::griddepcontrol_wait();
  ptx::griddepcontrol_launch_dependents();

  if (warp < 4) {
    ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp == 0 && ptx::elect_sync()) produce(arguments, shared);
  } else {
    ptx::setmaxnreg_inc<kConsumerRegisters>();
    consume(arguments, shared, warp / 4 - 1);
  }
}

Arguments make_arguments(const MatmulOp& op, const Kernel& kernel, const TileOrder& order) {
  const auto map_operand = [&](const Operand& operand, int64_t rows, int box_rows) {
    return make_tensor_map({operand.data, size_of(operand.type), rows, op.k, operand.row_stride_bytes}, box_rows,
                           kernel.stage_k(), Swizzle::k128Bytes);
  };
  Arguments arguments{};
  arguments.op = op;
  arguments.order = order;
  arguments.k_stages = ceil_div(op.k, kernel.stage_k());
  arguments.stores_by_tma = can_store_by_tma(op);
  arguments.a = map_operand(op.a, op.m, kernel.tile_m / order.cluster.n);
  arguments.b = map_operand(op.b, op.n, kernel.tile_n / order.cluster.m);
  if (kernel.block_scaled())
    arguments.a_scales = make_tensor_map({op.a.scales, 4, arguments.k_stages, op.m, 4 * op.a.scale_k_stride}, 1,
                                         kernel.tile_m, Swizzle::kNone);
  if (const int bytes = size_of(op.out_type); arguments.stores_by_tma)
    arguments.out = make_tensor_map({op.out, bytes, op.m, op.n, op.out_row_stride_bytes}, kSlabRows, 128 / bytes,
                                    Swizzle::k128Bytes);
  return arguments;
}

template <int... kIndex>
constexpr auto list_entries(std::integer_sequence<int, kIndex...>) {
  return std::array{sm90_gemm_kernel<kIndex>...};
}

void launch_sm90(const MatmulOp& op, const Plan& plan, Stream stream) {
  static constexpr auto kEntries = list_entries(std::make_integer_sequence<int, kKernelCount>());
  const Kernel& kernel = kKernels[plan.kernel];
  const auto entry = kEntries[plan.kernel];
  const int cluster_size = plan.order.cluster.size();
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeClusterDimension},
                                      {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {unsigned(cluster_size), 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = 1;

  // A cluster lives in one group of SMs, and a group may have an odd number: ask how many fit.
  static PerDevice resident_clusters[kKernelCount][2];
  const int resident = resident_clusters[plan.kernel][cluster_size - 1].get(stream.device, [&] {
    allow_shared_bytes(entry, kernel.shared_bytes());
    int clusters = device_info(stream.device).sms / cluster_size;
    if (cluster_size == 1) return clusters;
    const LaunchShape shape{clusters * cluster_size, kThreads, kernel.shared_bytes(), attributes, 1};
    const cudaLaunchConfig_t config = shape.on(stream);
    check(cudaOccupancyMaxActiveClusters(&clusters, entry, &config), "sizing a grid");
    return clusters;
  });
  launch(entry, {lesser(resident, plan.order.patches()) * cluster_size, kThreads, kernel.shared_bytes(), attributes, 2},
         stream, make_arguments(op, kernel, plan.order));
}

}  // namespace
}  // namespace gemm

void matmul(const MatmulOp& op, Stream stream) {
  gemm::launch_sm90(op, gemm::choose_plan(op, device_info(stream.device).sms), stream);
}

}  // namespace mixprec::cuda
