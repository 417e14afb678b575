// What the planner tells a family's cost rules, and the units in which they answer. No figure in the cost model has
// been calibrated on a GPU.
#pragma once

#include "ops/params/matmul.hpp"

namespace mixprec::cuda::gemm {

// The cost model counts K in steps of this many bytes.
constexpr int kStepBytes = 128;

// What one SM can do in one clock, from a GPU's data sheet, and the smem that it has.
struct Rates {
  double tensor;                  // The tensor cores' outputs times bytes of K.
  double l2_bytes, memory_bytes;  // The SM's equal share of the bandwidth of L2 and of global memory.
  int smem_capacity;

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
  int64_t k_bytes;  // The length of K, or of one split of it.
  int64_t splits;   // The pieces into which split-K has cut K, or 1. They count among the matrices too.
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
