// What the planner tells a family's cost rules, and the units in which they answer.
#pragma once

#include "ops/params/matmul.hpp"

namespace mixprec::cuda::gemm {

// The cost model counts K in steps of this many bytes.
constexpr int kStepBytes = 128;

// What one SM can do in one clock, and the smem that it has. The defaults are estimates.
struct Rates {
  double tensor;                  // The tensor cores' outputs times bytes of K.
  double l2_bytes, memory_bytes;  // The SM's equal share of the bandwidth of L2 and of global memory.
  int smem_capacity;
  double fetch_bytes = 48;     // The most that it can read from L2, when the other SMs leave it that.
  double epilogue_bytes = 32;  // The output that it finishes and stores.
  double load_latency = 1500;  // In clocks.
  // Traffic that is not the bottleneck still counts at these weights, because it draws power and never overlaps
  // perfectly.
  double l2_weight = 0.05, memory_weight = 0.05;

  // CUDA keeps 1 KiB of smem for each CTA.
  constexpr int ctas_that_fit(int smem_bytes) const { return smem_capacity / (smem_bytes + 1024); }
};

struct Gpu {
  int capability, sms;
};

struct Shape {
  int64_t m, n, matrices, groups;
};

// Everything that a plan depends on.
struct Problem : Shape {
  int64_t k_bytes;   // The length of K, of one split of it, or of its average group.
  int64_t k_groups;  // The groups that cut K, or 0. They count among the matrices too.
  int64_t splits;    // The pieces into which split-K has cut K, or 1. They count among the matrices too.
  int64_t columns_per_scale;
  int instruction;
  DType output;
  Accumulation accumulation;
  bool long_partials;  // Whether a partial sum covers more than kScaleBlockK elements of K.
  bool grouped;
  bool aligned;  // Whether the output's rows start on 16-byte boundaries.
  bool has_c;
  Gpu gpu;
};

}  // namespace mixprec::cuda::gemm
