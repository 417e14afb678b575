// Instantiates row_kernel for the norms and their gradients.
#include "cuda/rowwise/row_kernel.cuh"
#include "numerics/rowwise/norm.hpp"

namespace mixprec::cuda {
namespace {

template <class Program>
RowKernel kernel_of(RowKind kind, DType storage) {
  switch (kind) {
    case RowKind::kRegister: return kernel_for<Program, RowKind::kRegister>(storage);
    case RowKind::kSmemByChannel: return kernel_for<Program, RowKind::kSmemByChannel>(storage);
    default: return kernel_for<Program, RowKind::kSmemByColumn>(storage);
  }
}

}  // namespace

RowKernel norm_kernel(RowKind kind, DType storage) { return kernel_of<Norm>(kind, storage); }
RowKernel norm_backward_kernel(RowKind kind, DType storage) { return kernel_of<NormBackward>(kind, storage); }

}  // namespace mixprec::cuda
