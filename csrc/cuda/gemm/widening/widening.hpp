// The GEMM of 16-bit activations A by quantised weights B, which widens the weights in registers. This header needs no
// CUDA toolkit.
#pragma once

#include "cuda/runtime/runtime.hpp"
#include "numerics/quant_format.hpp"
#include "ops/params/matmul.hpp"

namespace mixprec::cuda::gemm::widening {

// What a MatmulOp does not say about B. Its `b.values` are rows of bytes, and `b.scales` has a column for each block.
struct Weights {
  Scheme scheme;
  int block_k;                // The values of a row that share a scale, or 0 for all of them.
  const float* tensor_scale;  // Null if the scheme has none.
};

// Whether the kernels take blocks of this length.
bool takes_blocks(const QuantFormat& format, int64_t block_k);

// Whether the kernels should beat widening into memory first, where each matrix of B meets about `rows` rows of A.
bool beats_panels(int64_t rows);

// The rows of A, of B and of C are contiguous, and start on 16-byte boundaries. `capability` says whether to use TMA.
void matmul(const MatmulOp& op, const Weights& weights, int capability, Stream stream);

// For tests and benchmarks: what this thread's products do in place of the heuristics' choice. Zero forces nothing.
struct Forced {
  int tile_m = 0, stages = 0;  // Either one also forces the kernels where panels would be cheaper.
  int64_t panel_bytes = 0;     // Forces panels of about this size.
  int teams = 0;               // Of consumer warps, where a kernel has the choice.
};
inline thread_local Forced forced;

}  // namespace mixprec::cuda::gemm::widening
