#include "cuda/gemm/plan.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace mixprec::cuda::gemm {
namespace {

// Per clock and SM, from the data sheets of an H100, an A100 and an RTX 4090.
struct Rates {
  double tensor;  // Outputs times bytes of K.
  double l2_bytes, memory_bytes;
  int shared_capacity;
};
constexpr Rates kHopper{4096, 46, 14, 228 * 1024}, kA100{2048, 28, 12, 164 * 1024}, kOthers{1024, 16, 4, 100 * 1024};
constexpr double kSharedBytes = 128, kFetchBytes = 48;  // What one SM gets from shared memory, and from L2 at best.

// Estimates. What is not the limit still costs a little: it draws power, and never overlaps perfectly.
constexpr double kEpilogueOutputs = 16, kLoadClocks = 1500, kDrainClocks = 130, kClusterLaunchClocks = 1000;
constexpr double kHiddenWeight = 0.05;
constexpr int kStepBytes = 128;  // Of K: the unit of the model.

thread_local std::optional<Choice> forced;

bool serves(const Kernel& kernel, const MatmulOp& op, Gpu gpu, Instruction instruction) {
  if (kernel.family != gpu.family() || !kernel.runs(instruction, gpu.has_fp8())) return false;
  if (op.accumulation == Accumulation::kChained) return kernel.sums == Sums::kChained;
  // Slabs take turns in one scratch accumulator, so none can hold it past a stage.
  if (op.accumulation == Accumulation::kPromoted)
    return kernel.sums == Sums::kPromoted && (op.promote_every == kScaleDepth || kernel.slabs() < 2);
  const bool one_scale_a_tile = op.b.rows_per_scale >= op.n || op.b.rows_per_scale % kernel.tile_n == 0;
  return kernel.sums == Sums::kFullyScaled || (kernel.sums == Sums::kRowScaled && one_scale_a_tile);
}

// The rows of one matrix or, with groups, of an average one; and how many such there are.
struct Stack {
  int64_t rows, count;
};

Stack stack_of(const MatmulOp& op) {
  const int64_t groups = std::clamp<int64_t>(op.groups.count, 1, op.m);
  return {ceil_div(op.m, groups), op.matrices() * groups};
}

// One tile's kStepBytes of K, with `busy` the share of the SMs that are at work.
double step_clocks(const Kernel& kernel, Cluster cluster, int rows, const Rates& rates, double busy, int resident) {
  const bool hopper = kernel.family == Family::kSm90;
  const double tensor = double(kernel.tile_m) * kernel.tile_n * kStepBytes / rates.tensor;
  const int loaded = rows + kernel.tile_n, b_readers = hopper ? kernel.tile_m / kSlabRows : kernel.split_m;
  const double shared =
      (loaded + kernel.split_n * kernel.tile_m + b_readers * kernel.tile_n) * kStepBytes / kSharedBytes;
  const double l2 = busy * (rows / cluster.n + kernel.tile_n / cluster.m) * kStepBytes / rates.l2_bytes;
  const double latency = kLoadClocks * kStepBytes / (kernel.row_bytes * (kernel.stages - 1) * resident);
  // A consumer that promotes waits for its products, then adds.
  const double additions = kernel.sums == Sums::kFullyScaled ? 1.25 * kernel.tile_n : 0.5 * kernel.tile_n;
  const double serial = hopper && kernel.sums != Sums::kChained
                            ? tensor / kernel.split_m + kernel.slabs() * (kDrainClocks + additions)
                            : 0;
  return std::max({tensor, shared, l2, loaded * kStepBytes / kFetchBytes, latency, serial}) +
         kHiddenWeight * (l2 + serial);
}

Plan make_plan(const MatmulOp& op, int index, Cluster cluster, Gpu gpu) {
  const Kernel& kernel = kKernels[index];
  const Rates& rates = gpu.capability == 90 ? kHopper : gpu.capability == 80 ? kA100 : kOthers;
  const TileOrder order = make_order(op, kernel.tile_m, kernel.tile_n, cluster, gpu.sms);
  const Stack stack = stack_of(op);
  // Groups differ in length, so each wastes half a patch on average.
  const int patch_m = kernel.tile_m * cluster.m;
  const double down = op.groups.ends ? std::max(1.0, double(stack.rows) / patch_m + 0.5) : order.patches_down(op.m);
  const int64_t patches = std::ceil(down * order.patches_n * stack.count), slots = gpu.sms / cluster.size();
  const int64_t waves = ceil_div(patches, slots);
  const double busy = double(std::min(patches, slots)) * cluster.size() / gpu.sms;
  const int resident = std::min<int64_t>({waves, 2, rates.shared_capacity / (kernel.shared_bytes() + 1024)});

  const int64_t k_bytes = (op.part_depth ? op.part_depth : op.k) * size_of(op.a.values.type);
  const int rows = std::min<int64_t>(kernel.tile_m, op.m);
  const double sum = ceil_div(k_bytes, kStepBytes) * step_clocks(kernel, cluster, rows, rates, busy, resident);
  const double outputs = op.out.has_aligned_rows(16) ? kEpilogueOutputs : kEpilogueOutputs / 2;
  const double store = kernel.teams * kernel.tile_m * kernel.tile_n / outputs;
  const bool overlaps = (kernel.teams > 1 && !op.addend.data) || resident > 1;
  const double work = overlaps ? waves * std::max(sum, (sum + store) / 2) + store : waves * (sum + store);
  const double bytes = double(stack.count) * ((stack.rows + op.n) * k_bytes + stack.rows * op.n * size_of(op.out.type));
  const double memory = bytes / (rates.memory_bytes * gpu.sms);
  const double clocks =
      std::max(work, memory) + kHiddenWeight * std::min(work, memory) + (cluster.size() > 1 ? kClusterLaunchClocks : 0);
  return {index, order, double(patches) * cluster.size() / (waves * gpu.sms), clocks};
}

}  // namespace

