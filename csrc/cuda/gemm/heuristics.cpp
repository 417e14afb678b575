// The part of the cost model that all families share. Each family's own rules are in its smXX/heuristics.hpp.
#include "cuda/gemm/heuristics.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <utility>

#include "cuda/gemm/balanced_wave.hpp"
#include "cuda/gemm/families.hpp"
#include "numerics/tf32x3.hpp"

namespace mixprec::cuda::gemm {
namespace {

constexpr double kSmemBytesPerClock = 128;

// The rest are fitted to an H100's times, as docs/internals/gemm-kernels.md describes.
constexpr double kLaunchClocks = 4700, kClusterLaunchClocks = 860;
constexpr double kHiddenWeight = 0.045;   // Like Rates::l2_weight, for smem traffic and for a consumer's serial work.
constexpr double kDeferredShare = 0.86;   // The part of an epilogue's time that deferring its stores leaves.
constexpr double kIdleWorth = 0.13;       // Idle SMs leave the others their power and their share of L2.
constexpr double kStraddleFactor = 1.7;   // L2 traffic grows if a stage's rows straddle cache lines.
constexpr double kFilledRowFactor = 1.9;  // TMA fills a row with zeros more slowly than it loads one.
// Multicast gains most on an operand that few CTAs share, since that one comes from global memory. The clusters of a
// grouped GEMM fall out of step, and may then each fetch B anew.
constexpr double kUnsharedWeight = 0.1, kGroupedUnsharedWeight = 0.9;
// A balanced wave moves a tile's accumulators twice. Its whole tiles also run out of step, so they share less in L2,
// and nothing once K has kUnsharedKBytes.
constexpr double kHandoffClocksPerOutput = 0.64, kOutOfStepShare = 0.8, kUnsharedKBytes = 32768;

Shape shape_of(const MatmulOp& op) { return {op.m, op.n, op.matrices(), op.groups.count}; }

// A group of K wastes half a step on average.
int64_t k_bytes_of(const MatmulOp& op) {
  const int bytes = size_of(op.a.values.type);
  if (!op.k_groups.count) return (op.k_per_split ? op.k_per_split : op.k) * bytes;
  const int64_t length = op.a.values.type == DType::kFp32 ? tf32x3::words_in(op.k_groups.length) : op.k_groups.length;
  return round_up(length * bytes / op.k_groups.count + kStepBytes / 2, kStepBytes);
}

RasterOrder order_of(const Shape& shape, int tile_m, int tile_n, Cluster cluster, int sms) {
  const int cluster_tile_m = tile_m * cluster.m, cluster_tile_n = tile_n * cluster.n;
  const int64_t tiles_n = ceil_div(shape.n, cluster_tile_n);
  const int64_t tiles = (ceil_div(shape.m, cluster_tile_m) + shape.groups) * tiles_n * shape.matrices;
  if (tiles >= 1 << 30) throw std::invalid_argument("matmul: the product is too large for one launch; split it");
  // This width makes one wave of tiles square in elements, so that the wave touches the fewest rows of A and B.
  const int64_t width = std::lround(std::sqrt(double(sms / cluster.size()) * cluster_tile_m / cluster_tile_n));
  return {tile_m, tile_n, cluster, int(tiles_n), int(std::clamp<int64_t>(width, 1, tiles_n)), int(tiles)};
}

// One kernel in one cluster shape, and what the cost model expects of it.
struct Candidate {
  int index;  // Within the family.
  Cluster cluster;
  bool balanced;
  int64_t cluster_tiles, waves;
  double mainloop_clocks;  // For one tile.
  double clocks;           // For the whole GEMM.
};

template <class Family>
class Planner {
 public:
  using Config = typename Family::Config;

  Planner(const Problem& problem, int first_kernel)
      : problem_(problem),
        first_kernel_(first_kernel),
        rates_(Family::rates(problem.gpu.capability)),
        has_fp8_mma_(arch_of(problem.gpu.capability).has_fp8_mma) {
    const int64_t groups = std::clamp<int64_t>(problem.groups, 1, problem.m);
    rows_ = ceil_div(problem.m, groups);
    matrices_ = problem.matrices * groups;
    const int64_t matrix_bytes =
        (rows_ + problem.n) * problem.k_bytes + rows_ * problem.n * size_of(problem.output) * (1 + problem.has_c);
    memory_clocks_ = double(matrices_) * matrix_bytes / (rates_.memory_bytes * problem.gpu.sms);
    steps_ = ceil_div(problem.k_bytes, kStepBytes);
  }

