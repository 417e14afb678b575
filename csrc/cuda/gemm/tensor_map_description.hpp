// TMA descriptors for any array of five axes.
#pragma once

#include <cuda.h>

#include "numerics/dtype.hpp"

namespace mixprec::cuda::gemm {

// Every argument of cuTensorMapEncodeTiled that varies, and the device. Axes are listed innermost first.
struct TensorMapDescription {
  static constexpr int kRank = 5;

  char* data;
  int64_t sizes[kRank], strides[kRank - 1];  // The innermost axis is contiguous, and has no stride.
  int16_t box_bytes, box[3];                 // A box is swizzled at its width, and is 1 long on the outermost axis.
  int16_t steps[2] = {1, 1};                 // A load takes every step-th element of the second and third axes.
  int fetch_bytes;                           // What L2 fetches for each miss: 128 or 256.
  DType type;
  int device;
};

// Loads of tf32 round to nearest even. Maps are cached for each thread.
CUtensorMap tensor_map_of(TensorMapDescription description);

}  // namespace mixprec::cuda::gemm
