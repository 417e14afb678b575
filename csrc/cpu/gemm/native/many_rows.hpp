// The kernel for many rows of A, where the arithmetic takes most of the time. Vectors run along M, and single weights
// are broadcast, so the weights need no transposing: a few rows at a time are decoded into a panel in L1. Each range of
// A is transposed once for the tile, and stays in L2.
//
// A and the panel are held as words. A word is one float32 or, for AVX512-BF16's dot product, two bf16 that are
// neighbours along K.
#pragma once

#include "cpu/gemm/native/tile.hpp"
#include "cpu/runtime/scratch.hpp"
#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

// The accumulators take three quarters of the registers.
#if defined(__AVX512F__) || !defined(__x86_64__)
constexpr int kPanelRows = 12;
#else
constexpr int kPanelRows = 6;
#endif
constexpr int kSliverVectors = 2, kSliverRows = kSliverVectors * kLanes;
constexpr int kRangeWords = 256;
static_assert(kMostTileColumns % kPanelRows == 0 && kMostBandRows % kSliverRows == 0);

// The padding keeps rows out of each other's cache sets.
struct ManyRowsScratch {
  F32 a[kMostBandRows / kSliverRows]
       [kRangeWords * kSliverVectors];  // A sliver's rows for one word of K, then the next.
  float panel[kPanelRows][kRangeWords + 16];
  float sums[kMostTileColumns][kMostBandRows + 16];
  float rows[kLanes][kMostTileColumns + 16];
};

enum class Words { kFloats, kPairs };

// Whether AVX512-BF16 is built and present.
bool has_pair_products();

// Each of these returns false if pairs cannot serve: their dot product flushes subnormal operands and sums to zero.
bool load_slivers(const Tile& tile, Words words, int64_t begin, int64_t count, int64_t padded_count,
                  ManyRowsScratch& scratch);
bool round_to_pairs(const float* values, int64_t count, float* pairs);

// Adds A times the panel to the sums from `column` on.
void multiply_panel(Words words, int64_t rows, int64_t depth_words, int column, Prefetcher ahead,
                    ManyRowsScratch& scratch);

// Returns whether every sum was finite.
bool finish_tile(const Tile& tile, ManyRowsScratch& scratch);

template <class Weights>
MIXPREC_INLINE void decode_row(const Weights& weights, const Tile& tile, const KRange<Weights>& range, int column,
                               float* row) {
  range.template for_each_strip<1>(tile, column, [&](const auto& strip, int64_t offset) MIXPREC_INLINE_LAMBDA {
    float* to = row + offset;
    const auto take = [&](auto values) MIXPREC_INLINE_LAMBDA {
      store(to, in_order<Weights>(values(0)));
      to += kLanes;
    };
    strip.walk(weights, take, [] {});
  });
}

// Returns false, with the sums unfinished, if pairs cannot serve.
template <class Weights>
bool sum_many_rows(const Weights& weights, const Tile& tile, Words words, ManyRowsScratch& scratch) {
  const int per_word = words == Words::kPairs ? 2 : 1;
  for (int column = 0; column < round_up(round_up(tile.columns, kPanelRows), kLanes); ++column)
    memset(scratch.sums[column], 0, round_up(tile.band.rows, kLanes) * sizeof(float));

  for (int64_t begin = 0; begin < tile.op.k; begin += kRangeWords * per_word) {
    if (begin) poll_interrupt();
    const KRange<Weights> range(tile.op, begin, kRangeWords * per_word);
    const int64_t depth = range.padded_count();
    if (!load_slivers(tile, words, begin, range.count, depth, scratch)) return false;
    for (int column = 0; column < tile.columns; column += kPanelRows) {
      for (int row = 0; row < kPanelRows; ++row) {
        alignas(kVectorBytes) float unrounded[2 * kRangeWords];
        decode_row(weights, tile, range, column + row, words == Words::kPairs ? unrounded : scratch.panel[row]);
        if (words == Words::kPairs && !round_to_pairs(unrounded, depth, scratch.panel[row])) return false;
      }
      multiply_panel(words, tile.band.rows, depth / per_word, column, range.prefetcher(tile, column + kPanelRows),
                     scratch);
    }
  }
  return true;
}

// Returns whether every sum was finite.
template <class Weights>
bool multiply_many_rows(const Weights& weights, const Tile& tile) {
  const Scratch<ManyRowsScratch> memory;
  if (!tile.op.may_round_b || !has_pair_products() || !sum_many_rows(weights, tile, Words::kPairs, *memory))
    sum_many_rows(weights, tile, Words::kFloats, *memory);
  return finish_tile(tile, *memory);
}

}  // namespace mixprec::cpu::MIXPREC_ISA
