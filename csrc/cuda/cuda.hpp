// The CUDA back end. Each call queues work on the stream, whose device must be current, and returns.
#pragma once

#include "cuda/runtime/runtime.hpp"
#include "ops/params/copy.hpp"
#include "ops/params/entry_points.hpp"
#include "ops/params/matmul.hpp"

namespace mixprec::cuda {

#define MIXPREC_DECLARE_ON_GPU(name, Op) void name(const Op& op, Stream stream);
MIXPREC_FOR_EACH_OPERATION(MIXPREC_DECLARE_ON_GPU)
void copy(const CopyOp& op, Stream stream);

// The addend's rows, and each operand's rows or 16-bit columns, are contiguous and start on 16-byte boundaries.
// With groups, it is A's rows. `capability` chooses the family of kernels. The mma.sync one takes tf32 already rounded.
void matmul(const MatmulOp& op, int capability, Stream stream);

// *ticket = (*counter)++
void next_philox_offset(uint64_t* counter, uint64_t* offset, Stream stream);

}  // namespace mixprec::cuda
