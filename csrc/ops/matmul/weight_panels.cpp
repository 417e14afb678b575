#include "ops/matmul/weight_panels.hpp"

namespace mixprec::ops {

int64_t block_side(const GemmOperand& operand, int axis) {
  const int64_t length = operand.shape()[axis];
  if (!operand.block) return length;
  const int64_t side = axis == -1 ? operand.block->columns : operand.block->rows;
  return side == BlockShape::kWholeAxis ? length : std::min(side, length);
}

int64_t panel_end(const GemmOperand& operand, int axis, int64_t begin, int64_t most) {
  const int64_t length = operand.shape()[axis], side = block_side(operand, axis);
  if (side > most) return std::min({begin + most, (begin / side + 1) * side, length});
  return std::min(begin + most / side * side, length);
}

GemmOperand panel_of(const GemmOperand& operand, int axis, int64_t begin, int64_t end) {
  GemmOperand panel = operand;
  const int per_byte = operand.packing.axis == axis ? 2 : 1;
  panel.data = operand.data.sliced(axis, begin / per_byte, ceil_div(end, per_byte));
  if (per_byte == 2) panel.packing.is_odd = end % 2;
  if (const int64_t side = block_side(operand, axis); operand.block)
    panel.scales = operand.scales->sliced(axis, begin / side, ceil_div(end, side));
  return panel;
}

GemmViews GemmViews::rows(int64_t begin, int64_t end) const {
  return {a.sliced(-2, begin, end), b, bias, c ? c->sliced(-2, begin, end) : c, out.sliced(-2, begin, end)};
}

GemmViews GemmViews::columns(int64_t begin, int64_t end) const {
  return {a, panel_of(b, -2, begin, end), bias ? bias->sliced(-1, begin, end) : bias, c ? c->sliced(-1, begin, end) : c,
          out.sliced(-1, begin, end)};
}

GemmViews GemmViews::matrices(int64_t begin, int64_t end) const {
  const auto cut = [&](TensorView& stack) {
    if (stack.ndim() < out.ndim()) return;
    if (stack.shape[0] > 1) stack = stack.sliced(0, begin, end);
    if (end - begin == 1) stack = stack.at(0);
  };
  GemmViews part = *this;
  for (TensorView* stack : {&part.a, &part.b.data, &part.out}) cut(*stack);
  if (b.block) cut(*part.b.scales);
  if (bias) cut(*part.bias);
  if (c) cut(*part.c);
  return part;
}

int64_t GemmViews::matrices_within(int64_t most) const {
  if (b.data.ndim() < out.ndim() || b.data.shape[0] == 1) return 1;
  return std::max<int64_t>(most / b.shape().without_first(1).product(), 1);
}

}  // namespace mixprec::ops
