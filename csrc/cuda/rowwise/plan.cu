// The heuristics of the row kernel: they choose a RowKind and fill in a RowPlan (plan.cuh). This is host code.
#include <numeric>

#include "cuda/arch.hpp"
#include "cuda/rowwise/plan.cuh"
#include "cuda/runtime/context.hpp"
#include "cuda/runtime/memo.hpp"

namespace mixprec::cuda {
namespace {

constexpr int kReservedBytes = 3 << 10;  // The smem that a CTA needs for the driver and for RowGroup::SharedStorage.
// A thread of an SmemRow should take kThreadBytes of its row, to pay for its setup and its reductions. Rows shorter
// than kMinSmemRowColumns use RegisterRow instead, whose threads are persistent and take many rows.
constexpr int kThreadBytes = 256, kMinSmemRowColumns = 384;
constexpr int kMinBytesPerCta = 16 << 10;
constexpr int kMaxThreadRowVecs = 49;  // Eight warps of such rows fit an H100's SM.
constexpr int kMaxRegisterRowCtas = 8;
constexpr int kCooperativeCtasPerSm = 2;

// The dynamic smem that each CTA may have, if `ctas` of them share an SM.
int smem_bytes_among(const DeviceInfo& info, int ctas) { return info.shared_bytes_per_sm / ctas - kReservedBytes; }

struct KernelInContext {
  RowKernel kernel;
  Context context;
};

// Sets the kernel's attributes, and returns the most CTAs that a cluster can have.
int prepare_kernel(const KernelInContext& of) {
  const ContextGuard guard(of.context);
  const DeviceInfo& info = device_info(of.context.device);
  allow_smem_bytes(of.kernel, smem_bytes_among(info, 1));
  if (!arch_of(info.capability).has_clusters) return 1;
  check(cudaFuncSetAttribute(of.kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1), "sizing a cluster");
  const cudaLaunchConfig_t config =
      LaunchShape{kMaxClusterCtas, 32 * kMaxRowWarps, smem_bytes_among(info, 1)}.on({of.context.device});
  int ctas;
  check(cudaOccupancyMaxPotentialClusterSize(&ctas, of.kernel, &config), "sizing a cluster");
  return std::bit_floor(unsigned(max(1, min(ctas, kMaxClusterCtas))));
}

int largest_cluster(RowKernel kernel, const Context& context) {
  thread_local Memo<KernelInContext, int, 1024> known;
  return known.get({kernel, context}, prepare_kernel);
}

struct OccupancyQuery {
  RowKernel kernel;
  Context context;
  int64_t threads;
  int smem_bytes, cluster_ctas;
};

// Returns how many clusters fit the context's SMs or, without clusters, how many CTAs fit one SM.
int query_occupancy(const OccupancyQuery& of) {
  const ContextGuard guard(of.context);
  int count;
  if (of.cluster_ctas) {
    cudaLaunchAttribute attribute{cudaLaunchAttributeClusterDimension};
    attribute.val.clusterDim = {unsigned(of.cluster_ctas), 1, 1};
    const cudaLaunchConfig_t config =
        LaunchShape{of.cluster_ctas, int(of.threads), of.smem_bytes, &attribute, 1}.on({of.context.device});
    check(cudaOccupancyMaxActiveClusters(&count, of.kernel, &config), "sizing a grid");
  } else {
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, of.kernel, of.threads, of.smem_bytes), "sizing a grid");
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
        length_(vec_length(storage_)),
        reads_dy_(op.function == RowFunction::kSoftmaxBackward || op.function == RowFunction::kLogSoftmaxBackward ||
                  op.function == RowFunction::kNormBackward),
        vec_bytes_(length_ * (size_of(op.x.type) + reads_dy_ * size_of(op.dy.type))) {}

  RowLaunch plan() {
    choose_kernel();
    RowPlan& plan = launch_.plan;
    // The parts of a long row start on cache lines, unless threads must keep their columns from row to row.
    plan.shift_mask = (!keeps_columns() && op_.columns >= 2048 ? 64 : length_) - 1;
    plan.ctas = plan.windows = 1;
    if (launch_.kind == RowKind::kThread)
      plan_thread_row();
    else
      launch_.kind == RowKind::kRegister ? plan_register_row() : plan_smem_row();

    plan.row_groups = op_.rows;
    if (keeps_columns() && (plan.ctas == 1 || plan.clustered)) {
      const int64_t period =
          std::lcm(is_norm() ? op_.norm.groups : 1, length_ / std::gcd<int64_t>(op_.columns, length_));
      plan.row_groups = min(op_.rows, max(period, resident_row_groups() / period * period));
      plan.row_groups = min(plan.row_groups, round_up(ceil_div(op_.rows, ceil_div(op_.rows, plan.row_groups)), period));
    }
    plan.iters = ceil_div(op_.rows, plan.row_groups);
    plan.iter_elements = plan.row_groups * op_.columns;

    if (is_norm()) {
      const int part = plan.steps * plan.lanes() * length_;
      plan.wgrad_slots = ceil_div(op_.norm.spatial, part) + 1;
      plan.group_channels = op_.group_channels();
      plan.by_spatial = op_.norm.spatial, plan.by_part = part, plan.by_groups = op_.norm.groups;
    }
    return launch_;
  }

