// D = A * B^T on Hopper. One persistent block per SM:
//
//   producers   A warpgroup in which one thread fills a ring of stages by TMA, 128 bytes of K at a time, and runs on
//               into the next tile during the epilogue. In a cluster of two, each block loads half of the operand
//               that they share and multicasts it. The other warps find tiles, and fetch scales and the bias.
//   consumers   One or two warpgroups that multiply and store. Two either share a tile's rows or, as two teams,
//               take alternate tiles.
//
// K is summed in order whatever the tile, so results repeat bit for bit. TMA fills ragged edges with zeros.
#include "cuda/gemm/launchers.hpp"
#include "cuda/gemm/sm90/epilogue.cuh"
#include "cuda/gemm/sm90/producers.cuh"
#include "cuda/gemm/tensor_map.hpp"
#include "cuda/ptx/cluster.cuh"
#include "cuda/runtime/launch.cuh"

namespace mixprec::cuda::gemm {
namespace sm90 {
namespace {

// A block of three warpgroups starts with 168 registers a thread; these add up to no more.
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

__device__ __forceinline__ Ring after(Ring ring, unsigned count) {
  ring.skip(count);
  return ring;
}

template <Kernel kKernel>
__device__ __forceinline__ void consume(const Arguments& arguments, SharedLayout<kKernel> shared, int warp) {
  const int consumer = warp / 4;
  const int team = kKernel.teams > 1 ? consumer : 0;
  const int first_row = kKernel.split_m > 1 ? consumer * kKernel.slabs() * kSlabRows : 0;
  const Multiplier<kKernel> multiplier(arguments, shared, first_row);
  const Epilogue<kKernel> epilogue(arguments, shared, warp, first_row);
  StageReader stages(shared.stage_ring(arguments), arguments.order.cluster);
  const auto pass_turn = [&] {
    if constexpr (kKernel.teams > 1) team ? shared.turn().release(0) : shared.turn().publish(0);
  };
  // Outside the loop: a chain overwrites them unread, and registers that are never set would be live everywhere.
  Totals<kKernel> totals = {};

  // The places in the small rings follow from the count of tiles, which saves registers.
  for (unsigned count = 0;; ++count) {
    auto mailbox = after(shared.mailbox(), count);
    auto turn = after(shared.turn(), count / kKernel.teams);
    auto vectors = after(shared.vector_slot(team), count / kKernel.teams);
    const int slot = mailbox.acquire(), depth = ptx::uniform(shared.read_depth(slot));
    if (depth < 0) break;
    if (count % kKernel.teams != team) {
      mailbox.release(slot);
      stages.skip(arguments.k_stages(depth) + arguments.addend_stages, arguments.by_stages);
      continue;
    }
    if constexpr (kKernel.teams > 1) team ? turn.acquire() : turn.reserve();
    multiplier.multiply(totals, stages, arguments.k_stages(depth), [&] {
      if (!arguments.addend_stages) pass_turn();
    });
    if (arguments.has_vectors) {
      vectors.acquire();
      if (depth) epilogue.scale_and_add_bias(totals, team);
      vectors.release(0);
    }
    if (arguments.addend_stages) {
      epilogue.add_addend(totals, stages);
      pass_turn();
    }
    const Tile tile = shared.read_tile(slot);
    mailbox.release(slot);
    epilogue.store(totals, tile);
  }
  epilogue.drain();
}

template <int kIndex>
__global__ void __launch_bounds__(kKernels[kIndex].threads(), 1)
    sm90_gemm_kernel(const __grid_constant__ Arguments arguments) {
  constexpr Kernel kKernel = kKernels[kIndex];
  extern __shared__ __align__(1024) char memory[];
  const SharedLayout<kKernel> shared{{ptx::uniform(ptx::smem_address(memory).bytes)}};
  const int warp = ptx::uniform(threadIdx.x / 32);

  if (warp == 0 && ptx::elect_sync()) {
    ptx::prefetch_tensormap(arguments.a);
    ptx::prefetch_tensormap(arguments.b);
    if (arguments.stores_by_tma) ptx::prefetch_tensormap(arguments.out);
    if (arguments.addend_stages) ptx::prefetch_tensormap(arguments.c);
  }
  if (warp == 1 && ptx::elect_sync()) shared.init_barriers(arguments);
  __syncwarp();
  ptx::barrier_cluster_sync_relaxed();
  if (warp != 1) ptx::griddepcontrol_wait();

  if (warp >= 4) {
    if constexpr (kKernel.consumers() > 1) ptx::setmaxnreg_inc<kConsumerRegisters>();
    return consume(arguments, shared, warp - 4);
  }
  if constexpr (kKernel.consumers() > 1) ptx::setmaxnreg_dec<kProducerRegisters>();
  if (warp == 0) {
    if (ptx::elect_sync()) {
      load_stages(arguments, shared);
      ptx::griddepcontrol_launch_dependents();  // Any sooner, and the next kernel would idle on SMs that others could
                                                // use.
    }
  } else if (warp == 1) {
    schedule(arguments, shared);
  } else if (warp == 2) {
    if (arguments.has_vectors) load_vectors(arguments, shared);
  } else if constexpr (kKernel.scales_along_k()) {
    load_stage_scales(arguments, shared);
  }
}

Arguments make_arguments(const MatmulOp& op, const Plan& plan, int device) {
  const Kernel& kernel = kKernels[plan.kernel];
  const TileOrder& order = plan.order;
  Arguments arguments{};
  arguments.op = op;
  arguments.order = order;
  arguments.stages = plan.stages;
  arguments.by_stages = plan.stages;
  arguments.instruction = instruction_of(op);
  arguments.a_transposed = kInstructions[arguments.instruction].a_transposed;
  arguments.b_transposed = kInstructions[arguments.instruction].b_transposed;
  arguments.stores_by_tma = can_store_by_tma(op);
  arguments.has_vectors = op.scales_at_end() || op.bias.data;
  arguments.stage_shift = std::countr_zero(128u / size_of(op.a.values.type));
  arguments.stages_promoted = min<int64_t>(op.promote_every / kScaleBlockK, INT32_MAX);

  // A short A leaves the rest of its stage as it was: those rows of the product are never stored.
  const bool whole = arguments.a_transposed || order.cluster.n > 1;
  const int a_rows = whole ? kernel.tile_m : min<int64_t>(kernel.tile_m, round_up(op.m, 8));
  arguments.stage_bytes = (a_rows + kernel.tile_n) * 128;
  const auto map_operand = [&](const Matrices& values, int64_t rows, int box_rows, int sharers) {
    if (values.has_contiguous_rows()) return make_tensor_map(device, op, values, {rows, op.k}, box_rows / sharers, 128);
    return make_tensor_map(device, op, values, {rows, op.k}, 64 / sharers, min(128, 2 * box_rows));
  };
  arguments.a = map_operand(op.a.values, op.m, a_rows, order.cluster.n);
  arguments.b = map_operand(op.b.values, op.n, kernel.tile_n, order.cluster.m);

  const int box_bytes = output_box_bytes(kernel, op.out.type);
  if (arguments.stores_by_tma) arguments.out = make_tensor_map(device, op, op.out, {op.m, op.n}, kSlabRows, box_bytes);
  if (op.c.data) {
    arguments.c = make_tensor_map(device, op, op.c, {op.m, op.n}, kernel.tile_m, box_bytes);
    arguments.addend_boxes = addend_boxes(kernel, op.out.type);
    arguments.addend_stages = boxes_across(kernel, op.out.type) / arguments.addend_boxes;
  }
  arguments.store_buffers =
      kernel.slabs() * boxes_across(kernel, op.out.type) - waiting_boxes(kernel, op.out.type, plan.stages);
  return arguments;
}

void launch_kernel(void (*entry)(Arguments), const MatmulOp& op, Plan plan, const Context& context, Stream stream) {
  const Kernel& kernel = kKernels[plan.kernel];
  const int cluster_size = plan.order.cluster.size();
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeClusterDimension},
                                      {cudaLaunchAttributeProgrammaticStreamSerialization}};
  attributes[0].val.clusterDim = {unsigned(cluster_size), 1, 1};
  attributes[1].val.programmaticStreamSerializationAllowed = 1;

