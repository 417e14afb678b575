#include <numeric>

#include "cuda/rowwise/plan.cuh"
#include "cuda/runtime/context.hpp"
#include "cuda/runtime/memo.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kReservedBytes = 3 << 10;  // Of a block's shared memory: the system's, and the team's.
// What a thread should take of a staged row, to pay for its setting out and its reductions. Rows too short for that
// are held instead, by threads that stay for many.
constexpr int kThreadBytes = 256, kShortestStaged = 384;
constexpr int kSmallestSlice = 16 << 10;
constexpr int kMostLaneChunks = 49;  // Eight warps of such rows fit an H100's SM.
constexpr int kMostHeldBlocks = 8;
constexpr int kCooperativeBlocksPerSm = 2;

// What each of so many blocks on an SM may have.
int shared_bytes_among(const DeviceInfo& info, int blocks) {
  return info.shared_bytes_per_sm / blocks - kReservedBytes;
}

struct KernelInContext {
  RowKernel kernel;
  Context context;
};

// Sets the kernel's attributes, and returns the most blocks that a cluster can have.
int prepare_kernel(const KernelInContext& of) {
  const ContextGuard guard(of.context);
  const DeviceInfo& info = device_info(of.context.device);
  allow_smem_bytes(of.kernel, shared_bytes_among(info, 1));
  if (info.capability != 90) return 1;  // Later GPUs run sm_89's code, which has no clusters.
  check(cudaFuncSetAttribute(of.kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "sizing a cluster");
  const cudaLaunchConfig_t config =
      LaunchShape{kMostClusterBlocks, 32 * kMostRowWarps, shared_bytes_among(info, 1)}.on({of.context.device});
  int blocks;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, of.kernel, &config), "sizing a cluster");
  return std::bit_floor(unsigned(max(1, min(blocks, kMostClusterBlocks))));
}

int largest_cluster(RowKernel kernel, const Context& context) {
  thread_local Memo<KernelInContext, int, 1024> known;
  return known.get({kernel, context}, prepare_kernel);
}

struct Residents {
  RowKernel kernel;
  Context context;
  int64_t threads;
  int shared_bytes, cluster_blocks;
};

// The clusters that fit the context's SMs or, without clusters, the blocks that fit one SM.
int count_residents(const Residents& of) {
  const ContextGuard guard(of.context);
  int count;
  if (of.cluster_blocks) {
    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {unsigned(of.cluster_blocks), 1, 1};
    const cudaLaunchConfig_t config =
        LaunchShape{of.cluster_blocks, int(of.threads), of.shared_bytes, &attribute, 1}.on({of.context.device});
    check(cudaOccupancyMaxActiveClusters(&count, of.kernel, &config), "sizing a grid");
  } else {
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, of.kernel, of.threads, of.shared_bytes),
          "sizing a grid");
  }
  return count;
}

class Planner {
 public:
  Planner(const RowwiseOp& op, const Context& context)
      : op_(op),
        context_(context),
        info_(device_info(context.device)),
        storage_(storage_of({op.x, op.dy, op.out})),
        length_(chunk_length(storage_)),
        reads_dy_(op.function == RowFunction::kSoftmaxBackward || op.function == RowFunction::kLogSoftmaxBackward ||
                  op.function == RowFunction::kNormBackward),
        chunk_bytes_(length_ * (size_of(op.x.type) + reads_dy_ * size_of(op.dy.type))) {}

  RowLaunch plan() {
    choose_kernel();
    RowPlan& plan = launch_.plan;
    // Whole cache lines for a long row, unless threads must keep their columns from row to row.
    plan.shift_mask = (!keeps_columns() && op_.columns >= 2048 ? 64 : length_) - 1;
    plan.blocks = plan.windows = 1;
    if (launch_.kind == RowKind::kByLane)
      shape_lane_team();
    else
      launch_.kind == RowKind::kHeld ? shape_held_team() : shape_staged_team();

    plan.teams = op_.rows;
    if (keeps_columns() && (plan.blocks == 1 || plan.clustered)) {
      const int64_t period =
          std::lcm(is_norm() ? op_.norm.groups : 1, length_ / std::gcd<int64_t>(op_.columns, length_));
      plan.teams = min(op_.rows, max(period, resident_teams() / period * period));
      plan.teams = min(plan.teams, round_up(ceil_div(op_.rows, ceil_div(op_.rows, plan.teams)), period));
    }
    plan.turns = ceil_div(op_.rows, plan.teams);
    plan.turn_elements = plan.teams * op_.columns;

    if (is_norm()) {
      const int part = plan.steps * plan.lanes() * length_;
      plan.slots = ceil_div(op_.norm.spatial, part) + 1;
      plan.group_channels = op_.group_channels();
      plan.by_spatial = op_.norm.spatial, plan.by_part = part, plan.by_groups = op_.norm.groups;
    }
    return launch_;
  }

