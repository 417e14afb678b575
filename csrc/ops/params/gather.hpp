// The arguments of a row gather, and its index arithmetic, which both back ends share.
#pragma once

#include "numerics/lanes.hpp"

namespace mixprec {

// Row i of the contiguous target is row indices[i] / rows_per_index of the source.
struct GatherOp {
  const char* source;
  int64_t row_stride, column_stride;  // In bytes.
  char* target;
  int64_t columns;
  int item_bytes;
  const char* indices;  // Contiguous.
  int index_bytes;      // 4 or 8.
  int64_t count;
  int64_t limit, rows_per_index;  // Indices run from -limit to limit - 1, and a negative one counts from the end.

  // Null for an index that is out of range. Such a row is filled with ones, which is NaN in every type of scale.
  MIXPREC_INLINE const char* source_row(int64_t i) const {
    const int64_t given =
        index_bytes == 4 ? reinterpret_cast<const int32_t*>(indices)[i] : reinterpret_cast<const int64_t*>(indices)[i];
    const int64_t row = given < 0 ? given + limit : given;
    return row >= 0 && row < limit ? source + row / rows_per_index * row_stride : nullptr;
  }
};

}  // namespace mixprec
