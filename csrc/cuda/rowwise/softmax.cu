// Instantiates row_kernel for softmax, log-softmax, cross-entropy and their gradients.
#include "cuda/rowwise/row_kernel.cuh"
#include "numerics/rowwise/softmax.hpp"

namespace mixprec::cuda {
namespace {

template <class Program>
RowKernel kernel_of(RowKind kind, DType storage) {
  return kind == RowKind::kRegister ? kernel_for<Program, RowKind::kRegister>(storage)
                                    : kernel_for<Program, RowKind::kSmem>(storage);
}

}  // namespace

RowKernel softmax_kernel(RowFunction function, RowKind kind, DType storage) {
  switch (function) {
    case RowFunction::kSoftmax: return kernel_of<Softmax>(kind, storage);
    case RowFunction::kSoftmaxBackward: return kernel_of<SoftmaxBackward>(kind, storage);
    case RowFunction::kLogSoftmax: return kernel_of<LogSoftmax>(kind, storage);
    case RowFunction::kLogSoftmaxBackward: return kernel_of<LogSoftmaxBackward>(kind, storage);
    case RowFunction::kCrossEntropy:
      return kind == RowKind::kThread ? kernel_for<CrossEntropy, RowKind::kThread>(storage)
                                      : kernel_of<CrossEntropy>(kind, storage);
    default: return kernel_of<CrossEntropyBackward>(kind, storage);
  }
}

}  // namespace mixprec::cuda
