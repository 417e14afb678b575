// How a row function's threads share its rows.
//
// A row belongs to a team: a few lanes of a warp, a block, or several blocks. Rows are cut into chunks at multiples of
// the chunk's length in the whole array, so every access is aligned, and a row's first and last chunk may be partial.
// Each of the team's warps takes `windows` consecutive parts of the row, and its lanes take the chunks of a part in
// turn, `steps` each. One part is on chip at a time, so a row is read once if there is one window.
#pragma once

#include "cuda/common/fast_divmod.cuh"
#include "cuda/rowwise/storage.hpp"
#include "cuda/runtime/launch.cuh"
#include "ops/params/rowwise.hpp"

namespace mixprec::cuda {

constexpr int kMaxRowWarps = 16, kMaxClusterCtas = 16;

// The columns that a thread of a RegisterRow has in registers, and the bytes of shared memory that it fetches ahead.
constexpr int kRegisterColumns = 16, kPrefetchBytes = 128;

// Where a row is during its passes, and where its weights come from.
enum class RowKind : int {
  kSmem,           // In shared memory; it has no weights.
  kRegister,       // In registers, as are any weights and the sums for their gradients, from one row to the next.
  kSmemByChannel,  // Each channel is long, and has a loop of its own.
  kSmemByColumn,   // Too long to be held. The weights and the sums stay in L2.
  kThread,         // Short, and only read. It is in shared memory, and its team is one lane.
};

struct RowPlan {
  int lane_bits;           // A team has 2^lane_bits lanes in each of its warps...
  int warps, ctas;         // ...and this many warps in each of this many blocks.
  int row_groups_per_cta;  // More than 1 where each is no more than a warp.
  FastDivmod by_ctas;
  bool clustered;  // Otherwise several blocks meet in global memory.
  int steps, windows;
  int shift_mask;      // Parts start at multiples of shift_mask + 1 elements.
  int64_t row_groups;  // Team t takes rows t, t + teams and so on. They all have the same group and the same shift.
  int iters;
  int64_t iter_elements;

  // For a row by lane: its chunks are summed as so many lanes would, and it takes pitch() slots.
  int virtual_lanes;
  int inverse_pitch;  // 2^20 / pitch(), rounded up. It divides a warp's slot numbers exactly.

  // For a team whose blocks meet in global memory: two messages for each block, and a count for each team.
  float4* messages;
  unsigned* arrivals;

  // Partial sums of dweight and dbias: [teams][columns], or by channel [rows][channels of a group][slots].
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

// The rows that a RegisterRow's ring has room for. One that gathers keeps the row in hand there too.
MIXPREC_INLINE constexpr int prefetch_stages(DType storage, int inputs, bool computes_wgrad) {
  return kPrefetchBytes / (kRegisterColumns * size_of(storage) * inputs) + computes_wgrad;
}

using RowKernel = void (*)(RowwiseOp, RowPlan);

RowKernel softmax_kernel(RowFunction function, RowKind kind, DType storage);  // Cross-entropy's too.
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
