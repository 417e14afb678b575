// The arguments of the row-wise and elementwise kernels, which compute in float32 whatever dtype is stored. They are
// the same for both back ends.
//
// The operator layer (csrc/ops) has checked them. Arrays are contiguous float32, bf16 or fp16, and not empty. On a GPU
// they start on 16-byte boundaries. An output overlaps nothing, except that cross-entropy's gradient may be the logits.
#pragma once

#include "ops/params/cast_quantize.hpp"

namespace mixprec {

enum class Reduction : int { kNone, kSum, kMean };

// The gradient of a loss. It has a value for each unreduced loss if `each` is set, and is otherwise a scalar.
struct LossGradient {
  float* values;  // If null, the gradient is `number`.
  bool each;
  float number;

  MIXPREC_INLINE float at(int64_t index) const { return values ? values[each ? index : 0] : number; }
  MIXPREC_INLINE Elements as_elements() const { return {reinterpret_cast<char*>(values), DType::kFp32}; }
};

// Row r belongs to group r % groups. Its columns are that group's channels, each `spatial` columns long. A layer norm
// has one group, and a channel for each column.
struct NormArguments {
  Elements weight, bias;  // One for each channel, or null.
  float eps;
  bool centered;  // False for an RMS norm.
  int64_t groups, spatial;
  float *dweight, *dbias;  // An RMS norm has no dbias.
};

struct CrossEntropyArguments {
  const char* targets;
  int target_bytes;
  int64_t ignore_index;
  Reduction reduction;
  LossGradient dloss;
  float* loss;
  // The back end sets these two for the row programs.
  float* row_losses;
  const float* counted_rows;

  MIXPREC_INLINE int64_t target(int64_t row) const {
    return target_bytes == 8 ? reinterpret_cast<const int64_t*>(targets)[row]
                             : reinterpret_cast<const int32_t*>(targets)[row];
  }
};

enum class RowFunction : int {
  kSoftmax,
  kSoftmaxBackward,
  kLogSoftmax,
  kLogSoftmaxBackward,
  kNorm,
  kNormBackward,
  kCrossEntropy,
  kCrossEntropyBackward,
};

// A function of each row of a matrix. The gradients of the softmaxes take their output as `x`.
struct RowwiseOp {
  RowFunction function;
  Elements x, dy, out;  // An array that the function does not have is null, and has x's dtype.
  int64_t rows, columns;
  NormArguments norm;
  CrossEntropyArguments cross_entropy;
  char* workspace;  // On a GPU it has cuda::rowwise_workspace_bytes bytes.

  MIXPREC_INLINE int64_t group_channels() const { return columns / norm.spatial; }
  MIXPREC_INLINE int64_t channels() const { return norm.groups * group_channels(); }
};

enum class ElementwiseFunction : int { kExp, kLog, kPow, kSquaredError, kSquaredErrorBackward, kToFloat64 };

// A function of each element. Where squared errors are reduced, `out` is one float32 and the count may be 0.
// kToFloat64 widens a float32 result for a caller who stores float64.
struct ElementwiseOp {
  ElementwiseFunction function;
  Elements x, target, out;  // An array that the function does not have is null, and has x's dtype.
  int64_t count;
  double exponent;
  Reduction reduction;
  LossGradient dloss;
  char* workspace;  // On a GPU, a reduction needs cuda::kTotalWorkspaceBytes bytes.
};

// One element of an array whose dtype check_dtypes has found to be one of WideTypes.
MIXPREC_INLINE float value_at(Elements array, int64_t index) {
  static_assert(kListIs<WideTypes, DType::kFp32, DType::kBf16, DType::kFp16>);
  if (array.type == DType::kFp32) return reinterpret_cast<const float*>(array.data)[index];
  const int32_t code = reinterpret_cast<const uint16_t*>(array.data)[index];
  return array.type == DType::kBf16 ? decode<float>(code, format_of(DType::kBf16))
                                    : decode<float>(code, format_of(DType::kFp16));
}

}  // namespace mixprec