 private:
  bool is_norm() const { return op_.function == RowFunction::kNorm || op_.function == RowFunction::kNormBackward; }
  bool keeps_columns() const { return launch_.kind == RowKind::kRegister || launch_.kind == RowKind::kSmemByColumn; }

  int prefetch_stages() const {
    return cuda::prefetch_stages(storage_, 1 + reads_dy_, op_.function == RowFunction::kNormBackward);
  }

  // An SM with little smem has room for the prefetch stages of fewer warps.
  int max_register_row_threads() const {
    const int warp_bytes = 32 * prefetch_stages() * kRegisterColumns / length_ * vec_bytes_;
    return 32 * min(kMaxRowWarps, smem_bytes_among(1) / warp_bytes);
  }

  // The most vectors that a row can touch, if its parts start at multiples of `alignment` elements.
  int64_t vecs(int alignment) const {
    return ceil_div(op_.columns + alignment - std::gcd<int64_t>(op_.columns, alignment), length_);
  }

  int smem_bytes_among(int ctas) const { return cuda::smem_bytes_among(info_, ctas); }

  void choose_kernel() {
    if (!is_norm()) {
      launch_.kind = op_.columns < kMinSmemRowColumns ? RowKind::kRegister : RowKind::kSmem;
      const bool suits_thread =
          launch_.kind == RowKind::kRegister && vecs(length_) > 1 && vecs(length_) <= kMaxThreadRowVecs;
      if (op_.function == RowFunction::kCrossEntropy && suits_thread) launch_.kind = RowKind::kThread;
      return take(softmax_kernel(op_.function, launch_.kind, storage_));
    }
    const auto take_norm = [&](RowKind kind) {
      launch_.kind = kind;
      take(reads_dy_ ? norm_backward_kernel(kind, storage_) : norm_kernel(kind, storage_));
    };
    const int64_t register_ctas = ceil_div(vecs(length_) * length_, max_register_row_threads() * kRegisterColumns);
    if (op_.norm.spatial >= (register_ctas == 1 ? 512 : 64)) return take_norm(RowKind::kSmemByChannel);
    take_norm(RowKind::kRegister);
    if (register_ctas > min(largest_cluster_, kMaxRegisterRowCtas)) take_norm(RowKind::kSmemByColumn);
  }

  void take(RowKernel kernel) {
    launch_.kernel = kernel;
    largest_cluster_ = largest_cluster(kernel, context_);
  }

  // Row groups of at most one warp share a CTA.
  void set_warps(int warps) {
    RowPlan& plan = launch_.plan;
    plan.warps = warps;
    plan.row_groups_per_cta = warps == 1 && plan.ctas == 1 ? 128 >> plan.lane_bits : 1;
    plan.by_ctas = plan.ctas;
  }

  void plan_register_row() {
    RowPlan& plan = launch_.plan;
    const int row_vecs = vecs(length_), threads = ceil_div(row_vecs, kRegisterColumns / length_);
    plan.lane_bits = min(5, ceil_log2(max(threads, min(row_vecs, 4))));
    plan.ctas = 1 << ceil_log2(ceil_div(threads, max_register_row_threads()));
    plan.clustered = plan.ctas > 1;
    set_warps(ceil_div(threads, 32 * plan.ctas));
    plan.steps = ceil_div(row_vecs, plan.lanes() * plan.warps * plan.ctas);
    launch_.smem_bytes = prefetch_stages() * plan.steps * plan.threads() * vec_bytes_;
  }

  void plan_thread_row() {
    RowPlan& plan = launch_.plan;
    plan_register_row();
    plan.virtual_lanes = plan.lanes(), plan.lane_bits = 0;
    plan.steps = vecs(length_), plan.inverse_pitch = ceil_div(1 << 20, plan.pitch());
    plan.row_groups_per_cta = 32 * min(4, kMaxThreadRowVecs / plan.pitch());
    launch_.smem_bytes = plan.threads() * plan.pitch() * vec_bytes_;
  }