  // A cluster lives in one group of SMs, and a group may have an odd number: ask how many fit. In a small
  // partition of a GPU none may, and the blocks then work alone.
  thread_local PerContext resident_clusters[kKernelCount][2];
  const int resident = resident_clusters[plan.kernel][cluster_size - 1].get(context, [&] {
    allow_smem_bytes(entry, kernel.shared_bytes());
    int clusters = context.sms / cluster_size;
    if (cluster_size == 1) return clusters;
    const LaunchShape shape{clusters * cluster_size, kernel.threads(), kernel.shared_bytes(), attributes, 1};
    const cudaLaunchConfig_t config = shape.on(stream);
    check(cudaOccupancyMaxActiveClusters(&clusters, entry, &config), "sizing a grid");
    return clusters;
  });
  if (resident == 0) {
    plan.order = make_order(op, kernel.tile_m, kernel.tile_n, {}, context.sms);
    return launch_kernel(entry, op, plan, context, stream);
  }
  const int blocks = min(resident, plan.order.patches) * cluster_size;
  const Arguments arguments = make_arguments(op, plan, stream.device);
  // A plan that is forced to few stages leaves room for the next kernel's block beside this one.
  const int bytes = kernel.unswizzled_bytes() + plan.stages * kernel.operand_bytes() +
                    kernel.consumers() * arguments.store_buffers * kBoxBytes;
  const unsigned alone = cluster_size == 1;
  launch(entry, {blocks, kernel.threads(), bytes, attributes + alone, 2 - alone}, stream, arguments);
}

template <int kIndex>
struct Entry {
  static void launch(const MatmulOp& op, const Plan& plan, const Context& context, Stream stream) {
    launch_kernel(sm90_gemm_kernel<kIndex>, op, plan, context, stream);
  }
};

}  // namespace
}  // namespace sm90

template <>
Launcher find_launcher<Family::kSm90, MIXPREC_SHARD>(int kernel) {
  return launcher_in_shard<Family::kSm90, sm90::Entry>(kernel);
}

}  // namespace mixprec::cuda::gemm
