// Choosing a kernel, a cluster and a tile order for a product. Plain host code, with no CUDA in it.
#pragma once

#include <vector>

#include "cuda/gemm/kernels.hpp"
#include "cuda/gemm/scheduler.hpp"

namespace mixprec::cuda::gemm {

struct Plan {
  int kernel;  // Into kKernels.
  TileOrder order;
  double clocks;  // Estimated; only good for comparing plans.
};

// Every way to run the product, cheapest first. All of them give the same bits.
std::vector<Plan> candidate_plans(const MatmulOp& op, int sms);

// The cheapest, or the candidate at a forced rank. Throws if no kernel serves the product.
Plan choose_plan(const MatmulOp& op, int sms);

// For tests and sweeps: makes this thread's products take the candidate at `rank`; 0 is the usual one.
void force_plan_rank(int rank);

}  // namespace mixprec::cuda::gemm