MatmulOp main_pass(const MatmulOp& op) {
  if (!op.part_depth) return op;
  MatmulOp pass = op;
  pass.batch[kPartAxis] = ceil_div(op.k, op.part_depth);
  pass.out = op.parts;
  pass.bias = pass.addend = {};
  if (op.scales_at_end()) pass.a.scales = pass.b.scales = {};
  return pass;
}

TileOrder make_order(const MatmulOp& op, int tile_m, int tile_n, Cluster cluster, int sms) {
  const int patch_m = tile_m * cluster.m, patch_n = tile_n * cluster.n;
  const int64_t patches_n = ceil_div(op.n, patch_n);
  const int64_t patches = (ceil_div(op.m, patch_m) + op.groups.count) * patches_n * op.matrices();
  if (patches >= 1 << 30) throw std::invalid_argument("matmul: the product is too large for one launch; split it");
  // The width that makes a wave square in elements, and so touches the fewest rows of A and B.
  const int64_t width = std::lround(std::sqrt(double(sms / cluster.size()) * patch_m / patch_n));
  return {tile_m, tile_n, cluster, int(patches_n), int(std::clamp<int64_t>(width, 1, patches_n)), int(patches)};
}

std::vector<Plan> candidate_plans(const MatmulOp& op, Gpu gpu) {
  std::vector<Plan> plans;
  const int instruction = instruction_of(op), largest_cluster = gpu.family() == Family::kSm90 ? gpu.sms : 1;
  for (int index = 0; instruction < kInstructionCount && index < kKernelCount; ++index)
    if (serves(kKernels[index], op, gpu, kInstructions[instruction]))
      for (const Cluster cluster : {Cluster{1, 1}, Cluster{2, 1}, Cluster{1, 2}})
        if (cluster.size() <= largest_cluster) plans.push_back(make_plan(op, index, cluster, gpu));
  std::ranges::stable_sort(plans, {}, &Plan::clocks);
  return plans;
}

Plan choose_plan(const MatmulOp& op, Gpu gpu) {
  for (const Plan& plan : candidate_plans(op, gpu)) {
    const Cluster cluster = plan.order.cluster;
    if (!forced || (plan.kernel == forced->kernel && cluster.m == forced->cluster.m && cluster.n == forced->cluster.n))
      return plan;
  }
  throw std::invalid_argument("matmul: no GPU kernel serves these operands");
}

void force_choice(std::optional<Choice> choice) { forced = choice; }

}  // namespace mixprec::cuda::gemm
