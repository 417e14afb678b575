// A product that has passed every check, as the back ends get it.
#pragma once

#include <functional>

#include "ops/matmul/matmul.hpp"

namespace mixprec::ops {

// A stack of matrices whose rows run along K: `a` as given, or `b` transposed.
//
// For a weight of shape (N, K), `quantize` gives this layout, and matmul(x, q.T) brings it here unchanged:
//   codes    C-contiguous bytes, (N, K) or for 4 bits (N, ceil(K / 2)). Rows have no padding, so they start on 16 bytes
//            only if K allows it.
//   scales   (blocks down, blocks across). They are C-contiguous with no padding for the block and integer formats, so
//   a
//            row's scales are neighbours along K. For fp8 they lie as Tiling says: column by column for blocks of one
//            row. With one scale for the tensor, `block` is empty and `scales` has no axes.
// A user may build a Quantized from arrays with any strides and alignment, so a kernel's caller must check both.
struct GemmOperand {
  const char* name;
  TensorView data;  // Read its bytes only by `format` if that is set: its item need not be a DType.
  DType dtype;      // That of `data`, or tf32. Block and integer formats say e4m3, since they are promoted as fp8 is.
  std::optional<TensorView> scales;        // Of format->scale.
  Block block;                             // It counts values, not bytes.
  const QuantFormat* format = nullptr;     // Set exactly when there are scales.
  Packing packing;                         // An axis of -1 means that the pairs lie along K.
  std::optional<TensorView> tensor_scale;  // One float32, if format->has_tensor_scale.
  // For a GroupedQuantized: whether K is in the padded layout, and whether a group's blocks all repeat one scale.
  bool is_padded = false, has_one_scale_per_group = false;

  Dims shape() const { return packing.values_in(data.shape); }
  int64_t rows() const { return packing.values_along(-2, data.shape[-2]); }
  int64_t k() const { return packing.values_along(-1, data.shape[-1]); }
  bool scales_vary_along_k() const;

  GemmOperand transposed() const;
  GemmOperand of_group(int64_t group) const;  // Indexed along its leading axis, if it has one.
  void fetch(OpContext& ctx);

  // Rounds its elements to another type, and keeps its scales.
  void recode(OpContext& ctx, DType to);
  // Makes it plain values of another type: scales are applied, and the values are rounded to nearest.
  void decode(OpContext& ctx, DType to);
};

// No length is zero, and all but `out` are on the device that computes.
struct GemmProblem {
  GemmOperand a, b;
  std::optional<DType> compute;  // What both operands become before they are multiplied. Empty if they stay fp8.
  Accumulation accumulation = Accumulation::kChained;
  int64_t promote_every = 0, k_per_split = 0;
  std::optional<TensorView> bias;  // As matrices of one row.
  bool accumulate = false;
  std::optional<TensorView> ends;  // With groups, the leading axis of b and of the bias counts them, if there is one.
  TensorView out;
  std::optional<KGroups> k_groups;  // With these, a and b are matrices, and the leading axis of `out` counts groups.

  // For a product with nothing to sum: one product of zeros gives the same.
  void sum_nothing(OpContext& ctx);
};

// Calls `multiply` once on a GPU, with the operands laid out for their groups, and on the CPU once for each group.
void multiply_k_groups(OpContext& ctx, GemmProblem& problem, const std::function<void(GemmProblem&)>& multiply);

// Runs the CPU's own kernels on 16-bit or quantised weights. Returns false if they do not take this product.
bool multiply_packed(OpContext& ctx, const GemmProblem& problem);

// Decodes the operands, and calls NumPy's BLAS.
void multiply_by_blas(OpContext& ctx, const GemmProblem& problem, Blas& blas);

// Gives a tensor core's bits: on the call's GPU or, with a model, on the CPU.
void multiply_on_tensor_cores(OpContext& ctx, GemmProblem& problem, std::optional<cpu::Gpu> model);

// The strides of a stack's leading axes, broadcast to `axes` of them.
Dims batch_strides(const TensorView& stack, int axes);

// change(stack), without repeating the work for a matrix that is broadcast.
template <class Change>
TensorView once_per_matrix(const TensorView& stack, Change change) {
  const int axes = stack.ndim() - 2;
  TensorView distinct = stack;
  for (int axis = 0; axis < axes; ++axis)
    if (stack.strides[axis] == 0) distinct.shape[axis] = 1;
  const TensorView changed = change(distinct);
  return changed.restrided(stack.shape, batch_strides(changed, axes) + changed.strides.without_first(axes));
}

}  // namespace mixprec::ops
