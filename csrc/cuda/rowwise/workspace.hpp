// The CUDA back end of ops/params/rowwise.hpp, on the terms of cuda/cuda.hpp.
#pragma once

#include "cuda/runtime/runtime.hpp"
#include "ops/params/rowwise.hpp"

namespace mixprec::cuda {

constexpr int kTotalWorkspaceBytes = 1 << 15;

// What `rows` needs for this op in the stream's context. The op's own workspace is not looked at.
int64_t rows_workspace_bytes(const RowsOp& op, Stream stream);

void rows(const RowsOp& op, Stream stream);
void map(const MapOp& op, Stream stream);

}  // namespace mixprec::cuda
