#pragma once

#include "cuda/runtime/runtime.hpp"
#include "ops/params/hadamard.hpp"

namespace mixprec::cuda {

// The rules of cuda/cuda.hpp apply.
void hadamard_transpose(const HadamardOp& op, Stream stream);

}  // namespace mixprec::cuda
