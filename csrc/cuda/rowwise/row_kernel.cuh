// The one kernel of all row functions.
#pragma once

#include "cuda/rowwise/register_row.cuh"
#include "cuda/rowwise/smem_row.cuh"
#include "cuda/rowwise/thread_row.cuh"

namespace mixprec::cuda {

// With 128 registers the largest block fits on an SM, with 80 three of half its size, and with 64 two of the largest.
// With 32 an SM has all of its threads.
template <class Program>
constexpr int row_registers(RowKind kind) {
  if (kind == RowKind::kStagedByColumn || (kind == RowKind::kHeld && Program::kHasWeights)) return 128;
#if __CUDA_ARCH__ < 900
  if (Program::kGathers) return 128;  // It would spill.
#endif
  if (kind == RowKind::kByLane) return 32;
  return Program::kReadsDy ? 80 : 64;
}

template <class Program, RowKind kKind, DType kStorage>
__global__ void __maxnreg__(row_registers<Program>(kKind))
    row_kernel(const __grid_constant__ RowwiseOp op, const __grid_constant__ RowPlan plan) {
  extern __shared__ uint4 slots[];
  __shared__ Team::Shared shared;
  using Row = std::conditional_t<
      kKind == RowKind::kHeld, HeldRow<Program, kStorage>,
      std::conditional_t<kKind == RowKind::kByLane, LaneRow<Program, kStorage>, StagedRow<Program, kStorage, kKind>>>;
  Team team(plan, shared);
  Row(op, plan, team, reinterpret_cast<char*>(slots)).run();
}

template <class Program, RowKind kKind>
RowKernel kernel_for(DType storage) {
  RowKernel found;
  WideTypes::visit(storage, [&]<DType kStorage>() { found = row_kernel<Program, kKind, kStorage>; });
  return found;
}

}  // namespace mixprec::cuda