  void plan_smem_row() {
    RowPlan& plan = launch_.plan;
    const int64_t row_vecs = vecs(plan.shift_mask + 1), row_bytes = row_vecs * vec_bytes_;
    const auto leaves_sms_idle = [&] {
      return op_.rows * plan.ctas < context_.sms && row_bytes > 2 * kMinBytesPerCta * int64_t(plan.ctas);
    };
    // With three CTAs on an SM, the loads of some hide the arithmetic of others.
    const int target_bytes = smem_bytes_among(3);
    while (plan.ctas < largest_cluster_ && (row_bytes > int64_t(target_bytes) * plan.ctas || leaves_sms_idle()))
      plan.ctas *= 2;
    plan.clustered = plan.ctas > 1;

    int room = smem_bytes_among(1), max_warps = kMaxRowWarps / 2;
    if (leaves_sms_idle()) {
      // CTAs that reduce through global memory must all be resident, so there are two per SM, each of at most half the
      // largest size.
      plan.ctas = min(kCooperativeCtasPerSm * context_.sms / op_.rows, row_bytes / kMinBytesPerCta);
      plan.clustered = false;
      room = smem_bytes_among(kCooperativeCtasPerSm);
    } else if (row_bytes > 2 * int64_t(room) * plan.ctas) {
      room = target_bytes;  // Little of such a row stays on chip in any case.
    } else if (row_bytes > int64_t(target_bytes) * plan.ctas) {
      max_warps = kMaxRowWarps;
    }

    // A small array finishes sooner with more threads and fewer steps for each.
    const int64_t steps_to_fill_gpu = op_.rows * row_vecs / (context_.sms * 32 * kMaxRowWarps);
    const int wanted_steps = min<int64_t>(max<int64_t>(steps_to_fill_gpu, 2), kThreadBytes / vec_bytes_);
    const int64_t threads = ceil_div(row_vecs, plan.ctas * wanted_steps);
    plan.lane_bits = min(5, ceil_log2(max(threads, min<int64_t>(row_vecs, 4))));
    if (launch_.kind == RowKind::kSmemByChannel) plan.lane_bits = 5;  // A whole warp loops over the channels together.
    set_warps(min<int64_t>(ceil_div(threads, 32), max_warps));
    const int64_t steps = ceil_div(row_vecs, plan.lanes() * plan.warps * plan.ctas);
    plan.windows = ceil_div(steps, room / (plan.threads() * vec_bytes_));
    plan.steps = ceil_div(steps, plan.windows);
    launch_.smem_bytes = plan.steps * plan.threads() * vec_bytes_;
  }

  int64_t resident_row_groups() const {
    const RowPlan& plan = launch_.plan;
    thread_local Memo<OccupancyQuery, int, 1024> known;
    const int count =
        known.get({launch_.kernel, context_, plan.threads(), launch_.smem_bytes, plan.clustered ? plan.ctas : 0},
                  query_occupancy);
    return plan.clustered ? count : int64_t(count) * context_.sms * plan.row_groups_per_cta;
  }

  const RowwiseOp& op_;
  const Context context_;
  const DeviceInfo& info_;
  const DType storage_;
  const int length_;
  const bool reads_dy_;
  const int vec_bytes_;
  int largest_cluster_ = 1;
  RowLaunch launch_{};
};

// Whether all the CTAs that wait for each other can be resident together.
bool fits(const RowLaunch& launch, const Context& context) {
  const RowPlan& plan = launch.plan;
  const int max_ctas = largest_cluster(launch.kernel, context);
  if (plan.ctas == 1) return true;
  return plan.clustered ? plan.ctas <= max_ctas : plan.grid() <= kCooperativeCtasPerSm * context.sms;
}

}  // namespace

LaunchShape RowLaunch::shape(cudaLaunchAttribute& attribute) const {
  if (plan.clustered) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {unsigned(plan.ctas), 1, 1};
  } else {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  return {plan.grid(), plan.threads(), smem_bytes, &attribute, plan.ctas > 1};
}

// A plan fixes the order of the sums. So a green context, which has only some of the SMs, uses the whole GPU's plan
// wherever that fits, and gives the same bits.
RowLaunch plan_rows(const RowwiseOp& op, Stream stream) {
  const Context context = context_of(stream);
  if (is_partition(context)) {
    const RowLaunch whole = Planner(op, primary_context(stream.device)).plan();
    if (fits(whole, context)) return whole;
  }
  return Planner(op, context).plan();
}

}  // namespace mixprec::cuda