  // Calls body(candidate) for each way to run the problem with kernel `index`.
  template <class Body>
  void for_each_candidate(int index, Body body) const {
    if (problem_.instruction == kInstructionCount || !supports(Family::kKernels[index])) return;
    for (const Cluster cluster : Family::kClusters)
      if (cluster.size() <= problem_.gpu.sms) estimate(index, cluster, body);
  }

  template <class Body>
  void for_each_candidate(Body body) const {
    for (int index = 0; index < std::ssize(Family::kKernels); ++index) for_each_candidate(index, body);
  }

  // A program whose shapes keep changing waits for this at every call. It starts from the smallest kernels, and skips
  // any whose MMAs and epilogue for one tile would already take longer. A tie goes to the earlier candidate.
  std::optional<Plan> cheapest_plan() const {
    std::optional<Candidate> best;
    for (int index = std::ssize(Family::kKernels) - 1; index >= 0; --index) {
      if (best &&
          kLaunchClocks + steps_ * tensor_clocks(Family::kKernels[index]) + epilogue_clocks(Family::kKernels[index]) >
              best->clocks)
        continue;
      for_each_candidate(index, [&](const Candidate& candidate) {
        if (!best || std::pair(candidate.clocks, index) < std::pair(best->clocks, best->index)) best = candidate;
      });
    }
    return best ? std::optional(make_plan(*best)) : std::nullopt;
  }

  Plan make_plan(const Candidate& candidate) const {
    const Config& config = Family::kKernels[candidate.index];
    const int sms = problem_.gpu.sms;
    return {
        first_kernel_ + candidate.index,
        candidate.waves > 1 ? Family::stages_for(config, problem_, candidate.mainloop_clocks) : config.stages,
        order_of(problem_, config.tile_m, config.tile_n, candidate.cluster, sms),
        candidate.balanced,
        candidate.balanced ? 1 : double(candidate.cluster_tiles) * candidate.cluster.size() / (candidate.waves * sms),
        candidate.clocks};
  }

  std::optional<Plan> plan_of(const Choice& choice) const {
    std::optional<Plan> plan;
    if (choice.kernel < first_kernel_ || choice.kernel - first_kernel_ >= std::ssize(Family::kKernels)) return plan;
    for_each_candidate(choice.kernel - first_kernel_, [&](const Candidate& candidate) {
      if (candidate.cluster != choice.cluster || candidate.balanced != choice.balanced || choice.raster_width < 0)
        return;
      const Config& config = Family::kKernels[candidate.index];
      if (choice.stages && (choice.stages < Family::min_stages(config) || choice.stages > config.stages)) return;
      plan = make_plan(candidate);
      if (choice.stages) plan->stages = choice.stages;
      if (choice.raster_width) plan->order.raster_width = std::min(choice.raster_width, plan->order.cluster_tiles_n);
    });
    return plan;
  }

 private:
  // A cut must fall where a partial sum is promoted, and only the device knows a grouped GEMM's stages.
  bool can_balance(const Candidate& plain) const {
    const bool promotes_seldom = problem_.accumulation != Accumulation::kChained && problem_.long_partials;
    if (!Family::can_balance(Family::kKernels[plain.index]) || promotes_seldom || problem_.grouped ||
        problem_.k_groups || problem_.splits > 1)
      return false;
    return BalancedWave::is_possible(plain.cluster_tiles, problem_.gpu.sms / plain.cluster.size(), steps_);
  }

  bool supports(const Config& config) const {
    if (!rates_.ctas_that_fit(config.smem_bytes())) return false;
    if (!config.has_mainloop_for(kInstructions[problem_.instruction], has_fp8_mma_)) return false;
    if (config.is_tf32x3()) return true;
    if (problem_.accumulation == Accumulation::kChained) return config.accum_mode == AccumMode::kChained;
    if (problem_.accumulation == Accumulation::kPromoted)
      return config.accum_mode == AccumMode::kPromoted &&
             (!problem_.long_partials || Family::supports_long_partials(config));
    return config.scales_along_k() &&
           (problem_.columns_per_scale >= problem_.n || problem_.columns_per_scale % config.columns_per_scale() == 0);
  }

