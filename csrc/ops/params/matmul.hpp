// The arguments of D = A * B^T, and the index arithmetic that every back end shares.
#pragma once

#include "numerics/dtype.hpp"
#include "numerics/epilogue.hpp"

namespace mixprec {

// With a matrix's own two, as many axes as TMA has. The parts of a split K take the first, and groups the last.
constexpr int kBatchAxes = 3, kSplitAxis = 0, kGroupAxis = kBatchAxes - 1;

// One matrix of a stack.
struct BatchCoord {
  int index[kBatchAxes];
};

// A stack of matrices. Strides are in bytes, and 0 along an axis that is broadcast.
struct Matrices {
  char* data;  // Null where the product has no such thing.
  DType type;
  int64_t batch_strides[kBatchAxes], row_stride, column_stride;

  MIXPREC_INLINE char* address(const BatchCoord& batch_coord, int64_t row, int64_t column) const {
    int64_t offset = row * row_stride + column * column_stride;
    for (int axis = 0; axis < kBatchAxes; ++axis) offset += batch_coord.index[axis] * batch_strides[axis];
    return data + offset;
  }

  MIXPREC_INLINE bool has_contiguous_rows() const { return column_stride == size_of(type); }

  // Whether rows are contiguous, and each starts on a multiple of `bytes`, a power of two.
  MIXPREC_INLINE bool has_aligned_rows(int bytes) const {
    uint64_t bits = reinterpret_cast<uintptr_t>(data) | row_stride;
    for (const int64_t stride : batch_strides) bits |= stride;
    return has_contiguous_rows() && bits % bytes == 0;
  }
};

// One side of the product. Its columns run along K.
struct Operand {
  Matrices values;
  Matrices scales;  // A column for each kScaleBlockK of K.
  int64_t rows_per_scale;

  // A GPU passes a 32-bit row, which is much the quicker to divide.
  template <class Row>
  MIXPREC_INLINE const char* scale_address(const BatchCoord& batch_coord, Row row, int64_t k) const {
    return scales.address(batch_coord, row / Row(rows_per_scale), k / kScaleBlockK);
  }

  template <class Row>
  MIXPREC_INLINE float scale(const BatchCoord& batch_coord, Row row, int64_t k = 0) const {
    return scales.data ? *reinterpret_cast<const float*>(scale_address(batch_coord, row, k)) : 1.0f;
  }
};

// Runs of rows, each with its own B and bias. The rows after the last run have neither.
struct Groups {
  const char* ends;  // Null for an ordinary product.
  int end_bytes;     // 4 or 8.
  int count;

  // Clamped to the matrix. A group also ends no earlier than those before it, which is the caller's to keep.
  MIXPREC_INLINE int64_t end(int group, int64_t rows) const {
    if (group >= count) return rows;
    const int64_t given =
        end_bytes == 4 ? reinterpret_cast<const int32_t*>(ends)[group] : reinterpret_cast<const int64_t*>(ends)[group];
    return min(max<int64_t>(given, 0), rows);
  }
};

// Every length is positive.
struct MatmulOp {
  Operand a, b;
  Matrices out;
  Matrices bias;  // Its row stride is 0.
  Matrices c;     // What the output held, to accumulate: `out` itself, or a copy.
  int batch[kBatchAxes];
  int64_t m, n, k;
  Accumulation accumulation;
  int64_t promote_every;  // Products per partial sum, unless chained.
  Groups groups;
  int64_t k_per_split;  // A multiple of kScaleBlockK below k, or 0 if K is not split.
  Matrices partials;    // On a GPU, float32 scratch for each part's totals, with rows aligned to 16 bytes.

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
