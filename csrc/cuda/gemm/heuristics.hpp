// Choosing a kernel, a cluster and a tile order for a product. Plain host code, with no CUDA in it.
#pragma once

#include <optional>
#include <vector>

#include "cuda/gemm/configs.hpp"
#include "cuda/gemm/raster_order.hpp"

namespace mixprec::cuda::gemm {

struct Gpu {
  int capability, sms;

  Family family() const { return capability == 90 ? Family::kSm90 : Family::kSm80; }
  bool has_fp8() const { return capability >= 89; }
};

struct Plan {
  int kernel;  // Into kKernels.
  int stages;
  RasterOrder order;
  double wave_efficiency;  // Tiles, over the SMs times the rounds that they take.
  double clocks;           // Estimated; only good for comparing plans.
};

// What the tensor cores are asked for: `op` itself or, if K is split, each part's totals as a batch.
MatmulOp main_pass(const MatmulOp& op);

RasterOrder make_order(const MatmulOp& op, int tile_m, int tile_n, Cluster cluster, int sms);

// Every way to run a main pass, cheapest first. All of them give the same bits.
std::vector<Plan> candidate_plans(const MatmulOp& op, Gpu gpu);

// The cheapest, unless one is forced; remembered for the next such product. Throws if there is none.
Plan choose_plan(const MatmulOp& op, Gpu gpu);

// For tests and sweeps: makes this thread's products take one kernel and cluster, or fail.
struct Choice {
  int kernel;
  Cluster cluster;
  int stages;        // 0 for the model's.
  int raster_width;  // Likewise. A band is no wider than the output.
};
void force_choice(std::optional<Choice> choice);

}  // namespace mixprec::cuda::gemm