  double tensor_clocks(const Config& config) const {
    return double(config.tile_m) * config.tile_n * kStepBytes * config.mmas_per_step() / rates_.tensor;
  }

  double epilogue_clocks(const Config& config) const {
    const int passes = (1 + problem_.has_c) * (problem_.aligned ? 1 : 2);
    return passes * config.tile_m * config.tile_n * size_of(problem_.output) / rates_.epilogue_bytes;
  }

  // The rows that one CTA asks of L2 for each step, weighted by what they cost.
  double l2_rows(const Config& config, Cluster cluster, int a_rows) const {
    const double b_weight = problem_.grouped && cluster.n > 1 ? kGroupedUnsharedWeight : kUnsharedWeight;
    const double a = (1 + kUnsharedWeight * std::min(1.0, double(config.tile_n) / problem_.n)) * a_rows / cluster.n;
    const double b = (1 + b_weight * std::min(1.0, double(config.tile_m) / rows_)) * config.tile_n / cluster.m;
    const Instruction& mma = kInstructions[problem_.instruction];
    const bool straddles = problem_.k_bytes % kStepBytes && !(mma.a_transposed && mma.b_transposed);
    return (a + b) * (straddles ? kStraddleFactor : 1);
  }

  // The clocks that one tile needs for kStepBytes of K. `busy` is the fraction of the SMs that have work, and
  // `resident` is the number of CTAs on each SM.
  double step_clocks(const Config& config, Cluster cluster, double busy, int resident) const {
    const int a_rows = std::min<int64_t>(config.tile_m, problem_.m), loaded_rows = a_rows + config.tile_n;
    const int filled_rows = cluster.n > 1 ? config.tile_m - a_rows : 0;  // A multicast loads the whole tile of A.
    const int read_rows = config.atoms_n * config.tile_m + Family::b_reads(config) * config.tile_n;
    const double tensor = tensor_clocks(config);
    const double smem = (loaded_rows + read_rows) * kStepBytes / kSmemBytesPerClock;
    const double l2 = busy * l2_rows(config, cluster, a_rows) * kStepBytes / rates_.l2_bytes;
    const double fetch = (loaded_rows + kFilledRowFactor * filled_rows) * kStepBytes / rates_.fetch_bytes;
    const double latency = rates_.load_latency * kStepBytes / (config.tile_k_bytes * (config.stages - 1) * resident);
    const double serial = Family::serial_clocks(config, tensor);
    return std::max({tensor, smem, l2, fetch, latency, serial}) + rates_.l2_weight * l2 +
           kHiddenWeight * (smem + serial);
  }

  // Calls body(candidate) for the plain form and then, if there is one, for the balanced form.
  template <class Body>
  void estimate(int index, Cluster cluster, Body& body) const {
    const Config& config = Family::kKernels[index];
    const int sms = problem_.gpu.sms, cluster_tile_m = config.tile_m * cluster.m;
    // Groups that differ in length waste half a cluster tile each on average. Equal ones may waste more.
    const double tiles_m =
        std::max<double>(ceil_div(rows_, cluster_tile_m), problem_.grouped ? double(rows_) / cluster_tile_m + 0.5 : 0);
    const int64_t tiles = std::ceil(tiles_m * ceil_div(problem_.n, config.tile_n * cluster.n) * matrices_);
    const int64_t tiles_per_wave = sms / cluster.size(), waves = ceil_div(tiles, tiles_per_wave);
    const double busy = double(std::min(tiles, tiles_per_wave)) * cluster.size() / sms;
    const int resident = std::min<int64_t>({waves, 2, rates_.ctas_that_fit(config.smem_bytes())});
    const double mainloop = steps_ * step_clocks(config, cluster, busy, resident), epilogue = epilogue_clocks(config);

    // Another tile's mainloop hides the epilogue, with ping-pong or with a second CTA on the SM. Ping-pong cannot hide
    // an epilogue that reads C, because C arrives through the same stages as the operands.
    const bool overlaps = (config.tiles_in_flight() > 1 && !problem_.has_c) || resident > 1;
    const bool defers =
        Family::defers_stores(config) && is_half(problem_.output) && problem_.aligned && !problem_.has_c;
    const double exposed = overlaps ? 0 : defers ? kDeferredShare : 1;
    // With ping-pong, one warpgroup runs the last epilogue alone.
    const double last_epilogue = (1 - exposed) * epilogue * (config.tiles_in_flight() + 1) / 2;
    const double idle = waves - double(tiles) / tiles_per_wave;  // As a part of one wave.
    const auto clocks = [&](double paid_waves, double extra) {
      const double work = paid_waves * std::max(mainloop + exposed * epilogue, epilogue / 2) + last_epilogue + extra;
      return std::max(work, memory_clocks_) + rates_.memory_weight * std::min(work, memory_clocks_) + kLaunchClocks +
             (cluster.size() > 1 ? kClusterLaunchClocks : 0);
    };

    Candidate candidate{
        index, cluster, false, tiles, waves, mainloop, clocks(waves - (waves > 1 ? kIdleWorth * idle : 0), 0)};
    body(candidate);
    if (!can_balance(candidate)) return;
    const double out_of_step =
        kOutOfStepShare * (1 - idle) * mainloop * std::min(1.0, problem_.k_bytes / kUnsharedKBytes);
    candidate.balanced = true;
    candidate.clocks = clocks(waves - idle, kHandoffClocksPerOutput * config.tile_m * config.tile_n + out_of_step);
    body(candidate);
  }

