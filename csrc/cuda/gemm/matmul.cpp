// The entry point of the GPU's GEMM: it plans the main pass, launches it, and finishes split-K.
#include <array>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "cuda/cuda.hpp"
#include "cuda/gemm/families.hpp"
#include "cuda/gemm/launchers.hpp"
#include "cuda/gemm/plan_cache.hpp"
#include "cuda/gemm/tuning/trials.hpp"

namespace mixprec::cuda {
namespace {

// The names of the families that this build compiles. The planner knows all of them.
constexpr std::string_view kBuiltFamilies = MIXPREC_GEMM_FAMILIES;

template <class Family, int... kShard>
gemm::Launcher launcher_of(int index, std::integer_sequence<int, kShard...>) {
  if constexpr (kBuiltFamilies.find(Family::kName) != std::string_view::npos)
    return std::array{gemm::find_launcher<typename Family::Config, kShard>...}[index % MIXPREC_SHARDS](index);
  else
    throw std::runtime_error("this build of mixprec has no products for this GPU");
}

void launch_plan(const MatmulOp& pass, const gemm::Plan& plan, const Context& context, Stream stream,
                 const Workspace& workspace) {
  gemm::Families::visit_kernel(plan.kernel, [&]<class Family>(int index) {
    launcher_of<Family>(index, std::make_integer_sequence<int, MIXPREC_SHARDS>())(pass, plan, context, stream,
                                                                                  workspace);
  });
}

// A graph would replay the trials for ever, so a capture starts none. It still gets the winners of earlier trials.
void tune(const MatmulOp& pass, gemm::Gpu gpu, const Context& context, Stream stream, const Workspace& workspace) {
  const auto launch = [&](const MatmulOp& copy, const gemm::Plan& plan, const Workspace& shared) {
    launch_plan(copy, plan, context, stream, shared);
  };
  const gemm::tuning::QueueTrials queue_trials = [&](const std::vector<gemm::Plan>& candidates, int rounds) {
    return gemm::tuning::queue_trials(pass, candidates, rounds, launch, stream, workspace);
  };
  gemm::tuning::tune(stream.device, gemm::problem_of(pass, gpu), is_capturing(stream) ? nullptr : queue_trials);
}

}  // namespace

void matmul(const MatmulOp& op, int capability, Stream stream, const Workspace& workspace) {
  WideTypes::require(op.out.type);  // The epilogue branches on these dtypes at run time.
  if (op.bias.data) WideTypes::require(op.bias.type);
  const MatmulOp pass = gemm::main_pass(op);
  const Context context = context_of(stream);
  const gemm::Gpu gpu{capability, context.sms};
  gemm::Plan plan = gemm::choose_plan(pass, gpu, stream.device);  // It throws for a GEMM that has no plan to tune.
  if (gemm::tuning::open_blocks && !gemm::is_choice_forced()) {
    tune(pass, gpu, context, stream, workspace);
    plan = gemm::choose_plan(pass, gpu, stream.device);
  }
  launch_plan(pass, plan, context, stream, workspace);
  if (op.k_per_split) gemm::split_k_reduce(op, stream);
}

}  // namespace mixprec::cuda
