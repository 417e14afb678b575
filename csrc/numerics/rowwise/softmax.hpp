// Softmax, log-softmax and cross-entropy. A NaN or +inf in a row, or -inf throughout it, makes the row's sum NaN, and
// with it everything that comes of the row.
#pragma once

#include "numerics/rowwise/row.hpp"

namespace mixprec {

// The logarithm of the sum of e^(x - max).
template <class Row>
MIXPREC_INLINE float log_of_sum(Row& row, float max) {
  return logarithm(row.sum([=](auto cell) { return terms(softmax_exp(cell.x - max)); })[0]);
}

struct Softmax : RowProgram {
  static constexpr bool kKeeps = true;

  template <class Row>
  MIXPREC_INLINE static void run(const RowwiseOp&, Row& row) {
    const auto exps = [max = row.max()](auto cell) { return softmax_exp(cell.x - max); };
    const float factor = average(1, row.sum_and_keep(exps));
    row.write_kept(exps, [=](auto, auto kept) { return kept * factor; });
  }
};

struct SoftmaxBackward : RowProgram {
  static constexpr bool kReadsDy = true;

  template <class Row>
  MIXPREC_INLINE static void run(const RowwiseOp&, Row& row) {
    const float expected = row.sum([](auto cell) { return terms(cell.dy * cell.x); })[0];
    row.write([=](auto cell) { return cell.x * (cell.dy - expected); });
  }
};

struct LogSoftmax : RowProgram {
  template <class Row>
  MIXPREC_INLINE static void run(const RowwiseOp&, Row& row) {
    const float max = row.max(), log = log_of_sum(row, max);
    row.write([=](auto cell) { return cell.x - max - log; });
  }
};

struct LogSoftmaxBackward : RowProgram {
  static constexpr bool kReadsDy = true;

  template <class Row>
  MIXPREC_INLINE static void run(const RowwiseOp&, Row& row) {
    const float total = row.sum([](auto cell) { return terms(cell.dy); })[0];
    row.write([=](auto cell) {
      return multiply_add(softmax_exp(min(splat<decltype(cell.x)>(89.0f), cell.x)), -total, cell.dy);
    });
  }
};

// Writes each row's loss. Reducing them is left to the back end.
struct CrossEntropy : RowProgram {
  static constexpr bool kWrites = false;

  template <class Row>
  MIXPREC_INLINE static void run(const RowwiseOp& op, Row& row) {
    const CrossEntropyArguments& loss = op.cross_entropy;
    const int64_t target = loss.target(row.index());
    const bool is_class = uint64_t(target) < uint64_t(op.columns);
    const float chosen = is_class && row.is_leader() ? value_at(op.x, row.index() * op.columns + target) : kNan;
    const float max = row.max(), log = log_of_sum(row, max);
    if (row.is_leader())
      loss.row_losses[row.index()] = target == loss.ignore_index ? 0 : canonicalize_nan(log - (chosen - max));
  }
};

struct CrossEntropyBackward : RowProgram {
  static constexpr bool kKeeps = true, kMayOverwrite = true;

  template <class Row>
  MIXPREC_INLINE static void run(const RowwiseOp& op, Row& row) {
    const CrossEntropyArguments& loss = op.cross_entropy;
    const int64_t target = loss.target(row.index());
    const bool is_class = uint64_t(target) < uint64_t(op.columns);
    float dloss = is_class ? loss.dloss.at(row.index()) : kNan;
    if (loss.reduction == Reduction::kMean) dloss = average(dloss, *loss.counted_rows);
    if (target == loss.ignore_index) dloss = 0;

    const auto exps = [max = row.max()](auto cell) { return softmax_exp(cell.x - max); };
    const float sum = row.sum_and_keep(exps);
    row.mark(is_class ? target : 0);
    row.write_kept(exps, [=, factor = average(dloss, sum)](auto cell, auto kept) {
      return (cell.marked ? kept - sum : kept) * factor;
    });
  }
};

}  // namespace mixprec
