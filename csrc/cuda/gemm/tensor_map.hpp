// TMA descriptors for stacks of matrices.
#pragma once

#include <cuda.h>

#include "ops/params/matmul.hpp"

namespace mixprec::cuda::gemm {

struct Extent {
  int64_t rows, columns;
};

// The map's lines are the matrices' rows, or their columns if those are what is contiguous. A box is `box_rows`
// lines of `box_bytes`, swizzled at that width. Loads of tf32 round it to nearest even. Maps are remembered.
CUtensorMap make_tensor_map(int device, const MatmulOp& op, const Matrices& matrices, Extent extent, int box_rows,
                            int box_bytes);

}  // namespace mixprec::cuda::gemm
