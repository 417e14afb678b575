// An implicit GEMM on Hopper's mainloop. Its warps have the roles of the dense kernel's, in cuda/gemm/sm90/kernel.cu.
//
// The 64 rows of a wgmma are one patch: a box of output pixels that is a power of two wide, high and images deep. For
// each tap, TMA loads that box of the input, shifted by the tap, and writes zeros for whatever lies in the padding or
// past the last channel. The results leave through the same box of the output, which TMA clips.
#include <algorithm>

#include "cuda/conv/conv.hpp"
#include "cuda/gemm/families.hpp"
#include "cuda/gemm/plan_cache.hpp"
#include "cuda/gemm/sm90/epilogue.cuh"
#include "cuda/gemm/sm90/producers.cuh"
#include "cuda/gemm/tensor_map_description.hpp"
#include "cuda/ptx/cluster.cuh"
#include "cuda/runtime/context.hpp"

namespace mixprec::cuda::conv {
namespace {

using namespace gemm;
using namespace gemm::sm90;

// The dense kernels whose tiles are used here, so that the dense cost model can choose among them.
constexpr int dense_index(int tile_m, int tile_n, bool ping_pong = false, AccumMode mode = AccumMode::kChained) {
  for (int index = 0;; ++index)
    if (const Config& config = kConfigs[index]; config.accum_mode == mode && config.tile_m == tile_m &&
                                                config.tile_n == tile_n && config.ping_pong == ping_pong)
      return index;
}
constexpr int kTiles[] = {dense_index(128, 256), dense_index(128, 128, kPingPong), dense_index(128, 64),
                          dense_index(64, 64), dense_index(128, 128, !kPingPong, AccumMode::kTf32x3)};

// One producer and two consumers share 3 * 168 registers.
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

struct KMajorInstructions {
  Config config;

  constexpr bool has_mainloop_for(Instruction instruction, bool) const {
    return config.has_mainloop_for(instruction, false) && !instruction.a_transposed && !instruction.b_transposed;
  }
};

struct Patches {
  int width, height, images;
  FastDivmod across, down;
  int64_t count;

  // The coordinate in the output of the patch that holds one row of the GEMM. Patches past the last lie outside.
  __device__ __forceinline__ ptx::TmaCoord corner(const WorkTile& tile, int row) const {
    int patch = unsigned(tile.row + row) / kSubtileRows;
    const int x = across.divmod(patch) * width, y = down.divmod(patch) * height;
    return {tile.column, x, {y, patch * images, tile.batch_coord.index[kGroupAxis]}};
  }
};

// The shape that covers the output with the fewest patches. Among those it is the squarest, whose taps overlap most.
Patches patches_of(const Windows& windows) {
  Patches best{.count = INT64_MAX};
  for (int images = 1; images <= kSubtileRows; images *= 2)
    for (int height = 1; images * height <= kSubtileRows; height *= 2) {
      const int width = kSubtileRows / images / height;
      const int64_t across = ceil_div(windows.x.outputs, width), down = ceil_div(windows.y.outputs, height);
      const int64_t count = across * down * ceil_div(windows.images, images);
      if (count < best.count || (count == best.count && min(width, height) > min(best.width, best.height)))
        best = {width, height, images, across, down, count};
    }
  return best;
}

// In `op`, M counts the rows of whole patches, and K counts whole stages for each tap.
struct ConvArguments : Arguments {
  Patches patches;
  WindowAxis y, x;
  int channels;
};

// The TMA thread.
template <Config kConfig>
__device__ __forceinline__ void load_windows(const ConvArguments& arguments, SmemLayout<kConfig> smem) {
  constexpr int kPatches = kConfig.tile_m / kSubtileRows;
  const bool multicasts = arguments.order.cluster.m > 1;
  auto pipeline = smem.stage_pipeline(arguments);
  for_each_tile<false>(smem, [&](const WorkTile& tile) {
    ptx::TmaCoord corners[kPatches];
#pragma unroll
    for (int i = 0; i < kPatches; ++i) corners[i] = arguments.patches.corner(tile, i * kSubtileRows);
    int tap_y = 0, tap_x = 0, channel = 0;
#pragma unroll 1
    do {
      const int stage = pipeline.producer_acquire();
      ptx::mbarrier_arrive_expect_tx(pipeline.full(stage), kConfig.operand_bytes());
#pragma unroll
      for (int i = 0; i < kPatches; ++i) {
        ptx::TmaCoord from = at(corners[i], channel, arguments.x.position(corners[i].y, tap_x));
        from.outer[0] = arguments.y.position(from.outer[0], tap_y);
        ptx::tma_load(smem.a(stage) + i * kBoxBytes, arguments.a, from, pipeline.full(stage));
      }
      const ptx::TmaCoord filters{0, 0, {tap_x, tap_y, tile.batch_coord.index[kGroupAxis]}};
      load_operand<kConfig.tile_n>(smem.b(stage), arguments.b, filters, tile.column, channel, false, multicasts,
                                   pipeline.full(stage));
      if ((channel += 1 << arguments.stage_shift) >= arguments.channels) channel = 0, ++tap_x;
      if (tap_x == arguments.x.taps) tap_x = 0, ++tap_y;
    } while (tap_y < arguments.y.taps);
  });
  // The other CTA's consumers arrive on this CTA's barriers, so this CTA must not exit before they have done so.
#pragma unroll 1
  for (int i = 0; multicasts && i < arguments.stages; ++i) pipeline.producer_acquire();
}

// One consumer thread's share of one tile, as run_epilogue's Fragment. A convolution has no scales and no C.
template <Config kConfig>
struct PatchFragment {
  static constexpr int kBuffers = kConfig.store_buffers;

