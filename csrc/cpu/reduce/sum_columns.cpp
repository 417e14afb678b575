// Pairwise sums across rows. A tile of columns is read row by row. A stack holds the subtrees that still wait for a
// right sibling, one for each bit that is set in the row's index.
#include "cpu/reduce/pairwise_sum.hpp"
#include "cpu/runtime/scratch.hpp"
#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

constexpr int kTileColumns = 1024;

struct ColumnTile {
  int64_t outer_index, segment, column;
  int columns;
};

template <DType kSource, bool kTracksRange, class Adder>
bool sum_tile(const SimdAdder<Adder> simd, const ColumnTile tile) {
  using Scalar = typename Adder::Scalar;
  using Vector = typename SimdAdder<Adder>::Vector;
  constexpr int kBytes = size_of(kSource), kWidth = SimdAdder<Adder>::kWidth;
  const SumPass& pass = simd.pass;
  const bool squares = pass.op.result == SumOp::kNorm && pass.shift == 0;
  const int64_t inner = pass.op.inner, start = tile.segment << pass.segment_shift;
  const int rows = min<int64_t>(pass.length - start, 1 << pass.segment_shift);
  const Scratch<Scalar[kColumnShift + 2][kTileColumns]> scratch;
  auto& stack = *scratch;
  Scalar* const running = stack[kColumnShift + 1];

  const auto counters = [&](int64_t row, int i) {
    return [&, row, i](int lane) { return pass.counter_of(tile.outer_index, row, tile.column + i + lane); };
  };
  const auto add = [&](Scalar* to, const Scalar* left, const Scalar* right, int64_t right_row) {
    for (int i = 0; i < tile.columns; i += kWidth)
      store(to + i, simd.add(load<Vector>(left + i), load<Vector>(right + i), counters(right_row, i)));
    return to;
  };

  RangeTracker range;
  for (int row = 0; row < rows; ++row) {
    const int64_t position = (tile.outer_index * pass.length + start + row) * inner + tile.column;
    const char* const from = pass.source.data + position * kBytes;
    const int height = __builtin_ctz(~row);
    Scalar* sums = stack[height];
    for (int i = 0; i < tile.columns; i += kWidth) {
      __builtin_prefetch(from + (2 * inner + i) * kBytes, 0, 2);
      const Vector x = simd.template load_partial<kSource>(from + i * kBytes, tile.columns - i);
      if (kTracksRange) range.add(x);
      const Vector term = simd.term(x, squares, counters(start + row, i));
      store(sums + i, height ? simd.add(load<Vector>(stack[0] + i), term, counters(start + row, i)) : term);
    }
    for (int level = 1; level < height; ++level) add(sums, stack[level], sums, start + (row >> level << level));
    if (!pass.is_scan && row < rows - 1) continue;

    for (int level = height + 1; row >> level; ++level)
      if (row >> level & 1) sums = add(running, stack[level], sums, start + (row >> level << level));
    if (!pass.is_scan) {
      if (kTracksRange && !range.float32_suffices()) return false;
      simd.put_totals((tile.outer_index * pass.segments() + tile.segment) * inner + tile.column, sums, tile.columns);
      break;
    }
    for (int i = 0; i < tile.columns; i += kWidth) {
      Vector sum = load<Vector>(sums + i);
      pass.for_each_subtree(tile.outer_index, tile.segment, tile.column + i, [&](int64_t at, int64_t right_row) {
        constexpr DType kTotals = sizeof(Scalar) == 4 ? DType::kFp32 : DType::kFp64;
        const Vector left = simd.template load_partial<kTotals>(pass.subtrees + at * sizeof(Scalar), tile.columns - i);
        sum = simd.add(left, sum, counters(right_row, i));
      });
      simd.put_running(position + i, sum, tile.columns - i);
    }
  }
  return true;
}

}  // namespace

void sum_columns(const SumPass& pass) {
  const int64_t inner = pass.op.inner, tiles_across = ceil_div(inner, kTileColumns), segments = pass.segments();
  const int64_t grain = ceil_div(kTaskElements, min<int64_t>(inner, kTileColumns) << pass.segment_shift);
  parallel_for(pass.op.outer * segments * tiles_across, grain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t column = index % tiles_across * kTileColumns;
      const ColumnTile tile{index / tiles_across / segments, index / tiles_across % segments, column,
                            int(min<int64_t>(kTileColumns, inner - column))};
      visit_adder(pass, [&]<DType kSource, bool kTracksRange>(auto adder) {
        return sum_tile<kSource, kTracksRange>(SimdAdder<decltype(adder)>{pass, adder}, tile);
      });
    }
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
