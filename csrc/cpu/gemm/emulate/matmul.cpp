// Computes D = A * B^T on the CPU with the same bits as a GPU. Each task owns one tile of D and walks K in steps of 32,
// decoding both operands as it goes. Its buffers therefore have a fixed size, and no result depends on the tiling.
#include <new>

#include "cpu/gemm/emulate/mma_model.hpp"
#include "cpu/kernel_table.hpp"
#include "cpu/runtime/scratch.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "numerics/tf32x3.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

// Every tensor core's products_per_step divides kTileK, and every promotion interval is a multiple of it.
constexpr int kTileK = 32;
constexpr int kTileRows = 96, kTileColumns = 64, kTileVectors = kTileColumns / kLanes;
constexpr int kTilesPerPoll = 32;
static_assert(kTileColumns % kQuadElements == 0);

struct DecomposedRow {
  alignas(64) float significands[kTileK];
  alignas(64) int32_t exponents[kTileK];
};

// Which terms of a float32 row the tensor core gets. With both, each kStepK of one kind are followed by the other's.
enum class Terms { kHigh, kLowFirst, kHighFirst };

// Writes kTileK terms. With both kinds, `count` must be at most half of that.
void split_row(const char* from, int64_t count, Terms terms, char* to) {
  constexpr int kStepK = tf32x3::kStepK, kStepBytes = kStepK * sizeof(float);
  alignas(64) float high[kTileK] = {}, low[kTileK];
  memcpy(high, from, count * sizeof(float));
  for (int i = 0; i < kTileK; i += kLanes) {
    const auto split = tf32x3::split(load_values<DType::kFp32>(reinterpret_cast<const char*>(high + i)));
    store(high + i, split.high);
    store(low + i, split.low);
  }
  for (int step = 0; step < kTileK / kStepK; ++step) {
    const bool is_low = terms == (step % 2 ? Terms::kHighFirst : Terms::kLowFirst);
    memcpy(to + step * kStepBytes, (is_low ? low : high) + (terms == Terms::kHigh ? step : step / 2) * kStepK,
           kStepBytes);
  }
}

// Decomposes up to kTileK elements of one row, padded with zeros, in the order in which the tensor core takes them.
void decompose_row(const char* from, DType type, int64_t count, Terms terms, const TensorCore& core,
                   DecomposedRow& to) {
  char staged[kTileK * 4];
  if (type == DType::kFp32) {
    split_row(from, count, terms, staged);
    from = staged;
  } else if (count < kTileK || core.adds_sum_last) {
    memset(staged, 0, sizeof staged);
    if (core.adds_sum_last)
      for (int i = 0; i < count; ++i) staged[i / 4 * 2 + i % 2 + (i & 2) * 8] = from[i];
    else
      memcpy(staged, from, count * size_of(type));
    from = staged;
  }
  const int min_exponent = format_of(core.widens_fp8 ? DType::kFp16 : type).min_exponent();
  CastTargets::visit(type, [&]<DType kType>() {
    for (int i = 0; i < kTileK; i += kLanes) {
      const Decomposed decomposed = decompose(load_values<kType>(from + i * size_of(kType)), min_exponent);
      store(to.significands + i, decomposed.significand);
      store(to.exponents + i, decomposed.exponent);
    }
  });
}

class EmulatedTile {
 public:
  EmulatedTile(const MatmulOp& op, const TensorCore& core, BatchCoord batch_coord, int64_t row, int64_t row_end,
               int64_t column)
      : op_(op),
        core_(core),
        batch_coord_(batch_coord),
        row_(row),
        column_(column),
        rows_(min<int64_t>(kTileRows, row_end - row)),
        columns_(min<int64_t>(kTileColumns, op.n - column)) {
    memset(acc_, 0, rows_ * sizeof acc_[0]);
  }

  void multiply(const float* start) {
    multiplied_ = true;
    const int64_t k_size = op_.k_per_split ? op_.k_per_split : op_.k;
    run_split(0, k_size, start);
    for (int64_t k = k_size; k < op_.k; k += k_size) {
      memcpy(earlier_splits_, acc_, rows_ * sizeof acc_[0]);
      run_split(k, min(k_size, op_.k - k), nullptr);
      for (int i = 0; i < rows_; ++i)
        for (int v = 0; v < kTileVectors; ++v) acc_[i][v] = promote(earlier_splits_[i][v], acc_[i][v]);
    }
  }

  // The rest of the public members are those of run_epilogue's Fragment.
  template <class Steps>
  void with_vectors(Steps steps) {
    if (multiplied_) steps(*this);
  }

