// The host functions that launch the GEMM kernels.
#pragma once

#include "cuda/gemm/heuristics.hpp"
#include "cuda/runtime/context.hpp"

namespace mixprec::cuda::gemm {

// Launches a main pass. `context` is the context that `stream` belongs to.
using Launcher = void (*)(const MatmulOp& op, const Plan& plan, const Context& context, Stream stream,
                          const Workspace& workspace);

// The launcher of kernel `index` in the family whose config type is Config. A family's kernel.cu is compiled
// MIXPREC_SHARDS times, so that a build can use many cores. Shard s holds the kernels with index % MIXPREC_SHARDS == s,
// and returns null for any other index.
template <class Config, int kShard>
Launcher find_launcher(int index);

// The second kernel of split-K, which adds the splits in order and runs the epilogue. `op` is the whole GEMM, not its
// main pass.
void split_k_reduce(const MatmulOp& op, Stream stream);

#ifdef MIXPREC_SHARD
// Instantiates Entry<i> for each of a family's kCount kernels that is in this shard, and returns Entry<index>::launch.
template <template <int> class Entry, int kCount, int kIndex = MIXPREC_SHARD>
Launcher launcher_in_shard(int index) {
  if constexpr (kIndex < kCount) {
    if (index == kIndex) return Entry<kIndex>::launch;
    return launcher_in_shard<Entry, kCount, kIndex + MIXPREC_SHARDS>(index);
  } else {
    return nullptr;
  }
}
#endif

}  // namespace mixprec::cuda::gemm
