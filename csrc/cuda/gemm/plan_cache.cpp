#include "cuda/gemm/plan_cache.hpp"

#include <algorithm>
#include <stdexcept>

#include "cuda/gemm/families.hpp"
#include "cuda/gemm/tuning/table.hpp"
#include "cuda/runtime/memo.hpp"

namespace mixprec::cuda::gemm {
namespace {

constexpr Choice kFreeChoice{-1};

thread_local Choice forced = kFreeChoice;

// The key under which a plan is cached.
struct Request : Problem {
  Choice choice;
  int device;
  unsigned table_generation;
};

Choice tuned_choice(const Request& request) {
  const auto entry = tuning::find_entry(request.device, request);
  return entry ? entry->choice : kFreeChoice;
}

// A program whose number of rows keeps changing gets here at every call, so each bucket's entry is cached too.
std::optional<Plan> free_plan(const Request& request) {
  thread_local Memo<Request, Choice, 1024> choices;
  const Choice choice =
      choices.get({tuning::bucket_of(request), kFreeChoice, request.device, request.table_generation}, tuned_choice);
  const auto tuned = choice == kFreeChoice ? std::nullopt : plan_of(request, choice);
  return tuned ? tuned : cheapest_plan(request);
}

Plan plan_for(const Request& request) {
  const auto plan = request.choice == kFreeChoice ? free_plan(request) : plan_of(request, request.choice);
  if (!plan) throw std::invalid_argument("matmul: no GPU kernel serves these operands");
  return *plan;
}

void require_within(const std::string& name, int value, int least, int most) {
  if (value < least || value > most)
    throw std::invalid_argument("force_gemm_plan: " + name + " must be from " + std::to_string(least) + " to " +
                                std::to_string(most) + ", got " + std::to_string(value));
}

template <class Family>
void require_cluster(Cluster cluster) {
  if (std::ranges::count(Family::kClusters, cluster)) return;
  const auto text = [](Cluster each) {
    return std::string("(") + std::to_string(each.m) + ", " + std::to_string(each.n) + ")";
  };
  std::string allowed;
  for (const Cluster each : Family::kClusters) allowed += (allowed.empty() ? "" : " or ") + text(each);
  throw std::invalid_argument("force_gemm_plan: cluster must be " + allowed + " for an " + std::string(Family::kName) +
                              " kernel, got " + text(cluster));
}

}  // namespace

Plan choose_plan(const MatmulOp& op, Gpu gpu, int device) {
  thread_local Memo<Request, Plan, 4096> plans;
  return plans.get({problem_of(op, gpu), forced, device, tuning::table_generation}, plan_for);
}

bool is_choice_forced() { return forced != kFreeChoice; }

void force_choice(std::optional<Choice> choice) {
  if (choice) {
    require_within("kernel", choice->kernel, 0, Families::kKernelCount - 1);
    Families::visit_kernel(choice->kernel, [&]<class Family>(int index) {
      const auto& config = Family::kKernels[index];
      require_cluster<Family>(choice->cluster);
      if (choice->stages)
        require_within("this kernel's stages", choice->stages, Family::min_stages(config), config.stages);
    });
    require_within("raster_width", choice->raster_width, 0, INT32_MAX);
  }
  forced = choice.value_or(kFreeChoice);
}

}  // namespace mixprec::cuda::gemm
