// The arguments of D = A * B^T, and the index arithmetic that every back end shares.
#pragma once

#include "numerics/dtype.hpp"
#include "numerics/epilogue.hpp"
#include "ops/params/groups.hpp"

namespace mixprec {

// TMA has five axes: a matrix takes two, and the batch the other three. Split-K uses the first batch axis for its
// splits, and a grouped GEMM uses the last for its groups. If the groups cut K, the axis between holds a group's place
// along K.
constexpr int kBatchAxes = 3, kSplitAxis = 0, kPlaceAxis = 1, kGroupAxis = kBatchAxes - 1;

// The position of one matrix in a batch.
struct BatchCoord {
  int index[kBatchAxes];
};

// A batch of matrices. Strides are in bytes, and are 0 along an axis that is broadcast.
struct Matrices {
  char* data;  // Null if the GEMM does not have this operand.
  DType type;
  int64_t batch_strides[kBatchAxes], row_stride, column_stride;

  MIXPREC_INLINE char* address(const BatchCoord& batch_coord, int64_t row, int64_t column) const {
    int64_t offset = row * row_stride + column * column_stride;
    for (int axis = 0; axis < kBatchAxes; ++axis) offset += batch_coord.index[axis] * batch_strides[axis];
    return data + offset;
  }

  MIXPREC_INLINE bool has_contiguous_rows() const { return column_stride == size_of(type); }

  // Whether rows are contiguous, and each row starts on a multiple of `bytes`, which is a power of two.
  MIXPREC_INLINE bool has_aligned_rows(int bytes) const {
    uint64_t bits = reinterpret_cast<uintptr_t>(data) | row_stride;
    for (const int64_t stride : batch_strides) bits |= stride;
    return has_contiguous_rows() && bits % bytes == 0;
  }
};

// A or B. The columns of both run along K.
struct Operand {
  Matrices values;
  Matrices scales;  // Float32, with one column for each kScaleBlockK elements of K.
  int64_t rows_per_scale;

  // The row's type is a parameter because a GPU divides a 32-bit integer much faster than a 64-bit one.
  template <class Row>
  MIXPREC_INLINE const char* scale_address(const BatchCoord& batch_coord, Row row, int64_t k) const {
    return scales.address(batch_coord, row / Row(rows_per_scale), k / kScaleBlockK);
  }

  template <class Row>
  MIXPREC_INLINE float scale(const BatchCoord& batch_coord, Row row, int64_t k = 0) const {
    return scales.data ? *reinterpret_cast<const float*>(scale_address(batch_coord, row, k)) : 1.0f;
  }
};

// out = scale * (A * B^T) + bias + C, for A [m, k] and B [n, k]. Every length is positive.
struct MatmulOp {
  Operand a, b;
  Matrices out;
  Matrices bias;  // One row, with a row stride of 0.
  Matrices c;     // The values to accumulate into: `out` itself, or a copy of it.
  int batch[kBatchAxes];
  int64_t m, n, k;
  Accumulation accumulation;
  int64_t promote_every;  // The elements of K in each partial sum. kChained ignores it.
  Groups groups;          // Runs of rows, each with its own B and bias. Rows after the last group have neither.
  int64_t k_per_split;    // A multiple of kScaleBlockK below k, or 0 if K is not split.
  Matrices partials;      // On a GPU, float32 scratch for each split's result, with rows aligned to 16 bytes.
  // On a GPU, runs of K, each summed into its own matrix along kGroupAxis. `k` counts their padding. A scale that is
  // constant within each group has a stride along kPlaceAxis, where a padded group has the number of its first block.
  KGroups k_groups;

  MIXPREC_INLINE int64_t matrices() const { return int64_t(batch[0]) * batch[1] * batch[2]; }

  MIXPREC_INLINE BatchCoord batch_coord(unsigned matrix) const {
    const unsigned outer = matrix / batch[2];
    return {{int(outer / batch[1]), int(outer % batch[1]), int(matrix % batch[2])}};
  }

  MIXPREC_INLINE bool scales_at_end() const {
    return accumulation != Accumulation::kBlockScaled && (a.scales.data || b.scales.data);
  }
};

}  // namespace mixprec
