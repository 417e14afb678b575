// The kernel for a few rows of A, where reading the weights takes most of the time. Vectors run along K, and each
// vector of weights is decoded in a register and multiplied by every row at once.
#pragma once

#include "cpu/gemm/native/tile.hpp"
#include "cpu/runtime/scratch.hpp"
#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

constexpr int kFewRows = 8;
// The rows whose accumulators fit in registers. More rows decode the weights again, from the cache.
constexpr int kRowsPerPass = kLanes == 16 ? 8 : 4;

template <int kDistance = kLanes / 2>
MIXPREC_INLINE float sum_of_lanes(F32 vector) {
  if constexpr (kDistance == 0)
    return vector[0];
  else
    return sum_of_lanes<kDistance / 2>(vector + shuffle<opposite_lane<kDistance>>(vector, vector));
}

struct FewRowsScratch {
  static constexpr int kDepth = 8192;  // The elements of K in a range. A's part stays in L2.

  F32 a[kDepth / kLanes * kFewRows];  // The rows of a pass take turns, a vector each.
  float sums[kFewRows][kMostTileColumns];

  F32* pass_from(int row) { return a + row * (kDepth / kLanes); }

  // Rows that the band lacks are zeros.
  void load_a(const Tile& tile, int rows, int64_t begin, int64_t count, int64_t padded_count, bool interleaves) {
    const int pass_rows = min(rows, kRowsPerPass);
    WideTypes::visit(tile.op.a_type, [&]<DType kType>() {
      for (int row = 0; row < rows; ++row) {
        const int64_t present = row < tile.band.rows ? count : 0;
        const char* const from = tile.band.a + (present ? row : 0) * tile.op.a_stride + begin * size_of(kType);
        F32* const to = pass_from(row - row % pass_rows) + row % pass_rows;
        for (int64_t i = 0; i < padded_count; i += kLanes) {
          const F32 values = load_up_to<kType>(from + i * size_of(kType), present - i);
          to[i / kLanes * pass_rows] = interleaves ? shuffle<interleaved_lane>(values, values) : values;
        }
      }
    });
  }
};

template <int kRows, class Weights, int kColumns>
[[gnu::noinline]] void add_dot_products(const Weights& weights, const Strip<Weights, kColumns>& strip, const F32* a,
                                        Prefetcher ahead, float* sums) {
  F32 acc[kRows][kColumns] = {};
  const auto take = [&](auto values) MIXPREC_INLINE_LAMBDA {
    F32 b[kColumns];
    MIXPREC_UNROLL
    for (int column = 0; column < kColumns; ++column) b[column] = values(column);
    MIXPREC_UNROLL
    for (int row = 0; row < kRows; ++row) {
      MIXPREC_UNROLL
      for (int column = 0; column < kColumns; ++column)
        acc[row][column] = multiply_add(a[row], b[column], acc[row][column]);
    }
    a += kRows;
  };
  strip.walk(weights, take,
             [&]() MIXPREC_INLINE_LAMBDA { ahead.advance<kColumns * Strip<Weights, kColumns>::kStepBytes>(); });
  MIXPREC_UNROLL
  for (int row = 0; row < kRows; ++row) {
    MIXPREC_UNROLL
    for (int column = 0; column < kColumns; ++column)
      sums[row * kMostTileColumns + column] += sum_of_lanes(acc[row][column]);
  }
}

// Returns whether every sum was finite.
template <class Weights, int kRows = kFewRows>
bool multiply_few_rows(const Weights& weights, const Tile& tile) {
  if constexpr (kRows > 1)
    if (tile.band.rows <= kRows / 2) return multiply_few_rows<Weights, kRows / 2>(weights, tile);
  constexpr int kPassRows = min(kRows, kRowsPerPass);
  constexpr int kColumns = kPassRows < kRowsPerPass ? 4 : kLanes == 16 ? 3 : 2;
  static_assert(kMostTileColumns % kColumns == 0);
  const Scratch<FewRowsScratch> memory;
  FewRowsScratch& scratch = *memory;
  const int padded_columns = round_up(round_up(tile.columns, kColumns), kLanes);
  for (int row = 0; row < kRows; ++row) memset(scratch.sums[row], 0, padded_columns * sizeof(float));

  for (int64_t begin = 0; begin < tile.op.k; begin += FewRowsScratch::kDepth) {
    if (begin) poll_interrupt();
    const KRange<Weights> range(tile.op, begin, FewRowsScratch::kDepth);
    scratch.load_a(tile, kRows, begin, range.count, range.padded_count(), Weights::kIsInterleaved);
    for (int column = 0; column < tile.columns; column += kColumns)
      range.template for_each_strip<kColumns>(tile, column, [&](const auto& strip, int64_t offset) {
        for (int top = 0; top < kRows; top += kPassRows)
          add_dot_products<kPassRows>(weights, strip, scratch.pass_from(top) + offset / kLanes * kPassRows,
                                      range.prefetcher(tile, column + kColumns), &scratch.sums[top][column]);
      });
  }
  bool is_finite = true;
  for (int row = 0; row < tile.band.rows; ++row) is_finite &= finish_row(tile, row, scratch.sums[row]);
  return is_finite;
}

}  // namespace mixprec::cpu::MIXPREC_ISA
