// Pairwise sums across rows. A band of columns is read row by row, and a stack holds the subtrees that still wait for
// a right sibling: one for each bit set in the row's number.
#include "cpu/reduce/pairwise_sum.hpp"
#include "cpu/runtime/scratch.hpp"
#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

constexpr int kBand = 1024;

struct Patch {
  int64_t slab, segment, column;
  int columns;
};

template <DType kSource, bool kWatched, class Adder>
bool sum_patch(const Adding<Adder> adding, const Patch patch) {
  using Scalar = typename Adder::Scalar;
  using Vector = typename Adding<Adder>::Vector;
  constexpr int kBytes = size_of(kSource), kWidth = Adding<Adder>::kWidth;
  const SumPass& pass = adding.pass;
  const bool squares = pass.op.result == SumOp::kNorm && pass.shift == 0;
  const int64_t inner = pass.op.inner, start = patch.segment << pass.segment_shift;
  const int rows = min<int64_t>(pass.length - start, 1 << pass.segment_shift);
  const Scratch<Scalar[kColumnShift + 2][kBand]> room;
  auto& stack = *room;
  Scalar* const running = stack[kColumnShift + 1];

  const auto counters = [&](int64_t row, int i) {
    return [&, row, i](int lane) { return pass.counter_of(patch.slab, row, patch.column + i + lane); };
  };
  const auto add = [&](Scalar* to, const Scalar* left, const Scalar* right, int64_t right_row) {
    for (int i = 0; i < patch.columns; i += kWidth)
      store(to + i, adding.add(load<Vector>(left + i), load<Vector>(right + i), counters(right_row, i)));
    return to;
  };

  RangeWatch range;
  for (int row = 0; row < rows; ++row) {
    const int64_t position = (patch.slab * pass.length + start + row) * inner + patch.column;
    const char* const from = pass.source.data + position * kBytes;
    const int height = __builtin_ctz(~row);
    Scalar* sums = stack[height];
    for (int i = 0; i < patch.columns; i += kWidth) {
      __builtin_prefetch(from + (2 * inner + i) * kBytes, 0, 2);
      const Vector x = adding.template load_partial<kSource>(from + i * kBytes, patch.columns - i);
      if (kWatched) range.see(x);
      const Vector term = adding.term(x, squares, counters(start + row, i));
      store(sums + i, height ? adding.add(load<Vector>(stack[0] + i), term, counters(start + row, i)) : term);
    }
    for (int level = 1; level < height; ++level) add(sums, stack[level], sums, start + (row >> level << level));
    if (!pass.is_scan && row < rows - 1) continue;

    for (int level = height + 1; row >> level; ++level)
      if (row >> level & 1) sums = add(running, stack[level], sums, start + (row >> level << level));
    if (!pass.is_scan) {
      if (kWatched && !range.is_ordinary()) return false;
      adding.put_totals((patch.slab * pass.segments() + patch.segment) * inner + patch.column, sums, patch.columns);
      break;
    }
    for (int i = 0; i < patch.columns; i += kWidth) {
      Vector sum = load<Vector>(sums + i);
      pass.for_each_subtree(patch.slab, patch.segment, patch.column + i, [&](int64_t at, int64_t right_row) {
        constexpr DType kTotals = sizeof(Scalar) == 4 ? DType::kFp32 : DType::kFp64;
        const Vector left =
            adding.template load_partial<kTotals>(pass.subtrees + at * sizeof(Scalar), patch.columns - i);
        sum = adding.add(left, sum, counters(right_row, i));
      });
      adding.put_running(position + i, sum, patch.columns - i);
    }
  }
  return true;
}

}  // namespace

void sum_columns(const SumPass& pass) {
  const int64_t inner = pass.op.inner, bands = ceil_div(inner, kBand), segments = pass.segments();
  const int64_t grain = ceil_div(kTaskElements, min<int64_t>(inner, kBand) << pass.segment_shift);
  parallel_for(pass.op.outer * segments * bands, grain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t column = index % bands * kBand;
      const Patch patch{index / bands / segments, index / bands % segments, column,
                        int(min<int64_t>(kBand, inner - column))};
      visit_adder(pass, [&]<DType kSource, bool kWatched>(auto adder) {
        return sum_patch<kSource, kWatched>(Adding<decltype(adder)>{pass, adder}, patch);
      });
    }
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
