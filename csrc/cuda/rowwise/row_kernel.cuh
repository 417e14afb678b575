// The one kernel behind softmax, the norms, cross-entropy and their gradients. It has three parts:
//   Program    The arithmetic, from numerics/rowwise, which the CPU shares.
//   Row        Where the row is kept between passes: RegisterRow, SmemRow or ThreadRow.
//   RowGroup   The threads that share a row, and their reductions.
//
// The RowPlan fixes the order of every sum, so results repeat bit for bit.
#pragma once

#include "cuda/rowwise/register_row.cuh"
#include "cuda/rowwise/smem_row.cuh"
#include "cuda/rowwise/thread_row.cuh"

namespace mixprec::cuda {

// The register limit sets the occupancy. With 128 registers an SM holds one of the largest CTAs, with 80 three of half
// that size, and with 64 two of the largest. With 32 it reaches its limit of threads.
template <class Program>
constexpr int row_registers(RowKind kind) {
  if (kind == RowKind::kSmemByColumn || (kind == RowKind::kRegister && Program::kHasWeights)) return 128;
#if __CUDA_ARCH__ < 900
  if (Program::kComputesWgrad) return 128;  // With fewer, it would spill.
#endif
  if (kind == RowKind::kThread) return 32;
  return Program::kReadsDy ? 80 : 64;
}

template <class Program, RowKind kKind, DType kStorage>
__global__ void __maxnreg__(row_registers<Program>(kKind))
    row_kernel(const __grid_constant__ RowwiseOp op, const __grid_constant__ RowPlan plan) {
  extern __shared__ uint4 smem_vecs[];
  __shared__ RowGroup::SharedStorage smem;
  using Row = std::conditional_t<
      kKind == RowKind::kRegister, RegisterRow<Program, kStorage>,
      std::conditional_t<kKind == RowKind::kThread, ThreadRow<Program, kStorage>, SmemRow<Program, kStorage, kKind>>>;
  RowGroup row_group(plan, smem);
  Row(op, plan, row_group, reinterpret_cast<char*>(smem_vecs)).run();
}

template <class Program, RowKind kKind>
RowKernel kernel_for(DType storage) {
  RowKernel found;
  WideTypes::visit(storage, [&]<DType kStorage>() { found = row_kernel<Program, kKind, kStorage>; });
  return found;
}

}  // namespace mixprec::cuda
