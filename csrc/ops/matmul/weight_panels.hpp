// Cuts an operand into panels, so that a product never copies a whole weight. `axis` is -2 for its rows, or -1 for K.
#pragma once

#include "ops/matmul/problem.hpp"

namespace mixprec::ops {

// The elements along `axis` that share a scale, or all of them if there are no scales.
int64_t block_side(const GemmOperand& operand, int axis);

// Where the panel that starts at `begin` ends, at most `most` elements on. `most` is even. A panel covers whole blocks
// or lies within one, and splits no byte.
int64_t panel_end(const GemmOperand& operand, int axis, int64_t begin, int64_t most);
GemmOperand panel_of(const GemmOperand& operand, int axis, int64_t begin, int64_t end);

// The views of one product, or of a stack of them. The leading axes of `a` and `b` are broadcast to those of `out`.
struct GemmViews {
  TensorView a;
  GemmOperand b;
  std::optional<TensorView> bias, c;
  TensorView out;

  GemmViews rows(int64_t begin, int64_t end) const;
  GemmViews columns(int64_t begin, int64_t end) const;
  // Along the first axis of a stack. The axis is dropped if only one index is left.
  GemmViews matrices(int64_t begin, int64_t end) const;
  // How many indices of that axis have at most `most` weights in all, or else 1.
  int64_t matrices_within(int64_t most) const;
};

// Calls body(views) for each group that has rows, and returns the rows after the last group.
template <class Body>
GemmViews for_each_group(const GemmViews& all, const TensorView& ends, Body body) {
  const Groups groups = groups_of(ends);
  const int64_t rows = all.out.shape[0];
  int64_t begin = 0;
  for (int index = 0; index < groups.count; ++index)
    if (const int64_t end = groups.end(index, rows); end > begin) {
      GemmViews group = all.rows(begin, end);
      group.b = all.b.of_group(index);
      if (all.bias && all.bias->ndim() > 2) group.bias = all.bias->at(index);
      body(group);
      begin = end;
    }
  return all.rows(begin, rows);
}

}  // namespace mixprec::ops
