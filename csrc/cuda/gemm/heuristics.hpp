// The planner, which chooses a kernel, a cluster shape and a raster order for a GEMM. It is host code with no CUDA in
// it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/gemm/cost_model.hpp"
#include "cuda/gemm/raster_order.hpp"

namespace mixprec::cuda::gemm {

struct Plan {
  int kernel;  // The kernel's number among all Families.
  int stages;
  RasterOrder order;
  bool balanced;           // Whether the last two waves are cut into equal runs of stages. See balanced_wave.hpp.
  double wave_efficiency;  // The number of tiles, divided by the number of SMs times the number of waves, or 1 if
                           // balanced.
  double clocks;           // An estimate that is good only for comparing plans.
};

// The GEMM that the tensor cores run. Without split-K it is `op` itself. With split-K it is a batch that writes each
// split's result to op.partials and has no epilogue.
MatmulOp main_pass(const MatmulOp& op);

RasterOrder make_order(const MatmulOp& op, int tile_m, int tile_n, Cluster cluster, int sms);

// What sets one plan apart from the other plans for its problem.
struct Choice {
  int kernel;
  Cluster cluster;
  int stages;        // 0 leaves it to the cost model.
  int raster_width;  // 0 leaves it to the cost model. It is clamped to the output's width.
  int balanced;      // 0 or 1. It is an int so that a Choice has no padding.

  bool operator==(const Choice&) const = default;
};
Choice choice_of(const Plan& plan);

Problem problem_of(const MatmulOp& main_pass, Gpu gpu);

// Every kernel and cluster shape that can run a problem, plain and balanced, cheapest first. All give the same bits.
std::vector<Plan> candidate_plans(const Problem& problem);

// The first of those, or nothing if no kernel supports the problem.
std::optional<Plan> cheapest_plan(const Problem& problem);

// The plans that differ from this one only in their stages, or only in their raster width.
std::vector<Plan> variants_of(const Problem& problem, const Plan& plan);

// The plan that a choice names, or nothing if it cannot run the problem. The choice may hold any numbers.
std::optional<Plan> plan_of(const Problem& problem, const Choice& choice);

// A name such as "sm90-chained-128x192-ping-pong". Unlike a kernel's number, it stays when other kernels are added.
std::string kernel_name(int kernel);

}  // namespace mixprec::cuda::gemm