  template <class Steps>
  void with_output(Steps steps) {
    steps(*this);
  }

  template <class Op>
  void apply_scales(Op apply) {
    if (op_.scales_at_end())
      with_scales(0, [&](F32& acc, F32&, F32 a_scale, F32 b_scale) { acc = apply(acc, a_scale, b_scale); });
  }

  template <class Op>
  void apply_bias(Op apply) {
    if (op_.bias.data) apply_terms(op_.bias, apply);
  }

  template <class Op>
  void apply_c(Op apply) {
    if (op_.c.data) apply_terms(op_.c, apply);
  }

  void store() {
    WideTypes::visit(op_.out.type, [&]<DType kOut>() { write<kOut>(); });
  }

 private:
  using Sums = F32[kTileRows][kTileVectors];

  bool is_tf32x3() const { return op_.a.values.type == DType::kFp32; }

  void clear_partials() {
    memset(partials_, 0, rows_ * sizeof partials_[0]);
    if (is_tf32x3()) memset(cross_, 0, rows_ * sizeof cross_[0]);
  }

  void run_split(int64_t first, int64_t k_size, const float* start) {
    clear_partials();
    memset(acc_, 0, rows_ * sizeof acc_[0]);
    for (int i = 0; start && i < rows_; ++i)
      memcpy(partials_[i], start + (row_ + i) * op_.n + column_, columns_ * sizeof(float));

    const bool chained = op_.accumulation == Accumulation::kChained;
    for (int64_t k = 0; k < k_size; k += kTileK) {
      if (++k_tiles_ % kTilesPerPoll == 0) poll_interrupt();
      const int64_t count = min<int64_t>(kTileK, k_size - k);
      multiply_k_tile(partials_, first + k, count);
      for (int half = 0; is_tf32x3() && half < count; half += kTileK / 2)
        multiply_k_tile(cross_, first + k + half, min<int64_t>(kTileK / 2, count - half), Terms::kLowFirst,
                        Terms::kHighFirst);
      if (!chained && ((k + kTileK) % op_.promote_every == 0 || k + kTileK >= k_size)) promote_partials(first + k);
    }
    if (chained) memcpy(acc_, partials_, rows_ * sizeof acc_[0]);
  }

  void multiply_k_tile(Sums& partials, int64_t k, int64_t count, Terms of_a = Terms::kHigh, Terms of_b = Terms::kHigh) {
    const Matrices &a = op_.a.values, &b = op_.b.values;
    for (int i = 0; i < rows_; ++i)
      decompose_row(a.address(batch_coord_, row_ + i, k), a.type, count, of_a, core_, a_[i]);
    for (int v = 0; v * kLanes < columns_; ++v) {
      DecomposedRow rows[kLanes];
      // Lanes past the edge repeat the last column, and their results are never stored.
      for (int lane = 0; lane < kLanes; ++lane)
        decompose_row(b.address(batch_coord_, column_ + min(v * kLanes + lane, columns_ - 1), k), b.type, count, of_b,
                      core_, rows[lane]);
      Decomposed panel[kTileK];
      for (int i = 0; i < kTileK; ++i)
        for (int lane = 0; lane < kLanes; ++lane)
          panel[i].significand[lane] = rows[lane].significands[i], panel[i].exponent[lane] = rows[lane].exponents[i];
      switch (core_.products_per_step) {
        case 4: multiply_panel<4>(partials, v, panel); break;
        case 8: multiply_panel<8>(partials, v, panel); break;
        case 16: multiply_panel<16>(partials, v, panel); break;
        default: multiply_panel<32>(partials, v, panel);
      }
    }
  }

  // Rows are the inner loop, because their sums are independent and so hide each other's latency.
  template <int kProducts>
  [[gnu::noinline]] void multiply_panel(Sums& partials, int v, const Decomposed* b) {
    const TensorCore core = core_;
    F32 sums[kTileRows];
    for (int i = 0; i < rows_; ++i) sums[i] = core.adds_sum_last ? F32{} : partials[i][v];
    for (int k = 0; k < kTileK; k += kProducts)
      for (int i = 0; i < rows_; ++i)
        sums[i] = mma_step<kProducts>(sums[i], a_[i].significands + k, a_[i].exponents + k, b + k, core);
    for (int i = 0; i < rows_; ++i) partials[i][v] = core.adds_sum_last ? partials[i][v] + sums[i] : sums[i];
  }

