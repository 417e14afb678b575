// D = A * B^T with a GPU's bits. Each task owns a tile of D and walks K in steps of 32, decoding
// both operands as it goes, so nothing is allocated and no result depends on the tiling.
#include "cpu/block_sum.hpp"
#include "cpu/kernels.hpp"
#include "cpu/thread_pool.hpp"

namespace mixprec::cpu::MIXPREC_LEVEL {
namespace {

constexpr int kStep = 32;  // Every block length and promotion interval divides it or is a multiple.
constexpr int kTileRows = 96, kTileColumns = 64, kTileVectors = kTileColumns / kLanes;
static_assert(kTileColumns % kGroup == 0);

struct SplitRow {
  alignas(64) float significands[kStep];
  alignas(64) int32_t exponents[kStep];
};

// Up to kStep elements of one row, padded with zeros, in the order that the core takes them.
void split_row(const Operand& operand, int64_t row, int64_t k, int64_t count, const TensorCore& core, SplitRow& to) {
  const Type type = operand.type;
  const char* from = operand.data + row * operand.row_stride_bytes + k * size_of(type);
  char staged[kStep * 4];
  if (count < kStep || core.adds_sum_last) {
    memset(staged, 0, sizeof staged);
    if (core.adds_sum_last)
      for (int i = 0; i < count; ++i) staged[i / 4 * 2 + i % 2 + (i & 2) * 8] = from[i];
    else
      memcpy(staged, from, count * size_of(type));
    from = staged;
  }
  const int min_exponent = format_of(core.widens_fp8 ? Type::kFp16 : type).min_exponent();
  CastTargets::visit(type, [&]<Type kType>() {
    for (int i = 0; i < kStep; i += kLanes) {
      const Split parts = split(load_values<kType>(from + i * size_of(kType)), min_exponent);
      store(to.significands + i, parts.significand);
      store(to.exponents + i, parts.exponent);
    }
  });
}

class Tile {
 public:
  Tile(const MatmulOp& op, const TensorCore& core, int64_t row, int64_t column)
      : op_(op),
        core_(core),
        row_(row),
        column_(column),
        rows_(lesser<int64_t>(kTileRows, op.m - row)),
        columns_(lesser<int64_t>(kTileColumns, op.n - column)) {}

  void compute(const float* addend) {
    memset(chains_, 0, rows_ * sizeof chains_[0]);
    memset(totals_, 0, rows_ * sizeof totals_[0]);
    for (int i = 0; addend && i < rows_; ++i)
      memcpy(chains_[i], addend + (row_ + i) * op_.n + column_, columns_ * sizeof(float));

    const bool chained = op_.accumulation == Accumulation::kChained;
    for (int64_t k = 0; k < op_.k; k += kStep) {
      multiply_step(k, lesser<int64_t>(kStep, op_.k - k));
      if (!chained && ((k + kStep) % op_.promote_every == 0 || k + kStep >= op_.k)) promote_chains(k / kScaleDepth);
    }
    if (chained) memcpy(totals_, chains_, rows_ * sizeof totals_[0]);
    if (op_.accumulation != Accumulation::kBlockScaled)
      with_scales(0, [](F32& total, F32&, F32 scale) { total = apply_scale(total, scale); });
    WideTypes::visit(op_.out_type, [&]<Type kOut>() { write<kOut>(); });
  }

 private:
  void multiply_step(int64_t k, int64_t count) {
    for (int i = 0; i < rows_; ++i) split_row(op_.a, row_ + i, k, count, core_, a_[i]);
    for (int v = 0; v * kLanes < columns_; ++v) {
      SplitRow rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)  // Lanes past the edge repeat its last column, and are not written.
        split_row(op_.b, column_ + lesser(v * kLanes + lane, columns_ - 1), k, count, core_, rows[lane]);
      Split b[kStep];
      for (int i = 0; i < kStep; ++i)
        for (int lane = 0; lane < kLanes; ++lane)
          b[i].significand[lane] = rows[lane].significands[i], b[i].exponent[lane] = rows[lane].exponents[i];
      switch (core_.block_products) {
        case 4: multiply_panel<4>(v, b); break;
        case 8: multiply_panel<8>(v, b); break;
        case 16: multiply_panel<16>(v, b); break;
        default: multiply_panel<32>(v, b);
      }
    }
  }

