// Convolutions on a GPU. Each call queues work on the stream, whose device must be current, and returns.
// Float32 operands have been split into tf32 terms, and their channels count words.
#pragma once

#include "cuda/runtime/runtime.hpp"
#include "ops/params/conv.hpp"

namespace mixprec::cuda::conv {

// Whether Hopper's kernel takes this convolution on this GPU.
bool suits_tma(const ConvOp& op, int device);

// Hopper's kernel, which loads the windows by TMA. It rounds tf32 operands itself.
void multiply_by_tma(const ConvOp& op, Stream stream);

// The kernel for every GPU, which gathers the windows by cp.async. It needs its tf32 operands already rounded, and
// takes only 16-bit ones for the gradient of the weight.
void multiply_by_gather(const ConvOp& op, Stream stream);

void unfold(const UnfoldOp& op, Stream stream);

}  // namespace mixprec::cuda::conv