  const ConvArguments& arguments;
  SmemLayout<kConfig> smem;
  Accumulators<kConfig>& acc;
  Pipeline& vectors;
  int queue_slot, warp, first_row, ping_pong_id;

  template <class Steps>
  __device__ __forceinline__ void with_vectors(Steps steps) {
    if (!arguments.has_vectors) return;
    vectors.consumer_wait();
    steps(*this);
    vectors.consumer_release(0);
  }

  template <class Steps>
  __device__ __forceinline__ void with_output(Steps steps) {
    steps(*this);
  }

  __device__ __forceinline__ void apply_scales(auto) const {}
  __device__ __forceinline__ void apply_c(auto) const {}

  template <class Op>
  __device__ __forceinline__ void apply_bias(Op apply) const {
    const SmemAddress bias =
        smem.vectors(ping_pong_id) + 4 * (kConfig.tile_m + kConfig.tile_n + ConsumerThread().column());
#pragma unroll
    for (int i = 0; i < kConfig.tile_n / 2; i += 4) {
      const float2 pair = ptx::ld_shared<float2>(bias + 8 * i);
#pragma unroll
      for (int j = 0; j < 4 * kConfig.subtiles(); ++j)
        acc[j / 4][i + j % 4] = apply(acc[j / 4][i + j % 4], j % 2 ? pair.y : pair.x);
    }
  }

  __device__ __forceinline__ void store() const {
    const WorkTile tile = smem.read_tile(queue_slot);
    smem.tile_queue().consumer_release(queue_slot);
    if (is_store_thread(warp)) ptx::bulk_wait_group_read<0>();
    synchronize();
    visit_wide(arguments.op.out.type, [&]<DType kOut>() { store_boxes<OutputBoxes<kConfig, kOut>>(tile); });
  }

  __device__ __forceinline__ static bool is_store_thread(int warp) { return warp % 4 == 0 && ptx::elect_sync(); }
  __device__ __forceinline__ void synchronize() const { ptx::bar_sync(1 + warp / 4, 128); }

