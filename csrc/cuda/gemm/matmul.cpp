#include <array>
#include <stdexcept>
#include <utility>

#include "cuda/cuda.hpp"
#include "cuda/gemm/launchers.hpp"

namespace mixprec::cuda {
namespace {

template <int... kShard>
gemm::Launcher launcher_of(int kernel, std::integer_sequence<int, kShard...>) {
  using namespace gemm;
  const Family family = kKernels[kernel].family;
  const int shard = kernel % MIXPREC_SHARDS;
#ifndef MIXPREC_WITHOUT_sm90
  if (family == Family::kSm90) return std::array{find_launcher<Family::kSm90, kShard>...}[shard](kernel);
#endif
#ifndef MIXPREC_WITHOUT_sm80
  if (family == Family::kSm80) return std::array{find_launcher<Family::kSm80, kShard>...}[shard](kernel);
#endif
  throw std::runtime_error("this build of mixprec has no products for this GPU");
}

}  // namespace

void matmul(const MatmulOp& op, int capability, Stream stream) {
  const MatmulOp pass = gemm::main_pass(op);
  const Context context = context_of(stream);
  const gemm::Plan plan = gemm::choose_plan(pass, {capability, context.sms});
  launcher_of(plan.kernel, std::make_integer_sequence<int, MIXPREC_SHARDS>())(pass, plan, context, stream);
  if (op.k_per_split) gemm::split_k_reduce(op, stream);
}

}  // namespace mixprec::cuda
