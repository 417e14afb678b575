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

// The rows of C, and each operand's rows or 16-bit columns, are contiguous and start on 16-byte boundaries. In a
// grouped GEMM, A must have contiguous rows. Groups of K need contiguous rows if they are padded, and otherwise
// contiguous columns. `capability` chooses the family of kernels. The mma.sync family needs its tf32 operands already
// rounded. Float32 operands come from split_into_tf32, and are promoted; their lengths along K count its words.
void matmul(const MatmulOp& op, int capability, Stream stream, const Workspace& workspace);

// *offset = (*counter)++, on the device, so that each replay of a graph gets a new Philox offset.
void next_philox_offset(uint64_t* counter, uint64_t* offset, Stream stream);

}  // namespace mixprec::cuda