 private:
  bool is_norm() const { return op_.function == RowFunction::kNorm || op_.function == RowFunction::kNormBackward; }
  bool keeps_columns() const { return launch_.kind == RowKind::kHeld || launch_.kind == RowKind::kStagedByColumn; }

  int held_stages() const {
    return cuda::held_stages(storage_, 1 + reads_dy_, op_.function == RowFunction::kNormBackward);
  }

  // An SM with little shared memory has room for the ring of fewer warps.
  int most_held_threads() const {
    const int warp_bytes = 32 * held_stages() * kHeldColumns / length_ * chunk_bytes_;
    return 32 * min(kMostRowWarps, shared_bytes_among(1) / warp_bytes);
  }

  // The most that a row can touch, if parts start at multiples of `alignment`.
  int64_t chunks(int alignment) const {
    return ceil_div(op_.columns + alignment - std::gcd<int64_t>(op_.columns, alignment), length_);
  }

  int shared_bytes_among(int blocks) const { return cuda::shared_bytes_among(info_, blocks); }

  void choose_kernel() {
    if (!is_norm()) {
      launch_.kind = op_.columns < kShortestStaged ? RowKind::kHeld : RowKind::kStaged;
      const bool suits_lane =
          launch_.kind == RowKind::kHeld && chunks(length_) > 1 && chunks(length_) <= kMostLaneChunks;
      if (op_.function == RowFunction::kCrossEntropy && suits_lane) launch_.kind = RowKind::kByLane;
      return take(softmax_kernel(op_.function, launch_.kind, storage_));
    }
    const auto take_norm = [&](RowKind kind) {
      launch_.kind = kind;
      take(reads_dy_ ? norm_backward_kernel(kind, storage_) : norm_kernel(kind, storage_));
    };
    const int64_t held_blocks = ceil_div(chunks(length_) * length_, most_held_threads() * kHeldColumns);
    if (op_.norm.spatial >= (held_blocks == 1 ? 512 : 64)) return take_norm(RowKind::kStagedByChannel);
    take_norm(RowKind::kHeld);
    if (held_blocks > min(largest_cluster_, kMostHeldBlocks)) take_norm(RowKind::kStagedByColumn);
  }

  void take(RowKernel kernel) {
    launch_.kernel = kernel;
    largest_cluster_ = largest_cluster(kernel, context_);
  }

  // Small teams go several to a block.
  void set_warps(int warps) {
    RowPlan& plan = launch_.plan;
    plan.warps = warps;
    plan.block_teams = warps == 1 && plan.blocks == 1 ? 128 >> plan.lane_bits : 1;
    plan.by_blocks = plan.blocks;
  }

  void shape_held_team() {
    RowPlan& plan = launch_.plan;
    const int row_chunks = chunks(length_), threads = ceil_div(row_chunks, kHeldColumns / length_);
    plan.lane_bits = min(5, ceil_log2(max(threads, min(row_chunks, 4))));
    plan.blocks = 1 << ceil_log2(ceil_div(threads, most_held_threads()));
    plan.clustered = plan.blocks > 1;
    set_warps(ceil_div(threads, 32 * plan.blocks));
    plan.steps = ceil_div(row_chunks, plan.lanes() * plan.warps * plan.blocks);
    launch_.shared_bytes = held_stages() * plan.steps * plan.threads() * chunk_bytes_;
  }

  void shape_lane_team() {
    RowPlan& plan = launch_.plan;
    shape_held_team();
    plan.strands = plan.lanes(), plan.lane_bits = 0;
    plan.steps = chunks(length_), plan.inverse_pitch = ceil_div(1 << 20, plan.pitch());
    plan.block_teams = 32 * min(4, kMostLaneChunks / plan.pitch());
    launch_.shared_bytes = plan.threads() * plan.pitch() * chunk_bytes_;
  }