  // Rows are the inner loop: their chains are independent, so they hide each other's latency.
  template <int kProducts>
  [[gnu::noinline]] void multiply_panel(int v, const Split* b) {
    const TensorCore core = core_;
    F32 sums[kTileRows];
    for (int i = 0; i < rows_; ++i) sums[i] = core.adds_sum_last ? F32{} : chains_[i][v];
    for (int k = 0; k < kStep; k += kProducts)
      for (int i = 0; i < rows_; ++i)
        sums[i] = add_block<kProducts>(sums[i], a_[i].significands + k, a_[i].exponents + k, b + k, core);
    for (int i = 0; i < rows_; ++i) chains_[i][v] = core.adds_sum_last ? chains_[i][v] + sums[i] : sums[i];
  }

  void promote_chains(int64_t k_block) {
    if (op_.accumulation == Accumulation::kBlockScaled)
      with_scales(k_block, [](F32& total, F32& chain, F32 scale) { total = promote_scaled(total, chain, scale); });
    else
      for (int i = 0; i < rows_; ++i)
        for (int v = 0; v < kTileVectors; ++v) totals_[i][v] = promote(totals_[i][v], chains_[i][v]);
    memset(chains_, 0, rows_ * sizeof chains_[0]);
  }

  // Calls body(total, chain, sa * sb) for each vector of the tile.
  template <class Body>
  void with_scales(int64_t k_block, Body body) {
    const auto scale = [&](const Operand& operand, int64_t row) {
      return operand.scales ? *operand.scale_address(row, k_block) : 1.0f;
    };
    F32 b_scales[kTileVectors] = {};
    for (int j = 0; j < columns_; ++j) b_scales[j / kLanes][j % kLanes] = scale(op_.b, column_ + j);
    for (int i = 0; i < rows_; ++i) {
      const F32 a_scale = splat<F32>(scale(op_.a, row_ + i));
      for (int v = 0; v < kTileVectors; ++v) body(totals_[i][v], chains_[i][v], combine_scales(a_scale, b_scales[v]));
    }
  }

  template <Type kOut>
  void write() {
    constexpr int kBytes = size_of(kOut);
    for (int i = 0; i < rows_; ++i) {
      char rounded[kTileColumns * kBytes];
      for (int j = 0; j < kTileColumns; j += kGroup) {
        F32 values[kGroupVectors];
        memcpy(values, &totals_[i][j / kLanes], sizeof values);
        GroupWriter{rounded + j * kBytes, false}.put_values<kOut, true>(values, {}, nullptr);
      }
      char* to = op_.out + (row_ + i) * op_.out_row_stride_bytes + column_ * op_.out_column_stride_bytes;
      for (int j = 0; j < columns_; ++j) memcpy(to + j * op_.out_column_stride_bytes, rounded + j * kBytes, kBytes);
    }
  }

  const MatmulOp& op_;
  const TensorCore& core_;
  const int64_t row_, column_;
  const int rows_, columns_;
  SplitRow a_[kTileRows];
  F32 chains_[kTileRows][kTileVectors], totals_[kTileRows][kTileVectors];
};

}  // namespace

void matmul(const MatmulOp& op, const TensorCore& core, const float* addend) {
  const int64_t across = ceil_div(op.n, kTileColumns);
  parallel_for(ceil_div(op.m, kTileRows) * across, 1, [&](int64_t tile, int64_t) {
    Tile(op, core, tile / across * kTileRows, tile % across * kTileColumns).compute(addend);
  });
}

}  // namespace mixprec::cpu::MIXPREC_LEVEL
