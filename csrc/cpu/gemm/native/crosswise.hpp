// The kernel for a few rows of A where the codes run along N, as in x @ w for a C-contiguous w. Vectors run along N
// too: a few rows of codes are decoded together, each is multiplied by its element of A, and the sums stay in cache.
#pragma once

#include "cpu/gemm/native/tile.hpp"
#include "cpu/runtime/scratch.hpp"
#include "cpu/runtime/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

struct CrosswiseScratch {
  static constexpr int kDepth = 256;  // The elements of K in a partial sum. Short chains round less.

  float a[kMostCrosswiseRows][kDepth];
  F32 partial[kMostTileColumns / kLanes * kMostCrosswiseRows];  // The rows take turns, a vector each.
  float sums[kMostCrosswiseRows][kMostTileColumns];
};

template <class Weights, int kTerms>
[[gnu::noinline]] void add_multiples(const Weights& weights, const Strip<Weights, kTerms>& strip, const float* a,
                                     int64_t rows, Prefetcher ahead, F32* partial) {
  const auto take = [&](auto values) MIXPREC_INLINE_LAMBDA {
    F32 b[kTerms];
    MIXPREC_UNROLL
    for (int term = 0; term < kTerms; ++term) b[term] = values(term);
    const float* factors = a;
    for (const F32* const end = partial + rows; partial != end; ++partial, factors += CrosswiseScratch::kDepth) {
      F32 sum = *partial;
      MIXPREC_UNROLL
      for (int term = 0; term < kTerms; ++term) sum = multiply_add(splat<F32>(factors[term]), b[term], sum);
      *partial = sum;
    }
  };
  strip.walk(weights, take,
             [&]() MIXPREC_INLINE_LAMBDA { ahead.advance<kTerms * Strip<Weights, kTerms>::kStepBytes>(); });
}

// The tile starts on a step. Returns whether every sum was finite.
template <class Weights>
bool multiply_crosswise(const Weights& weights, const Tile& tile) {
  constexpr int kTerms = 4, kRowsAhead = 16;
  const PackedMatmulOp& op = tile.op;
  const int64_t rows = tile.band.rows;
  // B as it is stored, with N and K exchanged, which is how a Strip walks it.
  PackedMatmulOp stored = op;
  stored.n = op.k, stored.block_rows = op.block_k, stored.scale_row_stride = op.scale_k_stride;
  stored.k = op.n, stored.block_k = op.block_rows, stored.scale_k_stride = op.scale_row_stride;
  const KRange<Weights> columns(stored, tile.first_column, tile.columns);
  const int64_t vectors = columns.padded_count() / kLanes;

  const Scratch<CrosswiseScratch> memory;
  CrosswiseScratch& scratch = *memory;
  for (int64_t row = 0; row < rows; ++row) memset(scratch.sums[row], 0, vectors * kVectorBytes);
  for (int64_t begin = 0; begin < op.k; begin += CrosswiseScratch::kDepth) {
    if (begin) poll_interrupt();
    const int depth = min<int64_t>(CrosswiseScratch::kDepth, op.k - begin);
    WideTypes::visit(op.a_type, [&]<DType kType>() {
      for (int64_t row = 0; row < rows; ++row)
        for (int i = 0; i < depth; i += kLanes)
          store(&scratch.a[row][i],
                load_up_to<kType>(tile.band.a + row * op.a_stride + (begin + i) * size_of(kType), depth - i));
    });

    memset(scratch.partial, 0, vectors * rows * kVectorBytes);
    const Tile terms{stored, tile.band, begin, int(min<int64_t>(depth + kRowsAhead, op.k - begin))};
    int term = 0;
    const auto add = [&](const auto& strip, int64_t offset) {
      add_multiples(weights, strip, &scratch.a[0][term], rows, columns.prefetcher(terms, term + kRowsAhead),
                    scratch.partial + offset / kLanes * rows);
    };
    for (; term + kTerms <= depth; term += kTerms) columns.template for_each_strip<kTerms>(terms, term, add);
    for (; term < depth; ++term) columns.template for_each_strip<1>(terms, term, add);

    for (int64_t v = 0; v < vectors; ++v)
      for (int64_t row = 0; row < rows; ++row) {
        float* const sums = &scratch.sums[row][v * kLanes];
        store(sums, load<F32>(sums) + in_order<Weights>(scratch.partial[v * rows + row]));
      }
  }
  bool is_finite = true;
  for (int64_t row = 0; row < rows; ++row) is_finite &= finish_row(tile, row, scratch.sums[row]);
  return is_finite;
}

}  // namespace mixprec::cpu::MIXPREC_ISA