  const Problem& problem_;
  const int first_kernel_;
  const Rates rates_;
  const bool has_fp8_mma_;
  int64_t rows_, matrices_;  // A grouped GEMM counts as a batch of matrices, each with an average group's rows.
  int64_t steps_;
  double memory_clocks_;  // The time to move every operand through global memory once.
};

template <class Body>
void with_planner(const Problem& problem, Body body) {
  Families::visit(arch_of(problem.gpu.capability),
                  [&]<class Family>(int first_kernel) { body(Planner<Family>(problem, first_kernel)); });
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

Problem problem_of(const MatmulOp& op, Gpu gpu) {
  return {shape_of(op),
          k_bytes_of(op),
          op.k_groups.count,
          op.k_per_split ? op.batch[kSplitAxis] : 1,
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

Choice choice_of(const Plan& plan) {
  return {plan.kernel, plan.order.cluster, plan.stages, plan.order.raster_width, plan.balanced};
}

std::vector<Plan> candidate_plans(const Problem& problem) {
  std::vector<Plan> plans;
  with_planner(problem, [&](const auto& planner) {
    planner.for_each_candidate([&](const Candidate& candidate) { plans.push_back(planner.make_plan(candidate)); });
  });
  std::ranges::stable_sort(plans, {}, &Plan::clocks);
  return plans;
}

std::optional<Plan> cheapest_plan(const Problem& problem) {
  std::optional<Plan> plan;
  with_planner(problem, [&](const auto& planner) { plan = planner.cheapest_plan(); });
  return plan;
}

std::vector<Plan> variants_of(const Problem& problem, const Plan& plan) {
  std::vector<Plan> plans;
  const auto add = [&](int Choice::* field, int value) {
    Choice choice = choice_of(plan);
    if (std::exchange(choice.*field, value) == value) return;
    if (const auto variant = plan_of(problem, choice)) plans.push_back(*variant);
  };
  // Fewer stages leave room for more store buffers or, with half as many, for the next kernel's CTA.
  Families::visit_kernel(plan.kernel, [&]<class Family>(int index) {
    const int most = Family::kKernels[index].stages;
    for (const int stages : {most, most - 1, most / 2 - 1})
      if (stages >= 3) add(&Choice::stages, stages);
  });
  const int widest = plan.order.cluster_tiles_n;
  for (int width = 2; width < widest && width <= 32; width *= 2) add(&Choice::raster_width, width);
  add(&Choice::raster_width, widest);
  return plans;
}

std::optional<Plan> plan_of(const Problem& problem, const Choice& choice) {
  std::optional<Plan> plan;
  with_planner(problem, [&](const auto& planner) { plan = planner.plan_of(choice); });
  return plan;
}

std::string kernel_name(int kernel) {
  std::string name;
  Families::visit_kernel(kernel, [&]<class Family>(int index) {
    const auto& config = Family::kKernels[index];
    name = std::string(Family::kName) + "-" + kAccumModeNames[int(config.accum_mode)] + "-" +
           std::to_string(config.tile_m) + "x" + std::to_string(config.tile_n) + config.name_suffix();
  });
  return name;
}

}  // namespace mixprec::cuda::gemm