  void shape_staged_team() {
    RowPlan& plan = launch_.plan;
    const int64_t row_chunks = chunks(plan.shift_mask + 1), row_bytes = row_chunks * chunk_bytes_;
    const auto leaves_sms_idle = [&] {
      return op_.rows * plan.blocks < context_.sms && row_bytes > 2 * kSmallestSlice * int64_t(plan.blocks);
    };
    // With three blocks on an SM, the loads of some hide the arithmetic of others.
    const int comfortable = shared_bytes_among(3);
    while (plan.blocks < largest_cluster_ && (row_bytes > int64_t(comfortable) * plan.blocks || leaves_sms_idle()))
      plan.blocks *= 2;
    plan.clustered = plan.blocks > 1;

    int room = shared_bytes_among(1), most_warps = kMostRowWarps / 2;
    if (leaves_sms_idle()) {
      // Blocks that meet in global memory must all be resident: two to an SM, of at most half the largest size.
      plan.blocks = min(kCooperativeBlocksPerSm * context_.sms / op_.rows, row_bytes / kSmallestSlice);
      plan.clustered = false;
      room = shared_bytes_among(kCooperativeBlocksPerSm);
    } else if (row_bytes > 2 * int64_t(room) * plan.blocks) {
      room = comfortable;  // Little of such a row stays on chip in any case.
    } else if (row_bytes > int64_t(comfortable) * plan.blocks) {
      most_warps = kMostRowWarps;
    }

    // A small array is done sooner by more threads.
    const int64_t plenty = op_.rows * row_chunks / (context_.sms * 32 * kMostRowWarps);
    const int wanted_steps = min<int64_t>(max<int64_t>(plenty, 2), kThreadBytes / chunk_bytes_);
    const int64_t threads = ceil_div(row_chunks, plan.blocks * wanted_steps);
    plan.lane_bits = min(5, ceil_log2(max(threads, min<int64_t>(row_chunks, 4))));
    if (launch_.kind == RowKind::kStagedByChannel) plan.lane_bits = 5;  // Lanes of a warp keep step over the channels.
    set_warps(min<int64_t>(ceil_div(threads, 32), most_warps));
    const int64_t steps = ceil_div(row_chunks, plan.lanes() * plan.warps * plan.blocks);
    plan.windows = ceil_div(steps, room / (plan.threads() * chunk_bytes_));
    plan.steps = ceil_div(steps, plan.windows);
    launch_.shared_bytes = plan.steps * plan.threads() * chunk_bytes_;
  }

  int64_t resident_teams() const {
    const RowPlan& plan = launch_.plan;
    thread_local Memo<Residents, int, 1024> known;
    const int count =
        known.get({launch_.kernel, context_, plan.threads(), launch_.shared_bytes, plan.clustered ? plan.blocks : 0},
                  count_residents);
    return plan.clustered ? count : int64_t(count) * context_.sms * plan.block_teams;
  }

  const RowwiseOp& op_;
  const Context context_;
  const DeviceInfo& info_;
  const DType storage_;
  const int length_;
  const bool reads_dy_;
  const int chunk_bytes_;
  int largest_cluster_ = 1;
  RowLaunch launch_{};
};

// Whether all the blocks that wait for each other can be resident together.
bool fits(const RowLaunch& launch, const Context& context) {
  const RowPlan& plan = launch.plan;
  const int most_blocks = largest_cluster(launch.kernel, context);
  if (plan.blocks == 1) return true;
  return plan.clustered ? plan.blocks <= most_blocks : plan.grid() <= kCooperativeBlocksPerSm * context.sms;
}

}  // namespace

LaunchShape RowLaunch::shape(cudaLaunchAttribute& attribute) const {
  if (plan.clustered) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {unsigned(plan.blocks), 1, 1};
  } else {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  return {plan.grid(), plan.threads(), shared_bytes, &attribute, plan.blocks > 1};
}

// A plan fixes the order of the sums, so a part of the GPU follows the plan of the whole wherever it can.
RowLaunch plan_rows(const RowwiseOp& op, Stream stream) {
  const Context context = context_of(stream);
  if (is_partition(context)) {
    const RowLaunch whole = Planner(op, primary_context(stream.device)).plan();
    if (fits(whole, context)) return whole;
  }
  return Planner(op, context).plan();
}

}  // namespace mixprec::cuda
