#pragma once

#include "cuda/runtime/runtime.hpp"
#include "ops/params/gather.hpp"

namespace mixprec::cuda {

// The source's items are aligned, and are 1 or 4 bytes long. The rules of cuda/cuda.hpp apply.
void gather(const GatherOp& op, Stream stream);

}  // namespace mixprec::cuda
