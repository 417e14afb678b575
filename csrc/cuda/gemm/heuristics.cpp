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
  int smem_capacity;
};
constexpr Rates kHopper{4096, 46, 14, 228 * 1024}, kA100{2048, 28, 12, 164 * 1024}, kOthers{1024, 16, 4, 100 * 1024};
constexpr double kSmemBytesPerClock = 128,
                 kFetchBytes = 48;  // What one SM gets from shared memory, and from L2 at best.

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
  bool long_partials, grouped, aligned, accumulates;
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

RasterOrder order_of(const Shape& shape, int tile_m, int tile_n, Cluster cluster, int sms) {
  const int cluster_tile_m = tile_m * cluster.m, cluster_tile_n = tile_n * cluster.n;
  const int64_t cluster_tiles_n = ceil_div(shape.n, cluster_tile_n);
  const int64_t cluster_tiles = (ceil_div(shape.m, cluster_tile_m) + shape.groups) * cluster_tiles_n * shape.matrices;
  if (cluster_tiles >= 1 << 30)
    throw std::invalid_argument("matmul: the product is too large for one launch; split it");
  // The width that makes a wave square in elements, and so touches the fewest rows of A and B.
  const int64_t width = std::lround(std::sqrt(double(sms / cluster.size()) * cluster_tile_m / cluster_tile_n));
  return {tile_m,
          tile_n,
          cluster,
          int(cluster_tiles_n),
          int(std::clamp<int64_t>(width, 1, cluster_tiles_n)),
          int(cluster_tiles)};
}

bool supports(const KernelConfig& config, const Problem& problem) {
  if (config.family != problem.gpu.family() || problem.instruction == kInstructionCount) return false;
  if (!config.has_mainloop_for(kInstructions[problem.instruction], problem.gpu.has_fp8())) return false;
  if (problem.accumulation == Accumulation::kChained) return config.accum_mode == AccumMode::kChained;
  // Slabs take turns in one scratch accumulator, so none can hold it past a stage.
  if (problem.accumulation == Accumulation::kPromoted)
    return config.accum_mode == AccumMode::kPromoted && (!problem.long_partials || config.subtiles() < 2);
  return config.scales_along_k() &&
         (problem.columns_per_scale >= problem.n || problem.columns_per_scale % config.columns_per_scale() == 0);
}

// The rows of one matrix or, with groups, of an average one; and how many such there are.
struct Batch {
  int64_t rows, count;
};

Batch batch_of(const Shape& shape) {
  const int64_t groups = std::clamp<int64_t>(shape.groups, 1, shape.m);
  return {ceil_div(shape.m, groups), shape.matrices * groups};
}

// One tile's kStepBytes of K, with `busy` the share of the SMs that are at work.
double step_clocks(const KernelConfig& config, Cluster cluster, int rows, const Rates& rates, double busy,
                   int resident) {
  const bool hopper = config.family == Family::kSm90;
  const double tensor = double(config.tile_m) * config.tile_n * kStepBytes / rates.tensor;
  const int loaded = rows + config.tile_n, b_readers = hopper ? config.tile_m / kSubtileRows : config.atoms_m;
  const double smem =
      (loaded + config.atoms_n * config.tile_m + b_readers * config.tile_n) * kStepBytes / kSmemBytesPerClock;
  const double l2 = busy * (rows / cluster.n + config.tile_n / cluster.m) * kStepBytes / rates.l2_bytes;
  const double latency = kLoadClocks * kStepBytes / (config.tile_k_bytes * (config.stages - 1) * resident);
  // A consumer that promotes waits for its products, then adds.
  const double additions =
      config.accum_mode == AccumMode::kBlockScaled1D1D ? 0.75 * config.tile_n : 0.5 * config.tile_n;
  const double serial =
      hopper && config.accum_mode != AccumMode::kChained
          ? tensor / config.atoms_m + config.subtiles() * (kDrainClocks / config.stages_in_flight() + additions)
          : 0;
  return std::max({tensor, smem, l2, loaded * kStepBytes / kFetchBytes, latency, serial}) +
         kHiddenWeight * (l2 + serial);
}

