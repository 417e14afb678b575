#include "cuda/gemm/heuristics.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "cuda/runtime/memo.hpp"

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
constexpr double kStoreBytes = 16;    // What an SM writes in a clock when all of them do.
constexpr double kStageWorth = 0.02;  // The share of a main loop's time that one stage fewer adds.
constexpr int kStepBytes = 128;       // Of K: the unit of the model.

constexpr Cluster kClusters[] = {{1, 1}, {2, 1}, {1, 2}};
constexpr Choice kFreeChoice{-1};

thread_local Choice forced = kFreeChoice;

struct Shape {
  int64_t m, n, matrices, groups;
};

Shape shape_of(const MatmulOp& op) { return {op.m, op.n, op.matrices(), op.groups.count}; }

// All that a plan depends on.
struct Problem : Shape {
  int64_t k_bytes, columns_per_scale;
  int instruction;
  DType output;
  Accumulation accumulation;
  bool long_chains, grouped, aligned, accumulates;
  Gpu gpu;
};

Problem problem_of(const MatmulOp& op, Gpu gpu) {
  return {shape_of(op),
          (op.k_per_split ? op.k_per_split : op.k) * size_of(op.a.values.type),
          op.b.rows_per_scale,
          instruction_of(op),
          op.out.type,
          op.accumulation,
          op.promote_every != kScaleBlockK,
          op.groups.ends != nullptr,
          op.out.has_aligned_rows(16),
          op.c.data != nullptr,
          gpu};
}

TileOrder order_of(const Shape& shape, int tile_m, int tile_n, Cluster cluster, int sms) {
  const int patch_m = tile_m * cluster.m, patch_n = tile_n * cluster.n;
  const int64_t patches_n = ceil_div(shape.n, patch_n);
  const int64_t patches = (ceil_div(shape.m, patch_m) + shape.groups) * patches_n * shape.matrices;
  if (patches >= 1 << 30) throw std::invalid_argument("matmul: the product is too large for one launch; split it");
  // The width that makes a wave square in elements, and so touches the fewest rows of A and B.
  const int64_t width = std::lround(std::sqrt(double(sms / cluster.size()) * patch_m / patch_n));
  return {tile_m, tile_n, cluster, int(patches_n), int(std::clamp<int64_t>(width, 1, patches_n)), int(patches)};
}

bool serves(const Kernel& kernel, const Problem& problem) {
  if (kernel.family != problem.gpu.family() || problem.instruction == kInstructionCount) return false;
  if (!kernel.runs(kInstructions[problem.instruction], problem.gpu.has_fp8())) return false;
  if (problem.accumulation == Accumulation::kChained) return kernel.sums == Sums::kChained;
  // Slabs take turns in one scratch accumulator, so none can hold it past a stage.
  if (problem.accumulation == Accumulation::kPromoted)
    return kernel.sums == Sums::kPromoted && (!problem.long_chains || kernel.slabs() < 2);
  return kernel.scales_along_k() &&
         (problem.columns_per_scale >= problem.n || problem.columns_per_scale % kernel.columns_per_scale() == 0);
}

// The rows of one matrix or, with groups, of an average one; and how many such there are.
struct Stack {
  int64_t rows, count;
};

Stack stack_of(const Shape& shape) {
  const int64_t groups = std::clamp<int64_t>(shape.groups, 1, shape.m);
  return {ceil_div(shape.m, groups), shape.matrices * groups};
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
  const double additions = kernel.sums == Sums::kFullyScaled ? 0.75 * kernel.tile_n : 0.5 * kernel.tile_n;
  const double serial = hopper && kernel.sums != Sums::kChained
                            ? tensor / kernel.split_m + kernel.slabs() * (kDrainClocks / kernel.batch() + additions)
                            : 0;
  return std::max({tensor, shared, l2, loaded * kStepBytes / kFetchBytes, latency, serial}) +
         kHiddenWeight * (l2 + serial);
}

// All of them, or one fewer if that frees the consumers from waiting for their stores before the next tile.
int stages_for(const Kernel& kernel, const Problem& problem, double sum_clocks) {
  const int fewer = kernel.stages - 1;
  if (kernel.family != Family::kSm90 || kernel.teams > 1 || !problem.aligned) return kernel.stages;
  if (fewer < (problem.accumulates ? 4 : 3) || waiting_boxes(kernel, problem.output, fewer)) return kernel.stages;
  const int waiting_bytes = kernel.consumers() * waiting_boxes(kernel, problem.output, kernel.stages) * kBoxBytes;
  return waiting_bytes / kStoreBytes > kStageWorth * sum_clocks ? fewer : kernel.stages;
}

