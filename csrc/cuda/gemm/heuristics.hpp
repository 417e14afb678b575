// The planner, which chooses a kernel, a cluster shape and a raster order for a GEMM. It is host code with no CUDA in
// it.
#pragma once

#include <optional>
#include <vector>

#include "cuda/gemm/cost_model.hpp"
#include "cuda/gemm/raster_order.hpp"

namespace mixprec::cuda::gemm {

struct Plan {
  int kernel;  // The kernel's number among all Families.
  int stages;
  RasterOrder order;
  double wave_efficiency;  // The number of tiles, divided by the number of SMs times the number of waves.
  double clocks;           // An estimate that is good only for comparing plans.
};

// The GEMM that the tensor cores run. Without split-K it is `op` itself. With split-K it is a batch that writes each
// split's result to op.partials and has no epilogue.
MatmulOp main_pass(const MatmulOp& op);

RasterOrder make_order(const MatmulOp& op, int tile_m, int tile_n, Cluster cluster, int sms);

// Every way to run a main pass, cheapest first. All of them give the same bits.
std::vector<Plan> candidate_plans(const MatmulOp& op, Gpu gpu);

// The cheapest plan for a main pass, unless this thread has forced a choice. Throws if no kernel supports the GEMM.
Plan choose_plan(const MatmulOp& op, Gpu gpu);

// For tests and sweeps: makes every GEMM on this thread use one kernel and cluster shape, or fail.
struct Choice {
  int kernel;
  Cluster cluster;
  int stages;        // 0 leaves it to the cost model.
  int raster_width;  // 0 leaves it to the cost model. It is clamped to the output's width.
};
void force_choice(std::optional<Choice> choice);

}  // namespace mixprec::cuda::gemm
