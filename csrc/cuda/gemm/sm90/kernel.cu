// D = A * B^T on Hopper. The kernel is persistent and warp-specialised, with one CTA on each SM:
//
//   producer    One warpgroup. One of its threads fills a pipeline of stages by TMA, 128 bytes of K at a time, and
//               runs ahead into the next tile during the epilogue. In a cluster of two, each CTA loads half of the
//               operand that both need and multicasts it. The other three warps schedule tiles, load block scales,
//               and load the epilogue's constant scales and bias.
//   consumers   One or two warpgroups that run the mainloop and the epilogue. Two consumers are either cooperative
//               (each takes half of a tile's rows) or ping-pong (they take alternate tiles, and one runs its
//               epilogue while the other runs its mainloop).
//
// K is summed in the same order whatever the tile size, so results repeat bit for bit. TMA zero-fills ragged edges.
#include <random>

#include "cuda/gemm/launchers.hpp"
#include "cuda/gemm/sm90/epilogue.cuh"
#include "cuda/gemm/sm90/producers.cuh"
#include "cuda/gemm/tensor_map.hpp"
#include "cuda/ptx/cluster.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda::gemm {
namespace sm90 {
namespace {

// A CTA of three warpgroups starts with 168 registers for each thread. One producer and two consumers must together ask
// for no more than 3 * 168.
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

__device__ __forceinline__ Pipeline after(Pipeline pipeline, unsigned count) {
  pipeline.skip(count);
  return pipeline;
}

template <Config kConfig>
__device__ __forceinline__ void consume(const Arguments& arguments, SmemLayout<kConfig> smem, int warp) {
  const int consumer = warp / 4;
  const int ping_pong_id = kConfig.ping_pong ? consumer : 0;
  const int first_row = kConfig.atoms_m > 1 ? consumer * kConfig.subtiles() * kSubtileRows : 0;
  const Mainloop<kConfig> mainloop(arguments, smem, first_row);
  const Handoff<kConfig> handoff(arguments);
  TileStore<kConfig> tile_store(arguments, smem, warp, first_row);
  StageConsumer stages(smem.stage_pipeline(arguments), arguments.order.cluster);
  // The accumulators are initialised once, outside the loop. The first wgmma overwrites them without reading them, but
  // ptxas would treat registers that are never initialised as live throughout the kernel.
  Accumulators<kConfig> acc = {};

  // The position in each small pipeline is recomputed from the tile count, because keeping it would cost registers.
  for (unsigned count = 0;; ++count) {
    auto tile_queue = after(smem.tile_queue(), count);
    auto order_barrier = after(smem.order_barrier(), count / kConfig.tiles_in_flight());
    auto vectors = after(smem.vector_slot(ping_pong_id), count / kConfig.tiles_in_flight());
    const int slot = tile_queue.consumer_wait();
    const KRange range = smem.read_range(slot);
    if (range.size < 0) break;
    const int k_stages = arguments.k_stages(range.size), c_stages = arguments.c_stages_after(range);
    if (count % kConfig.tiles_in_flight() != ping_pong_id) {
      tile_queue.consumer_release(slot);
      stages.skip(k_stages + c_stages, arguments.stages_divmod);
      continue;
    }
    const bool resumes = kConfig.can_balance() && arguments.resumes(range);
    resumes ? handoff.resume(acc) : mainloop.clear(acc);
    if constexpr (kConfig.ping_pong) ping_pong_id ? order_barrier.consumer_wait() : order_barrier.producer_acquire();
    if (kConfig.atoms_m == 1 || smem.has_rows_from(slot, first_row)) {
      mainloop.run(
          acc, stages, k_stages, resumes, [&](int k) { tile_store.continue_deferred(k); },
          [&] {
            if (!c_stages) smem.signal_order_barrier(ping_pong_id);
          });
    } else {
      // This consumer has nothing to store, so it leaves the tensor cores to the other one.
#pragma unroll 1
      for (int k = 0; k < k_stages; ++k) stages.consumer_release(stages.consumer_wait());
    }
    tile_store.finish_deferred();
    // The range is read again, because keeping it through the mainloop would cost registers.
    const KRange finished = smem.read_range(slot);
    if (kConfig.can_balance() && arguments.suspends(finished)) {
      handoff.suspend(acc);
      tile_store.defer_nothing();
      tile_queue.consumer_release(slot);
      if (arguments.has_vectors) vectors.consumer_release(vectors.consumer_wait());
    } else {
      run_epilogue(EpilogueFragment<kConfig>{arguments, smem, tile_store, acc, stages, vectors, slot, finished.size,
                                             first_row, ping_pong_id});
    }
  }
  tile_store.finish_deferred();
  tile_store.drain();
}

template <int kIndex>
__global__ void __launch_bounds__(kConfigs[kIndex].threads(), 1)
    sm90_gemm_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Config kConfig = kConfigs[kIndex];
  extern __shared__ __align__(1024) char memory[];
  const SmemLayout<kConfig> smem{{ptx::uniform(ptx::smem_address(memory).bytes)}};
  const int warp = ptx::uniform(threadIdx.x / 32);

