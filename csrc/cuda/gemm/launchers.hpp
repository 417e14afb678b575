// Starting the kernels of a product. `op` is its main pass, except for split_k_reduce.
#pragma once

#include "cuda/gemm/heuristics.hpp"
#include "cuda/runtime/context.hpp"

namespace mixprec::cuda::gemm {

// `context` is the stream's.
using Launcher = void (*)(const MatmulOp& op, const Plan& plan, const Context& context, Stream stream);

// A family's source is compiled MIXPREC_SHARDS times, so that a build can use many cores. Shard s holds the
// kernels whose index leaves the remainder s, and returns null for the rest.
template <Family kFamily, int kShard>
Launcher find_launcher(int kernel);

// The second kernel of a split K: adds the parts in order, and does what the epilogue would have.
void split_k_reduce(const MatmulOp& op, Stream stream);

#ifdef MIXPREC_SHARD
// Entry<i>::launch for a kernel of this shard.
template <Family kFamily, template <int> class Entry, int kIndex = MIXPREC_SHARD>
Launcher launcher_in_shard(int kernel) {
  if constexpr (kIndex < kKernelCount) {
    if constexpr (kKernels[kIndex].family == kFamily)
      if (kernel == kIndex) return Entry<kIndex>::launch;
    return launcher_in_shard<kFamily, Entry, kIndex + MIXPREC_SHARDS>(kernel);
  } else {
    return nullptr;
  }
}
#endif

}  // namespace mixprec::cuda::gemm