Plan make_plan(const Problem& problem, int index, Cluster cluster) {
  const Gpu gpu = problem.gpu;
  const Kernel& kernel = kKernels[index];
  const Rates& rates = gpu.capability == 90 ? kHopper : gpu.capability == 80 ? kA100 : kOthers;
  const TileOrder order = order_of(problem, kernel.tile_m, kernel.tile_n, cluster, gpu.sms);
  const Stack stack = stack_of(problem);
  // Groups differ in length, so each wastes half a patch on average.
  const int patch_m = kernel.tile_m * cluster.m;
  const double down =
      problem.grouped ? std::max(1.0, double(stack.rows) / patch_m + 0.5) : order.patches_down(problem.m);
  const int64_t patches = std::ceil(down * order.patches_n * stack.count), slots = gpu.sms / cluster.size();
  const int64_t waves = ceil_div(patches, slots);
  const double busy = double(std::min(patches, slots)) * cluster.size() / gpu.sms;
  const int resident = std::min<int64_t>({waves, 2, rates.shared_capacity / (kernel.shared_bytes() + 1024)});

  const int64_t k_bytes = problem.k_bytes;
  const int rows = std::min<int64_t>(kernel.tile_m, problem.m);
  const double sum = ceil_div(k_bytes, kStepBytes) * step_clocks(kernel, cluster, rows, rates, busy, resident);
  const double outputs = problem.aligned ? kEpilogueOutputs : kEpilogueOutputs / 2;
  const double store = kernel.teams * kernel.tile_m * kernel.tile_n / outputs;
  const bool overlaps = (kernel.teams > 1 && !problem.accumulates) || resident > 1;
  const double work = overlaps ? waves * std::max(sum, (sum + store) / 2) + store : waves * (sum + store);
  const double bytes =
      double(stack.count) * ((stack.rows + problem.n) * k_bytes + stack.rows * problem.n * size_of(problem.output));
  const double memory = bytes / (rates.memory_bytes * gpu.sms);
  const double clocks =
      std::max(work, memory) + kHiddenWeight * std::min(work, memory) + (cluster.size() > 1 ? kClusterLaunchClocks : 0);
  const int stages = waves > 1 ? stages_for(kernel, problem, sum) : kernel.stages;
  return {index, stages, order, double(patches) * cluster.size() / (waves * gpu.sms), clocks};
}

std::vector<Plan> plans_for(const Problem& problem) {
  std::vector<Plan> plans;
  const int largest_cluster = problem.gpu.family() == Family::kSm90 ? problem.gpu.sms : 1;
  for (int index = 0; index < kKernelCount; ++index)
    if (serves(kKernels[index], problem))
      for (const Cluster cluster : kClusters)
        if (cluster.size() <= largest_cluster) plans.push_back(make_plan(problem, index, cluster));
  std::ranges::stable_sort(plans, {}, &Plan::clocks);
  return plans;
}

struct Request : Problem {
  Choice choice;
  int padding = 0;
};

Plan plan_for(const Request& request) {
  const Choice& choice = request.choice;
  for (Plan plan : plans_for(request)) {
    if (choice.kernel >= 0 && (plan.kernel != choice.kernel || plan.order.cluster != choice.cluster)) continue;
    if (choice.stages) plan.stages = choice.stages;
    if (choice.band_width) plan.order.band_width = std::min(choice.band_width, plan.order.patches_n);
    return plan;
  }
  throw std::invalid_argument("matmul: no GPU kernel serves these operands");
}

void require_within(const std::string& name, int value, int least, int most) {
  if (value < least || value > most)
    throw std::invalid_argument("force_gemm_plan: " + name + " must be from " + std::to_string(least) + " to " +
                                std::to_string(most) + ", got " + std::to_string(value));
}

}  // namespace

MatmulOp main_pass(const MatmulOp& op) {
  if (!op.k_per_split) return op;
  MatmulOp pass = op;
  pass.batch[kSplitAxis] = ceil_div(op.k, op.k_per_split);
  pass.out = op.partials;
  pass.bias = pass.c = {};
  if (op.scales_at_end()) pass.a.scales = pass.b.scales = {};
  return pass;
}

TileOrder make_order(const MatmulOp& op, int tile_m, int tile_n, Cluster cluster, int sms) {
  return order_of(shape_of(op), tile_m, tile_n, cluster, sms);
}

std::vector<Plan> candidate_plans(const MatmulOp& op, Gpu gpu) { return plans_for(problem_of(op, gpu)); }

Plan choose_plan(const MatmulOp& op, Gpu gpu) {
  thread_local Memo<Request, Plan, 4096> plans;
  return plans.get({problem_of(op, gpu), forced}, plan_for);
}

void force_choice(std::optional<Choice> choice) {
  if (choice) {
    require_within("kernel", choice->kernel, 0, kKernelCount - 1);
    const Kernel& kernel = kKernels[choice->kernel];
    const bool hopper = kernel.family == Family::kSm90;
    if (hopper ? !std::ranges::count(kClusters, choice->cluster) : choice->cluster != Cluster{})
      throw std::invalid_argument("force_gemm_plan: cluster must be (1, 1) or, for an sm90 kernel, (2, 1) or (1, 2)");
    if (choice->stages)
      require_within("this kernel's stages", choice->stages, hopper ? 2 : kernel.stages, kernel.stages);
    require_within("band", choice->band_width, 0, INT32_MAX);
  }
  forced = choice.value_or(kFreeChoice);
}

}  // namespace mixprec::cuda::gemm