  if (warp == 0 && ptx::elect_sync()) {
    ptx::prefetch_tensormap(arguments.a);
    ptx::prefetch_tensormap(arguments.b);
    if (arguments.stores_by_tma) ptx::prefetch_tensormap(arguments.out);
    if (arguments.c_stages) ptx::prefetch_tensormap(arguments.c);
  }
  if (warp == 1) smem.init_barriers(arguments);
  __syncwarp();
  ptx::barrier_cluster_sync_relaxed();
  if (warp != 1) ptx::griddepcontrol_wait();

  if (warp >= 4) {
    if constexpr (kConfig.consumers() > 1) ptx::setmaxnreg_inc<kConsumerRegisters>();
    return consume(arguments, smem, warp - 4);
  }
  if constexpr (kConfig.consumers() > 1) ptx::setmaxnreg_dec<kProducerRegisters>();
  if (warp == 0) {
    if (ptx::elect_sync()) {
      load_stages(arguments, smem);
      // The next kernel is released only now. Any sooner, its CTAs would wait on SMs that other streams could use.
      ptx::griddepcontrol_launch_dependents();
    }
  } else if (warp == 1) {
    schedule(arguments, smem);
  } else if (warp == 2) {
    if (arguments.has_vectors) load_vectors(arguments, smem);
  } else if constexpr (kConfig.scales_along_k()) {
    load_stage_scales(arguments, smem);
  }
}

// TMA writes zeros only past the end of a map's axis, and a group of K must end in zeros too. So an MN-major operand
// whose groups are not padded gets a second axis along K: its matrix number `end` is the k columns before column `end`.
// A group is then the last columns of one matrix. No address before the operand's first column is ever read.
Matrices slid(Matrices values, int64_t k) {
  values.data -= k * values.column_stride;
  values.batch_strides[kPlaceAxis] = values.column_stride;
  return values;
}

Arguments make_arguments(const Config& config, const MatmulOp& op, const Plan& plan, int device) {
  const RasterOrder& order = plan.order;
  Arguments arguments{};
  arguments.op = op;
  arguments.order = order;
  arguments.stages = plan.stages;
  arguments.stages_divmod = plan.stages;
  arguments.instruction = instruction_of(op);
  arguments.a_transposed = kInstructions[arguments.instruction].a_transposed;
  arguments.b_transposed = kInstructions[arguments.instruction].b_transposed;
  arguments.stores_by_tma = can_store_by_tma(op);
  arguments.has_vectors = op.scales_at_end() || op.bias.data;
  arguments.stage_shift = std::countr_zero(128u / size_of(op.a.values.type));
  arguments.stages_per_promotion = min<int64_t>(op.promote_every / kScaleBlockK, INT32_MAX);
  arguments.slides_maps = op.k_groups.count && !op.k_groups.is_padded;
  if (arguments.slides_maps)
    for (Operand* operand : {&arguments.op.a, &arguments.op.b}) operand->values = slid(operand->values, op.k);

  // If A has fewer rows than the tile, TMA loads only those rows. The rest of the stage keeps stale data, which is
  // harmless because those rows of the output are never stored.
  const bool whole = arguments.a_transposed || order.cluster.n > 1;
  const int a_rows = whole ? config.tile_m : min<int64_t>(config.tile_m, round_up(op.m, 8));
  arguments.stage_bytes = (a_rows + config.tile_n) * 128;
  // A few rows are bound by DRAM, and gain 2% on an H100 from fetching 256 bytes at a time. Larger products lose 1%.
  const int fetch_bytes = op.m <= 128 ? 256 : 128;
  const auto map_operand = [&](const Matrices& values, int64_t rows, int box_rows, int multicast_ctas) {
    if (values.has_contiguous_rows())
      return make_tensor_map(device, op, values, {rows, op.k}, box_rows / multicast_ctas, 128, fetch_bytes);
    return make_tensor_map(device, op, values, {rows, op.k}, 64 / multicast_ctas, min(128, 2 * box_rows), fetch_bytes);
  };
  arguments.a = map_operand(arguments.op.a.values, op.m, a_rows, order.cluster.n);
  arguments.b = map_operand(arguments.op.b.values, op.n, config.tile_n, order.cluster.m);

  const int box_bytes = output_box_bytes(config, op.out.type);
  if (arguments.stores_by_tma)
    arguments.out = make_tensor_map(device, op, op.out, {op.m, op.n}, kSubtileRows, box_bytes);
  if (op.c.data) {
    arguments.c = make_tensor_map(device, op, op.c, {op.m, op.n}, config.tile_m, box_bytes);
    arguments.c_boxes = c_boxes(config, op.out.type);
    arguments.c_stages = boxes_n(config, op.out.type) / arguments.c_boxes;
  }
  arguments.store_buffers =
      config.subtiles() * boxes_n(config, op.out.type) - waiting_boxes(config, op.out.type, plan.stages);
  arguments.releases_early = config.releases_early(plan.stages);
  arguments.wave = BalancedWave::none(order.cluster_tiles);
  return arguments;
}

// The workspace is not cleared. A flag holds this launch's token by chance once in 2^64 launches.
void balance(Arguments& arguments, const Config& config, int ctas, const Workspace& workspace) {
  const RasterOrder& order = arguments.order;
  const int64_t tile_stages = ceil_div(arguments.op.k, 1 << arguments.stage_shift);
  arguments.wave = BalancedWave::of(order.cluster_tiles, ctas / order.cluster.size(), tile_stages);
  if (!arguments.wave.tile_stages) return;
  const int64_t accumulator_bytes = int64_t(ctas) * config.tile_m * config.tile_n * sizeof(float);
  char* const memory = workspace(accumulator_bytes + ctas * sizeof(uint64_t));
  arguments.suspended = reinterpret_cast<float4*>(memory);
  arguments.flags = reinterpret_cast<uint64_t*>(memory + accumulator_bytes);
  thread_local std::mt19937_64 tokens(std::random_device{}());
  arguments.token = tokens() | 1;
}

// `entry` is the kernel for kConfigs[index].
void launch_kernel(void (*entry)(Arguments), int index, const MatmulOp& op, Plan plan, const Context& context,
                   Stream stream, const Workspace& workspace) {
  const Config& config = kConfigs[index];
  const int cluster_size = plan.order.cluster.size();
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeClusterDimension},
                                      {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {unsigned(cluster_size), 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = 1;

  // A cluster must fit in one GPC, and a GPC may have an odd number of SMs, so the driver is asked how many clusters
  // fit. In a small partition of a GPU the answer can be zero, and the kernel then runs without clusters.
  thread_local PerContext resident_clusters[std::size(kConfigs)][2];
  const int resident = resident_clusters[index][cluster_size - 1].get(context, [&] {
    allow_smem_bytes(entry, config.smem_bytes());
    int clusters = context.sms / cluster_size;
    if (cluster_size == 1) return clusters;
    const LaunchShape shape{clusters * cluster_size, config.threads(), config.smem_bytes(), attributes, 1};
    const cudaLaunchConfig_t launch_config = shape.on(stream);
    check(cudaOccupancyMaxActiveClusters(&clusters, entry, &launch_config), "sizing a grid");
    return clusters;
  });
  if (resident == 0) {
    plan.order = make_order(op, config.tile_m, config.tile_n, {}, context.sms);
    return launch_kernel(entry, index, op, plan, context, stream, workspace);
  }
  const int ctas = min(resident, plan.order.cluster_tiles) * cluster_size;
  Arguments arguments = make_arguments(config, op, plan, stream.device);
  if (plan.balanced) balance(arguments, config, ctas, workspace);
  // Only the stages in use are allocated, so a plan with few stages leaves room on the SM for the next kernel's CTA.
  const int bytes = config.unswizzled_bytes() + plan.stages * config.operand_bytes() +
                    config.consumers() * arguments.store_buffers * kBoxBytes;
  const unsigned skipped = cluster_size == 1;  // Without a cluster, the first attribute is left out.
  launch(entry, {ctas, config.threads(), bytes, attributes + skipped, 2 - skipped}, stream, arguments);
}

template <int kIndex>
struct Entry {
  static void launch(const MatmulOp& op, const Plan& plan, const Context& context, Stream stream,
                     const Workspace& workspace) {
    launch_kernel(sm90_gemm_kernel<kIndex>, kIndex, op, plan, context, stream, workspace);
  }
};

}  // namespace
}  // namespace sm90

template <>
Launcher find_launcher<sm90::Config, MIXPREC_SHARD>(int index) {
  return launcher_in_shard<sm90::Entry, std::size(sm90::kConfigs)>(index);
}

}  // namespace mixprec::cuda::gemm