  // The barrier after each box signals both that the box is written and that the next box's buffer is free again.
  template <class Boxes>
  __device__ __forceinline__ void store_boxes(const WorkTile& tile) const {
    const Boxes boxes;
    ptx::TmaCoord corner;
#pragma unroll
    for (int box = 0; box < Boxes::kCount; ++box) {
      const SmemAddress buffer = smem.store_buffers(arguments, warp / 4) + box % kBuffers * kBoxBytes;
      boxes.write(buffer, acc, box);
      ptx::fence_proxy_async();
      if (box % Boxes::kBoxesN == 0)
        corner = arguments.patches.corner(tile, first_row + box / Boxes::kBoxesN * kSubtileRows);
      if (box + 1 >= kBuffers && box + 1 < Boxes::kCount && is_store_thread(warp))
        ptx::bulk_wait_group_read<kBuffers - 2>();
      synchronize();
      if (is_store_thread(warp)) {
        ptx::tma_store(arguments.out, corner, buffer);
        ptx::bulk_commit_group();
      }
      corner.x += Boxes::kColumns;
    }
  }
};

template <Config kConfig>
__device__ __forceinline__ void consume(const ConvArguments& arguments, SmemLayout<kConfig> smem, int warp) {
  const int ping_pong_id = kConfig.ping_pong ? warp / 4 : 0;
  const int first_row = kConfig.atoms_m > 1 ? warp / 4 * kConfig.subtiles() * kSubtileRows : 0;
  const int k_stages = arguments.k_stages(arguments.op.k);
  const Mainloop<kConfig> mainloop(arguments, smem, first_row);
  StageConsumer stages(smem.stage_pipeline(arguments), arguments.order.cluster);
  Pipeline tile_queue = smem.tile_queue(), order_barrier = smem.order_barrier();
  Pipeline vectors = smem.vector_slot(ping_pong_id);
  Accumulators<kConfig> acc = {};

  for (unsigned count = 0;; ++count) {
    const int slot = tile_queue.consumer_wait();
    if (smem.read_range(slot).size < 0) break;
    if (count % kConfig.tiles_in_flight() != ping_pong_id) {
      tile_queue.consumer_release(slot);
      stages.skip(k_stages, arguments.stages_divmod);
      continue;
    }
    mainloop.clear(acc);
    if constexpr (kConfig.ping_pong) ping_pong_id ? order_barrier.consumer_wait() : order_barrier.producer_acquire();
    // Each branch knows its instruction, so the compiler drops the mainloops of all the others.
    visit_instruction<KMajorInstructions{kConfig}, false>(arguments.instruction, [&]<Instruction>() {
      mainloop.run(acc, stages, k_stages, false, [](int) {}, [&] { smem.signal_order_barrier(ping_pong_id); });
    });
    run_epilogue(PatchFragment<kConfig>{arguments, smem, acc, vectors, slot, warp, first_row, ping_pong_id});
  }
  // The CTA must not exit while TMA is still reading its store buffers.
  if (PatchFragment<kConfig>::is_store_thread(warp)) ptx::bulk_wait_group_read<0>();
}

template <int kIndex>
__global__ void __launch_bounds__(kConfigs[kIndex].threads(), 1)
    tma_conv_kernel(const __grid_constant__ ConvArguments arguments) {
  constexpr Config kConfig = kConfigs[kIndex];
  extern __shared__ __align__(1024) char memory[];
  const SmemLayout<kConfig> smem{{ptx::uniform(ptx::smem_address(memory).bytes)}};
  const int warp = ptx::uniform(threadIdx.x / 32);

  if (warp == 0 && ptx::elect_sync()) {
    ptx::prefetch_tensormap(arguments.a);
    ptx::prefetch_tensormap(arguments.b);
    ptx::prefetch_tensormap(arguments.out);
  }
  if (warp == 1) smem.init_barriers(arguments);
  __syncwarp();
  ptx::barrier_cluster_sync_relaxed();
  ptx::griddepcontrol_wait();

  if (warp >= 4) {
    if constexpr (kConfig.consumers() > 1) ptx::setmaxnreg_inc<kConsumerRegisters>();
    return consume(arguments, smem, warp - 4);
  }
  if constexpr (kConfig.consumers() > 1) ptx::setmaxnreg_dec<kProducerRegisters>();
  if (warp == 0 && ptx::elect_sync()) {
    load_windows(arguments, smem);
    ptx::griddepcontrol_launch_dependents();
  } else if (warp == 1) {
    schedule(arguments, smem);
  } else if (warp == 2 && arguments.has_vectors) {
    load_vectors(arguments, smem);
  }
}

struct Images {
  char* data;
  DType type;
  int channels, width, height;
  PixelStrides strides;
};

// A map of (channel, column, row, image, group), whose box is one patch. A load takes every stride-th pixel.
CUtensorMap map_patches(int device, const Images& of, const Windows& windows, const Patches& patches, int stride_x,
                        int stride_y) {
  const int64_t group_bytes = int64_t(of.channels) * size_of(of.type);
  return tensor_map_of(
      {.data = of.data,
       .sizes = {of.channels, of.width, of.height, windows.images, windows.groups},
       .strides = {of.strides.column, of.strides.row, of.strides.image, group_bytes},
       .box_bytes = 128,
       .box = {int16_t(patches.width * stride_x), int16_t(patches.height * stride_y), int16_t(patches.images)},
       .steps = {int16_t(stride_x), int16_t(stride_y)},
       .fetch_bytes = 128,
       .type = of.type,
       .device = device});
}

// A map of (channel, filter, filter column, filter row, group).
CUtensorMap map_filters(int device, const ConvOp& conv, int box_rows) {
  const Windows& windows = conv.windows;
  const Matrices& filters = conv.product.b.values;
  const int64_t tap_bytes = int64_t(windows.channels) * windows.item_bytes;
  return tensor_map_of(
      {.data = filters.data,
       .sizes = {windows.channels, conv.product.n, windows.x.taps, windows.y.taps, windows.groups},
       .strides = {filters.row_stride, tap_bytes, windows.x.taps * tap_bytes, filters.batch_strides[kGroupAxis]},
       .box_bytes = 128,
       .box = {int16_t(box_rows), 1, 1},
       .fetch_bytes = 128,
       .type = filters.type,
       .device = device});
}

ConvArguments make_arguments(const Config& config, const ConvOp& conv, const MatmulOp& op, const Patches& patches,
                             const RasterOrder& order, int device) {
  const Windows& windows = conv.windows;
  const WindowAxis &y = windows.y, &x = windows.x;
  ConvArguments arguments{{}, patches, y, x, windows.channels};
  const Images input{
      const_cast<char*>(windows.data), op.a.values.type, windows.channels, x.length, y.length, windows.strides};
  const Images output{op.out.data, op.out.type, int(op.n), x.outputs, y.outputs, conv.out_strides};
  arguments.a = map_patches(device, input, windows, patches, x.stride, y.stride);
  arguments.b = map_filters(device, conv, config.tile_n / order.cluster.m);
  arguments.out = map_patches(device, output, windows, patches, 1, 1);
  arguments.op = op;
  arguments.order = order;
  arguments.instruction = instruction_of(op);
  arguments.stages = config.stages;
  arguments.stages_divmod = config.stages;
  arguments.has_vectors = op.bias.data;
  arguments.stage_shift = std::countr_zero(128u / windows.item_bytes);
  arguments.store_buffers = config.store_buffers;
  arguments.releases_early = config.releases_early(config.stages);
  arguments.wave = BalancedWave::none(order.cluster_tiles);
  return arguments;
}

// Returns false if the GPU has no room for a cluster, as a small partition of one may not.
template <int kIndex>
bool launch_tile(const ConvOp& conv, const MatmulOp& op, const Patches& patches, const RasterOrder& order,
                 const Context& context, Stream stream) {
  constexpr Config kConfig = kConfigs[kIndex];
  const int cluster_size = order.cluster.size();
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {unsigned(cluster_size), 1, 1};
  LaunchShape shape{context.sms / cluster_size * cluster_size, kConfig.threads(), kConfig.smem_bytes(), attributes,
                    cluster_size > 1 ? 2u : 1u};
  thread_local PerContext resident_clusters[2];
  const int resident = resident_clusters[cluster_size - 1].get(context, [&] {
    allow_smem_bytes(tma_conv_kernel<kIndex>, kConfig.smem_bytes());
    int clusters = context.sms;
    const cudaLaunchConfig_t config =
        LaunchShape{shape.ctas, shape.threads, shape.smem_bytes, attributes + 1, 1}.on(stream);
    if (cluster_size > 1)
      check(cudaOccupancyMaxActiveClusters(&clusters, tma_conv_kernel<kIndex>, &config), "sizing a grid");
    return clusters;
  });
  if (resident == 0) return false;
  shape.ctas = min(resident, order.cluster_tiles) * cluster_size;
  launch(tma_conv_kernel<kIndex>, shape, stream, make_arguments(kConfig, conv, op, patches, order, stream.device));
  return true;
}

}  // namespace

void multiply_by_tma(const ConvOp& conv, Stream stream) {
  const Windows& windows = conv.windows;
  const Context context = context_of(stream);
  const Patches patches = patches_of(windows);
  MatmulOp op = conv.product;
  op.m = patches.count * kSubtileRows;
  op.k = int64_t(windows.y.taps) * windows.x.taps * round_up(windows.channels, 128 / windows.item_bytes);

  const Problem problem = problem_of(op, {kHopper.code, context.sms});
  int first_kernel = 0;
  Families::visit(kHopper, [&]<class>(int first) { first_kernel = first; });
  std::vector<Plan> plans;
  for (const int index : kTiles)
    for (const Cluster cluster : {Cluster{1, 1}, Cluster{2, 1}})
      if (const auto plan = plan_of(problem, {first_kernel + index, cluster})) plans.push_back(*plan);
  if (is_choice_forced()) plans = {choose_plan(op, problem.gpu)};
  std::ranges::sort(plans, {}, &Plan::clocks);

  for (const Plan& plan : plans) {
    const auto launches = [&]<size_t... kTile>(std::index_sequence<kTile...>) {
      return ((plan.order.cluster.n == 1 && plan.kernel == first_kernel + kTiles[kTile] &&
               launch_tile<kTiles[kTile]>(conv, op, patches, plan.order, context, stream)) ||
              ...);
    };
    if (launches(std::make_index_sequence<std::size(kTiles)>())) return;
  }
  throw std::logic_error("no convolution kernel fits this GPU");
}

}  // namespace mixprec::cuda::conv
