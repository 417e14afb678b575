#include <utility>

#include "cuda/cuda.hpp"
#include "cuda/gemm/launchers.hpp"

namespace mixprec::cuda {
namespace {

template <int... kShard>
gemm::Launcher launcher_of(int kernel, std::integer_sequence<int, kShard...>) {
  using namespace gemm;
  static constexpr Launcher (*kFinders[][MIXPREC_SHARDS])(int) = {{find_launcher<Family::kSm90, kShard>...},
                                                                  {find_launcher<Family::kSm80, kShard>...}};
  return kFinders[int(kKernels[kernel].family)][kernel % MIXPREC_SHARDS](kernel);
}

}  // namespace

void matmul(const MatmulOp& op, int capability, Stream stream) {
  const MatmulOp pass = gemm::main_pass(op);
  const gemm::Plan plan = gemm::choose_plan(pass, {capability, device_info(stream.device).sms});
  launcher_of(plan.kernel, std::make_integer_sequence<int, MIXPREC_SHARDS>())(pass, plan, stream);
  if (op.part_depth) gemm::add_parts(op, stream);
}

}  // namespace mixprec::cuda
