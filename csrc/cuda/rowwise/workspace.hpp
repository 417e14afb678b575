// The CUDA back end of ops/params/rowwise.hpp, on the terms of cuda/cuda.hpp.
#pragma once

#include "cuda/runtime/runtime.hpp"
#include "ops/params/rowwise.hpp"

namespace mixprec::cuda {

constexpr int kTotalWorkspaceBytes = 1 << 15;

// What `rows` needs for this op in the stream's context. The op's own workspace is not looked at.
int64_t rowwise_workspace_bytes(const RowwiseOp& op, Stream stream);

void rowwise(const RowwiseOp& op, Stream stream);
void elementwise(const ElementwiseOp& op, Stream stream);

}  // namespace mixprec::cuda
