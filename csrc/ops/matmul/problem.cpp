#include "ops/matmul/problem.hpp"

#include "ops/cast.hpp"
#include "ops/quantize.hpp"

namespace mixprec::ops {

bool GemmOperand::scales_vary_along_k() const {
  if (!block || block->columns == BlockShape::kWholeAxis || has_one_scale_per_group) return false;
  return block->columns == kScaleBlockK || block->columns < k();
}

GemmOperand GemmOperand::transposed() const {
  return {name,   data.transposed(),    dtype,       block ? scales->transposed() : scales, ops::transposed(block),
          format, packing.transposed(), tensor_scale};
}

GemmOperand GemmOperand::of_group(int64_t group) const {
  if (data.ndim() == 2) return *this;
  return {name, data.at(group), dtype, block ? scales->at(group) : scales, block, format, packing, tensor_scale};
}

void GemmOperand::fetch(OpContext& ctx) {
  if (data.device == ctx.device()) return;
  data = ctx.fetch(data);
  if (scales) scales = ctx.fetch(*scales);
  if (tensor_scale) tensor_scale = ctx.fetch(*tensor_scale);
}

void GemmOperand::recode(OpContext& ctx, DType to) {
  data = once_per_matrix(data, [&](const TensorView& distinct) { return convert(ctx, distinct, to); });
  dtype = to;
}

void GemmOperand::decode(OpContext& ctx, DType to) {
  if (dtype == to && !scales) return;
  if (packing.axis ? packing.axis == -2 : !data.is_contiguous() && data.transposed().is_contiguous()) {
    GemmOperand as_stored = transposed();
    as_stored.decode(ctx, to);
    *this = as_stored.transposed();
  } else if (scales) {
    const TensorView decoded = ctx.scratch(shape(), to);
    const Encoding encoding = format->is_plain_fp8() ? Encoding{} : Encoding{format, packing, tensor_scale};
    dequantize_into(ctx, {data, *scales, block, encoding}, to, decoded);
    *this = {name, decoded, decoded.dtype()};
    decode(ctx, to);  // Only tf32 is left to round.
  } else {
    recode(ctx, to);
  }
}

void GemmProblem::sum_nothing(OpContext& ctx) {
  const ItemType& half = item_type(DType::kFp16);
  a = {"a", ctx.zeros(out.shape.without_last(1) + Dims{1}, half), DType::kFp16};
  b = {"b", ctx.zeros({out.shape[-1], 1}, half), DType::kFp16};
  compute = compute == DType::kFp64 ? DType::kFp64 : DType::kFp16;
  accumulation = Accumulation::kChained;
  promote_every = k_per_split = 0;
  k_groups.reset();
}

Dims batch_strides(const TensorView& stack, int axes) {
  Dims strides = Dims::zeros(axes);
  for (int from_end = 1; from_end <= stack.ndim() - 2; ++from_end)
    if (stack.shape[-2 - from_end] > 1) strides[-from_end] = stack.strides[-2 - from_end];
  return strides;
}

}  // namespace mixprec::ops
