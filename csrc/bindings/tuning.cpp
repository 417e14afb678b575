// The GEMM tuner and its table of plans.
#include "bindings/testing.hpp"
#include "cuda/gemm/families.hpp"
#include "cuda/gemm/plan_cache.hpp"
#include "cuda/gemm/tuning/table.hpp"
#include "cuda/gemm/tuning/tuner.hpp"

namespace mixprec::bindings {
namespace {

namespace gemm = cuda::gemm;
namespace tuning = gemm::tuning;
using namespace py::literals;

// A plan as a table on disk holds it. These are also the keywords of set_tuned_plan.
py::dict stored_form(const gemm::Plan& plan) {
  return py::dict("kernel"_a = gemm::kernel_name(plan.kernel),
                  "cluster"_a = std::pair(plan.order.cluster.m, plan.order.cluster.n), "stages"_a = plan.stages,
                  "raster_width"_a = plan.order.raster_width, "balanced"_a = plan.balanced);
}

// A plan for a kernel that this build lacks is ignored.
void set_tuned_plan(int device, const std::string& problem, int phases, const std::string& kernel,
                    std::pair<int, int> cluster, int stages, int raster_width, bool balanced) {
  for (int number = 0; number < gemm::Families::kKernelCount; ++number)
    if (gemm::kernel_name(number) == kernel)
      tuning::set_entry(device, problem,
                        {{number, {cluster.first, cluster.second}, stages, raster_width, balanced}, phases});
}

py::dict describe_phase(const tuning::PhaseResult& result) {
  const tuning::Verdict& verdict = result.verdict;
  py::list candidates;
  for (size_t i = 0; i < result.candidates.size(); ++i)
    candidates.append(py::dict("plan"_a = stored_form(result.candidates[i]), "seconds"_a = verdict.seconds[i],
                               "model_clocks"_a = std::llround(result.candidates[i].clocks),
                               "has_same_bits"_a = bool(verdict.has_same_bits[i])));
  return py::dict("device"_a = result.device, "problem"_a = result.problem_name, "phases"_a = result.phases,
                  "candidates"_a = candidates, "winner"_a = verdict.winner, "speedup"_a = verdict.speedup);
}

py::list end_tuning() {
  std::vector<tuning::PhaseResult> results;
  {
    const ReleasedGil released;
    results = tuning::end_tuning();
  }
  py::list phases;
  for (const tuning::PhaseResult& result : results) phases.append(describe_phase(result));
  return phases;
}

struct PlantedTrials final : tuning::Trials {
  tuning::Measurements measurements;

  bool is_done() const override { return true; }
  void wait() const override {}
  tuning::Measurements read() const override { return measurements; }
};

// For tests, with no GPU: one call's step of the search. `timer(plan)` and `checksum(plan)` stand in for the trials.
void tune_with_timer(const ProductTuple& product, int capability, int sms, int device, py::handle timer,
                     py::handle checksum) {
  const auto queue_trials = [&](const std::vector<gemm::Plan>& candidates, int rounds) {
    auto trials = std::make_unique<PlantedTrials>();
    for (const gemm::Plan& plan : candidates)
      trials->measurements.checksums.push_back(called(checksum, stored_form(plan)).cast<uint64_t>());
    for (int round = 0; round < rounds; ++round) {
      std::vector<double>& seconds = trials->measurements.rounds.emplace_back(candidates.size());
      for (const int candidate : tuning::round_order(candidates.size(), round))
        seconds[candidate] = called(timer, stored_form(candidates[candidate])).cast<double>();
    }
    return trials;
  };
  tuning::tune(device, gemm::problem_of(gemm::main_pass(unpack(product)), {capability, sms}), queue_trials);
}

}  // namespace

void bind_tuning(py::module_& module) {
  module.attr("TUNING_PHASES") = tuning::kPhases;
  module.def("begin_tuning", [](int tiles, int samples) { tuning::begin_tuning({tiles, samples}); });
  module.def("end_tuning", end_tuning);
  module.def("set_tuned_plan", set_tuned_plan, "device"_a, "problem"_a, "phases"_a, "kernel"_a, "cluster"_a, "stages"_a,
             "raster_width"_a, "balanced"_a);
  module.def("clear_tuned_plans", tuning::clear_entries);
  module.def("tune_with_timer", tune_with_timer);
  module.def("chosen_gemm_plan", [](const ProductTuple& product, int capability, int sms, int device) {
    return stored_form(gemm::choose_plan(gemm::main_pass(unpack(product)), {capability, sms}, device));
  });
}

}  // namespace mixprec::bindings
