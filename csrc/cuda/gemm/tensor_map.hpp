// TMA descriptors for matrices.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace mixprec::cuda::gemm {

// A matrix with contiguous rows. The data and the row stride are multiples of 16 bytes.
struct MappedMatrix {
  const void* data;
  int element_bytes;
  int64_t rows, columns, row_stride_bytes;
};

enum class Swizzle { kNone, k128Bytes };

CUtensorMap make_tensor_map(const MappedMatrix& matrix, int box_rows, int box_columns, Swizzle swizzle);

}  // namespace mixprec::cuda::gemm
