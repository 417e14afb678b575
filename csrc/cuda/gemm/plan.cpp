#include "cuda/gemm/plan.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace mixprec::cuda::gemm {
namespace {

// An H100's rates, per clock.
constexpr double kTensorRowBytesPerSm = 4096;  // Outputs times bytes of K.
constexpr double kSharedBytesPerSm = 128;
constexpr double kL2Bytes = 6150;
// Estimates. Traffic costs something even where it is not the limit, because it draws power.
constexpr double kEpilogueOutputsPerSm = 16, kTrafficWeight = 0.05, kClusterLaunchClocks = 1000;

thread_local int forced_rank = 0;

Plan make_plan(const MatmulOp& op, int index, Cluster cluster, int sms) {
  const Kernel& kernel = kKernels[index];
  const int patch_m = kernel.tile_m * cluster.m, patch_n = kernel.tile_n * cluster.n;
  const int64_t patches_m = ceil_div(op.m, patch_m), patches_n = ceil_div(op.n, patch_n);
  const int64_t in_flight = std::min<int64_t>(patches_m * patches_n, sms / cluster.size());
  // The width that makes a wave square in elements, and so touches the fewest rows of A and B.
  const int64_t band_width =
      std::clamp<int64_t>(std::lround(std::sqrt(double(in_flight) * patch_m / patch_n)), 1, patches_n);

  const double outputs = kernel.tile_m * kernel.tile_n;
  const double tensor = outputs * kStageRowBytes / kTensorRowBytesPerSm;
  // TMA writes a stage once; A is read once, and B once for each slab.
  const double shared = (2 * kernel.a_bytes() + (1 + kernel.tile_m / kSlabRows) * kernel.b_bytes()) / kSharedBytesPerSm;
  const double l2 = double(in_flight) * (patch_m + patch_n) * kStageRowBytes / kL2Bytes;
  const double stage = std::max({tensor, shared, l2}) + kTrafficWeight * l2;
  const double tile = ceil_div(op.k, kernel.stage_k()) * stage + outputs / kEpilogueOutputsPerSm;
  const double clocks =
      ceil_div(patches_m * patches_n, in_flight) * tile + (cluster.size() > 1 ? kClusterLaunchClocks : 0);
  return {index, {cluster, int(patches_m), int(patches_n), int(band_width)}, clocks};
}

}  // namespace

std::vector<Plan> candidate_plans(const MatmulOp& op, int sms) {
  std::vector<Plan> plans;
  for (int index = 0; index < kKernelCount; ++index)
    for (const Cluster cluster : {Cluster{1, 1}, Cluster{2, 1}, Cluster{1, 2}})
      if (kKernels[index].serves(op) && cluster.size() <= sms) plans.push_back(make_plan(op, index, cluster, sms));
  std::ranges::stable_sort(plans, {}, &Plan::clocks);
  return plans;
}

Plan choose_plan(const MatmulOp& op, int sms) {
  const std::vector<Plan> plans = candidate_plans(op, sms);
  if (forced_rank >= int(plans.size())) throw std::invalid_argument("matmul: no GPU kernel serves these operands");
  return plans[forced_rank];
}

void force_plan_rank(int rank) { forced_rank = rank; }

}  // namespace mixprec::cuda::gemm
