// Sums, means, norms and running sums. A naive or Kahan sum is serial, so one thread takes each line. A pairwise sum
// runs the passes that numerics/summation.hpp plans.
#include "cpu/kernel_table.hpp"
#include "cpu/reduce/pairwise_sum.hpp"
#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

// Calls body(outer_index, column, item) for each of `items` work items on each line.
template <class Body>
void parallel_lines(const SumOp& op, int64_t items, int64_t terms_per_item, Body body) {
  parallel_for(op.outer * items * op.inner, ceil_div(kTaskElements / 16, terms_per_item),
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) body(i / op.inner / items, i % op.inner, i / op.inner % items);
               });
}

struct Backend {
  int segment_shift(const SumPass& pass) const {
    return min(ceil_log2(pass.length), pass.op.inner == 1 ? kRowShift : kColumnShift);
  }

  void run(const SumPass& pass) const { pass.op.inner == 1 ? sum_rows(pass) : sum_columns(pass); }

  void merge(const SumPass& scan, int64_t groups, int64_t stride) const {
    parallel_lines(scan.op, groups, 1 << kSubtreeShift, [&](int64_t outer_index, int64_t column, int64_t group) {
      scan.adder == SumPass::kFloat
          ? merge_subtrees(scan, FloatAdder{}, outer_index, column, group, stride)
          : merge_subtrees(scan, FormatAdder{scan.op.accumulator}, outer_index, column, group, stride);
    });
  }
};

void long_serial_sum(const SumOp& op, int64_t outer_index, int64_t column) {
  SerialCarry carry;
  for (int64_t begin = 0; begin < op.length; begin += kTaskElements) {
    poll_interrupt();
    carry = serial_sum(op, outer_index, column, begin, min(begin + kTaskElements, op.length), carry);
  }
}

}  // namespace

void sum(const SumOp& op) {
  if (op.method == SumOp::kPairwise && op.length > 0) return pairwise_sum(op, Backend{});
  if (op.length > kTaskElements)
    return parallel_lines(op, 1, op.length, [&](int64_t outer_index, int64_t column, int64_t) {
      long_serial_sum(op, outer_index, column);
    });
  parallel_lines(op, 1, op.length + 1, [&](int64_t outer_index, int64_t column, int64_t) {
    serial_sum(op, outer_index, column, 0, op.length);
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
