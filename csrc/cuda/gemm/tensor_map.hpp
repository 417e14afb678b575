// TMA descriptors for batches of matrices.
#pragma once

#include <cuda.h>

#include "ops/params/matmul.hpp"

namespace mixprec::cuda::gemm {

struct Extent {
  int64_t rows, columns;
};

// The map's innermost axis is whichever axis of the matrices is contiguous. A box is `box_bytes` long on that axis and
// `box_rows` long on the other, and is swizzled at a width of `box_bytes`. L2 fetches `fetch_bytes`, 128 or 256, for
// each miss. Loads of tf32 round to nearest even. Maps are cached for each thread.
CUtensorMap make_tensor_map(int device, const MatmulOp& op, const Matrices& matrices, Extent extent, int box_rows,
                            int box_bytes, int fetch_bytes = 256);

}  // namespace mixprec::cuda::gemm