// All of them, or one fewer if that frees the consumers from waiting for their stores before the next tile.
int stages_for(const KernelConfig& config, const Problem& problem, double mainloop_clocks) {
  const int fewer = config.stages - 1;
  if (config.family != Family::kSm90 || config.ping_pong || !problem.aligned) return config.stages;
  if (fewer < (problem.accumulates ? 4 : 3) || waiting_boxes(config, problem.output, fewer)) return config.stages;
  const int waiting_bytes = config.consumers() * waiting_boxes(config, problem.output, config.stages) * kBoxBytes;
  return waiting_bytes / kStoreBytes > kStageWorth * mainloop_clocks ? fewer : config.stages;
}

Plan make_plan(const Problem& problem, int index, Cluster cluster) {
  const Gpu gpu = problem.gpu;
  const KernelConfig& config = kKernels[index];
  const Rates& rates = gpu.capability == 90 ? kHopper : gpu.capability == 80 ? kA100 : kOthers;
  const RasterOrder order = order_of(problem, config.tile_m, config.tile_n, cluster, gpu.sms);
  const Batch batch = batch_of(problem);
  // Groups differ in length, so each wastes half a patch on average.
  const int cluster_tile_m = config.tile_m * cluster.m;
  const double tiles_m =
      problem.grouped ? std::max(1.0, double(batch.rows) / cluster_tile_m + 0.5) : order.cluster_tiles_m(problem.m);
  const int64_t cluster_tiles = std::ceil(tiles_m * order.cluster_tiles_n * batch.count),
                slots = gpu.sms / cluster.size();
  const int64_t waves = ceil_div(cluster_tiles, slots);
  const double busy = double(std::min(cluster_tiles, slots)) * cluster.size() / gpu.sms;
  const int resident = std::min<int64_t>({waves, 2, rates.smem_capacity / (config.smem_bytes() + 1024)});

  const int64_t k_bytes = problem.k_bytes;
  const int rows = std::min<int64_t>(config.tile_m, problem.m);
  const double mainloop = ceil_div(k_bytes, kStepBytes) * step_clocks(config, cluster, rows, rates, busy, resident);
  const double outputs = problem.aligned ? kEpilogueOutputs : kEpilogueOutputs / 2;
  const double store = config.tiles_in_flight() * config.tile_m * config.tile_n / outputs;
  const bool overlaps = (config.ping_pong && !problem.accumulates) || resident > 1;
  const double work =
      overlaps ? waves * std::max(mainloop, (mainloop + store) / 2) + store : waves * (mainloop + store);
  const double bytes =
      double(batch.count) * ((batch.rows + problem.n) * k_bytes + batch.rows * problem.n * size_of(problem.output));
  const double memory = bytes / (rates.memory_bytes * gpu.sms);
  const double clocks =
      std::max(work, memory) + kHiddenWeight * std::min(work, memory) + (cluster.size() > 1 ? kClusterLaunchClocks : 0);
  const int stages = waves > 1 ? stages_for(config, problem, mainloop) : config.stages;
  return {index, stages, order, double(cluster_tiles) * cluster.size() / (waves * gpu.sms), clocks};
}

std::vector<Plan> plans_for(const Problem& problem) {
  std::vector<Plan> plans;
  const int largest_cluster = problem.gpu.family() == Family::kSm90 ? problem.gpu.sms : 1;
  for (int index = 0; index < kKernelCount; ++index)
    if (supports(kKernels[index], problem))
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
    if (choice.raster_width) plan.order.raster_width = std::min(choice.raster_width, plan.order.cluster_tiles_n);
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

RasterOrder make_order(const MatmulOp& op, int tile_m, int tile_n, Cluster cluster, int sms) {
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
    const KernelConfig& config = kKernels[choice->kernel];
    const bool hopper = config.family == Family::kSm90;
    if (hopper ? !std::ranges::count(kClusters, choice->cluster) : choice->cluster != Cluster{})
      throw std::invalid_argument("force_gemm_plan: cluster must be (1, 1) or, for an sm90 kernel, (2, 1) or (1, 2)");
    if (choice->stages)
      require_within("this kernel's stages", choice->stages, hopper ? 2 : config.stages, config.stages);
    require_within("raster_width", choice->raster_width, 0, INT32_MAX);
  }
  forced = choice.value_or(kFreeChoice);
}

}  // namespace mixprec::cuda::gemm
