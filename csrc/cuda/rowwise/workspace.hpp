// The row-wise and elementwise operations on a GPU, and their workspace. The rules of cuda/cuda.hpp apply.
#pragma once

#include "cuda/runtime/runtime.hpp"
#include "ops/params/rowwise.hpp"

namespace mixprec::cuda {

constexpr int kTotalWorkspaceBytes = 1 << 15;

// The workspace that `rowwise` needs for this op in the stream's context. It ignores op.workspace.
int64_t rowwise_workspace_bytes(const RowwiseOp& op, Stream stream);

void rowwise(const RowwiseOp& op, Stream stream);
void elementwise(const ElementwiseOp& op, Stream stream);

}  // namespace mixprec::cuda
