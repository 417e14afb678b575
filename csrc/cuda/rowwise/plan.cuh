// How the threads of the row kernel share the rows.
//
// A row belongs to a row group, which is a few lanes of a warp, a CTA, or several CTAs. Rows are cut into vectors at
// multiples of the vector's length in the whole array. So every access is aligned, and a row's first and last vector
// may be partial.
//
// Each warp of the row group takes `windows` consecutive parts of the row. Its lanes take the vectors of a part in
// turn, `steps` vectors each. A warp has one part on chip at a time, so a row is read once if `windows` is 1.
#pragma once

#include "cuda/common/fast_divmod.cuh"
#include "cuda/rowwise/storage.hpp"
#include "cuda/runtime/launch.cuh"
#include "ops/params/rowwise.hpp"

namespace mixprec::cuda {

constexpr int kMaxRowWarps = 16, kMaxClusterCtas = 16;

// The columns that a thread of a RegisterRow has in registers, and the bytes that it prefetches into smem.
constexpr int kRegisterColumns = 16, kPrefetchBytes = 128;

// Where a row is kept during its passes, and where its weights come from.
enum class RowKind : int {
  kSmem,           // The row is in smem, and has no weights.
  kRegister,       // The row is in registers. Any weights and wgrad sums stay there from one row to the next.
  kSmemByChannel,  // The row is in smem. Its channels are long, and each has a loop of its own.
  kSmemByColumn,   // The row is in smem, being too long for registers. The weights and wgrad sums stay in L2.
  kThread,         // The row is short and only read. It is in smem, and one thread takes all of it.
};

struct RowPlan {
  int lane_bits;           // A row group has 2^lane_bits lanes in each of its warps.
  int warps, ctas;         // It has `warps` warps in each of `ctas` CTAs.
  int row_groups_per_cta;  // This exceeds 1 only if a row group is at most one warp.
  FastDivmod by_ctas;
  bool clustered;  // If false, the CTAs of a row group reduce through global memory.
  int steps, windows;
  int shift_mask;  // Parts start at multiples of shift_mask + 1 elements.
  // Row group g takes rows g, g + row_groups and so on, which all have the same norm group and alignment.
  int64_t row_groups;
  int iters;
  int64_t iter_elements;

  // A ThreadRow sums its vectors in the order in which this many lanes would. It takes pitch() slots of smem.
  int virtual_lanes;
  int inverse_pitch;  // 2^20 / pitch(), rounded up. It divides a warp's slot numbers exactly.

  // For row groups that reduce through global memory: two messages for each CTA, and a counter for each row group.
  float4* messages;
  unsigned* arrivals;

  // Partial sums of dweight and dbias. The layout is [row_groups][columns], or for kSmemByChannel
  // [rows][group_channels][wgrad_slots].
  float2* sums;
  int wgrad_slots;
  int64_t group_channels;
  FastDivmod by_spatial, by_part, by_groups;

  MIXPREC_INLINE int lanes() const { return 1 << lane_bits; }
  MIXPREC_INLINE int pitch() const { return steps | 1; }
  MIXPREC_INLINE bool shares_cta() const { return row_groups_per_cta > 1; }
  int threads() const { return row_groups_per_cta * warps * lanes(); }
  int64_t grid() const { return ceil_div(row_groups, row_groups_per_cta) * ctas; }
};

// The rows that a RegisterRow's smem ring has room for. A program that computes wgrad keeps its current row there too.
MIXPREC_INLINE constexpr int prefetch_stages(DType storage, int inputs, bool computes_wgrad) {
  return kPrefetchBytes / (kRegisterColumns * size_of(storage) * inputs) + computes_wgrad;
}

using RowKernel = void (*)(RowwiseOp, RowPlan);

RowKernel softmax_kernel(RowFunction function, RowKind kind, DType storage);  // It serves cross-entropy too.
RowKernel norm_kernel(RowKind kind, DType storage);
RowKernel norm_backward_kernel(RowKind kind, DType storage);

// A kernel and all that its launch needs, but for the workspace.
struct RowLaunch {
  RowKind kind;
  RowKernel kernel;
  RowPlan plan;
  int smem_bytes;

  LaunchShape shape(cudaLaunchAttribute& attribute) const;
};

RowLaunch plan_rows(const RowwiseOp& op, Stream stream);

}  // namespace mixprec::cuda
