#include "cuda/rowwise/row_kernel.cuh"
#include "numerics/rowwise/norm.hpp"

namespace mixprec::cuda {
namespace {

template <class Program>
RowKernel kernel_of(RowKind kind, DType storage) {
  switch (kind) {
    case RowKind::kHeld: return kernel_for<Program, RowKind::kHeld>(storage);
    case RowKind::kStagedByChannel: return kernel_for<Program, RowKind::kStagedByChannel>(storage);
    default: return kernel_for<Program, RowKind::kStagedByColumn>(storage);
  }
}

}  // namespace

RowKernel norm_kernel(RowKind kind, DType storage) { return kernel_of<Norm>(kind, storage); }
RowKernel norm_backward_kernel(RowKind kind, DType storage) { return kernel_of<NormBackward>(kind, storage); }

}  // namespace mixprec::cuda
