// The arguments of the transposing Hadamard transform, which are the same for both back ends.
#pragma once

#include "numerics/hadamard.hpp"
#include "ops/params/cast_quantize.hpp"

namespace mixprec {

// Row j of the target is column j of the source, padded with zeros to whole runs, with each run transformed.
struct HadamardOp {
  Elements source;  // A contiguous matrix of fp32, bf16 or fp16 that is not empty.
  int64_t rows, columns;
  uint16_t* target;  // A contiguous bf16 matrix, aligned to 16 bytes.

  MIXPREC_INLINE int64_t runs() const { return ceil_div(rows, kHadamardSize); }
  MIXPREC_INLINE uint16_t* target_run(int64_t column, int64_t run) const {
    return target + (column * runs() + run) * kHadamardSize;
  }
};

}  // namespace mixprec
