// The CUDA back end. Each call queues work on the stream, whose device must be current, and returns.
#pragma once

#include "cuda/runtime.hpp"
#include "numerics/operations.hpp"
#include "numerics/strided.hpp"

namespace mixprec::cuda {

constexpr int kQuantizeWorkspaceBytes = 4096;

void copy(const CopyOp& op, Stream stream);
void cast(const CastOp& op, Stream stream);
void ulp(const UlpOp& op, Stream stream);
void amax(const AmaxOp& op, Stream stream);
void quantize(const QuantizeOp& op, Stream stream);  // From fp32, bf16 or fp16.
void dequantize(const DequantizeOp& op, Stream stream);

// The addend's rows, and each operand's rows or 16-bit columns, are contiguous and start on 16-byte boundaries.
// With groups, it is A's rows. `capability` chooses the family of kernels. The mma.sync one takes tf32 already rounded.
void matmul(const MatmulOp& op, int capability, Stream stream);

// *ticket = (*counter)++
void take_ticket(uint64_t* counter, uint64_t* ticket, Stream stream);

}  // namespace mixprec::cuda