  void promote_partials(int64_t k) {
    if (op_.accumulation == Accumulation::kBlockScaled)
      with_scales(k, [](F32& acc, F32& partial, F32 a_scale, F32 b_scale) {
        acc = promote_scaled(acc, partial, combine_scales(a_scale, b_scale));
      });
    else
      for (int i = 0; i < rows_; ++i)
        for (int v = 0; v < kTileVectors; ++v)
          acc_[i][v] = is_tf32x3() ? tf32x3::promote(acc_[i][v], partials_[i][v], cross_[i][v])
                                   : promote(acc_[i][v], partials_[i][v]);
    clear_partials();
  }

  // Calls body(accumulator, partial sum, A's scale, B's scale) for each vector of the tile.
  template <class Body>
  void with_scales(int64_t k, Body body) {
    F32 b_scales[kTileVectors] = {};
    for (int j = 0; j < columns_; ++j) b_scales[j / kLanes][j % kLanes] = op_.b.scale(batch_coord_, column_ + j, k);
    for (int i = 0; i < rows_; ++i) {
      const F32 a_scale = splat<F32>(op_.a.scale(batch_coord_, row_ + i, k));
      for (int v = 0; v < kTileVectors; ++v) body(acc_[i][v], partials_[i][v], a_scale, b_scales[v]);
    }
  }

  // Sets each accumulator to apply(accumulator, its element of `terms`). `terms` is the bias or C.
  template <class Op>
  void apply_terms(const Matrices& terms, Op apply) {
    WideTypes::visit(terms.type, [&]<DType kType>() {
      constexpr int kBytes = size_of(kType);
      char row[kTileColumns * kBytes] = {};
      for (int i = 0; i < rows_; ++i) {
        for (int j = 0; j < columns_; ++j)
          memcpy(row + j * kBytes, terms.address(batch_coord_, row_ + i, column_ + j), kBytes);
        for (int v = 0; v < kTileVectors; ++v)
          acc_[i][v] = apply(acc_[i][v], load_values<kType>(row + v * kLanes * kBytes));
      }
    });
  }

  template <DType kOut>
  void write() {
    constexpr int kBytes = size_of(kOut);
    for (int i = 0; i < rows_; ++i) {
      char rounded[kTileColumns * kBytes];
      for (int j = 0; j < kTileColumns; j += kQuadElements) {
        F32 values[kQuadVectors];
        memcpy(values, &acc_[i][j / kLanes], sizeof values);
        QuadWriter{rounded + j * kBytes, false}.put_values<kOut, true>(values, {}, nullptr);
      }
      char* to = op_.out.address(batch_coord_, row_ + i, column_);
      for (int j = 0; j < columns_; ++j) memcpy(to + j * op_.out.column_stride, rounded + j * kBytes, kBytes);
    }
  }

  const MatmulOp& op_;
  const TensorCore& core_;
  const BatchCoord batch_coord_;
  const int64_t row_, column_;
  const int rows_, columns_;
  int64_t k_tiles_ = 0;
  bool multiplied_ = false;  // It stays false for the rows after the last group.
  DecomposedRow a_[kTileRows];
  Sums partials_, acc_;
  Sums cross_;           // The partial sums of float32 operands' cross products.
  Sums earlier_splits_;  // The sum of the splits before the current one.
};

}  // namespace

// The loop visits each group and then the rows after the last group, whose product is zero. A dense GEMM has no groups,
// so it takes one pass, over all of its rows.
void matmul(const MatmulOp& op, const TensorCore& core, const float* start) {
  const int64_t tiles_n = ceil_div(op.n, kTileColumns);
  for (int64_t group = 0, row = 0; row < op.m; ++group) {
    const int64_t row_end = max(row, op.groups.end(group, op.m));
    const int64_t tiles = ceil_div(row_end - row, kTileRows) * tiles_n;
    const bool in_group = group < op.groups.count;
    parallel_for(tiles * op.matrices(), 1, [&](int64_t index, int64_t) {
      BatchCoord batch_coord = op.batch_coord(index / tiles);
      if (in_group) batch_coord.index[kGroupAxis] = group;
      const Scratch<EmulatedTile> scratch;
      EmulatedTile& tile = *new (&*scratch) EmulatedTile(
          op, core, batch_coord, row + index % tiles / tiles_n * kTileRows, row_end, index % tiles_n * kTileColumns);
      if (in_group || !op.groups.ends) tile.multiply(start);
      run_epilogue(tile);
    });
    row = row_end;
  }
}

}  // namespace mixprec::cpu::MIXPREC_ISA
