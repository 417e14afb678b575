#include "cuda/gemm/tuning/search.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <span>

namespace mixprec::cuda::gemm::tuning {
namespace {

constexpr double kLeastSpeedup = 1.02;
// A plan is not tried if the cost model expects it to take longer than the cheapest by these factors.
constexpr double kFarthestPlan = 2, kFarthestKernel = 1.5;

using Rounds = std::span<const std::vector<double>>;

void add_if_new(std::vector<Plan>& plans, const std::optional<Plan>& plan) {
  if (plan && !std::ranges::count(plans, choice_of(*plan), choice_of)) plans.push_back(*plan);
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

template <class Figure>
double median_over(Rounds rounds, Figure figure) {
  std::vector<double> values;
  for (const std::vector<double>& round : rounds) values.push_back(figure(round));
  return median(values);
}

// A GPU's clock drifts with its power and temperature, so a time is compared only with the others of its round.
double relative_time(Rounds rounds, int candidate) {
  return median_over(rounds, [&](const auto& round) { return round[candidate] / median(round); });
}

}  // namespace

std::vector<Plan> tile_candidates(const Problem& problem, int count, const std::optional<Choice>& known) {
  std::vector<Plan> plans;
  for (const Plan& plan : candidate_plans(problem)) {
    const double cost = plans.empty() ? 1 : plan.clocks / plans[0].clocks;
    const bool is_new_kernel = !std::ranges::count(plans, plan.kernel, &Plan::kernel);
    if (std::ssize(plans) < count ? cost <= kFarthestPlan : is_new_kernel && cost <= kFarthestKernel)
      plans.push_back(plan);
  }
  if (known) add_if_new(plans, plan_of(problem, *known));
  return plans;
}

std::vector<Plan> variant_candidates(const Problem& problem, const Choice& fastest) {
  std::vector<Plan> plans{cheapest_plan(problem).value()};
  const Plan base = plan_of(problem, fastest).value_or(plans[0]);
  add_if_new(plans, base);
  for (const Plan& variant : variants_of(problem, base)) add_if_new(plans, variant);
  return plans;
}

std::vector<int> round_order(int candidates, int round) {
  std::vector<int> order(candidates);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937(round / 2));
  // Every second round is the one before it backwards, so a steady drift of the clock favours no candidate.
  if (round % 2) std::ranges::reverse(order);
  return order;
}

Verdict judge(const Measurements& measurements) {
  const Rounds all = measurements.rounds, first = all.first(all.size() / 2), fresh = all.subspan(first.size());
  const double typical_seconds = median_over(all, median);
  Verdict verdict{.fastest = 0, .winner = 0, .speedup = 1};
  for (int candidate = 0; candidate < std::ssize(measurements.checksums); ++candidate) {
    verdict.seconds.push_back(typical_seconds * relative_time(all, candidate));
    verdict.has_same_bits.push_back(measurements.checksums[candidate] == measurements.checksums[0]);
    if (verdict.has_same_bits.back() && relative_time(first, candidate) < relative_time(first, verdict.fastest))
      verdict.fastest = candidate;
  }
  const double speedup = median_over(fresh, [&](const auto& round) { return round[0] / round[verdict.fastest]; });
  if (speedup >= kLeastSpeedup) verdict.winner = verdict.fastest, verdict.speedup = speedup;
  return verdict;
}

}  // namespace mixprec::cuda::gemm::tuning
