// SwiGLU and its gradients, alone and as the source of the transposing quantiser. Inputs are widened to float32 in L1 a
// segment at a time, and results are rounded once as they are stored.
#include "numerics/swiglu.hpp"

#include "cpu/kernel_table.hpp"
#include "cpu/rowwise/floats.hpp"
#include "cpu/rowwise/output.hpp"
#include "cpu/runtime/scratch.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "ops/params/swiglu.hpp"

namespace mixprec::cpu::MIXPREC_ISA {
namespace {

constexpr int kSegment = 512;

// Computes up to kSegment elements from `first` on, and writes them to the outputs from `to` on. It prefetches the
// elements that lie `ahead`.
template <bool kBackward, bool kCoarse>
[[gnu::flatten]] void write_segment_as(const SwigluOp& op, int64_t first, int count, int64_t ahead,
                                       const Output (&outputs)[2], int64_t to) {
  constexpr int kInputs = 2 + kBackward, kResults = SwigluResults<F32, kBackward>::kCount;
  const Elements inputs[] = {op.gate, op.up, op.dy};
  const Lookahead next[] = {{op.gate, first + ahead}, {op.up, first + ahead}, {op.dy, first + ahead}};
  FloatBuffer<kSegment> buffers[kInputs];
  for (int input = 0; input < kInputs; ++input) widen(inputs[input], first, count, buffers[input].values);
  for (int i = 0; i < count; i += kLanes) {
    F32 values[3] = {};
    MIXPREC_UNROLL
    for (int input = 0; input < kInputs; ++input) {
      next[input].fetch(i);
      values[input] = load<F32>(buffers[input].values + i);
    }
    const auto results = swiglu_of<kBackward, kCoarse>(values[0], values[1], values[2]);
    MIXPREC_UNROLL
    for (int result = 0; result < kResults; ++result) store(buffers[result].values + i, results.of[result]);
  }
  for (int result = 0; result < kResults; ++result) outputs[result].write(buffers[result].values, to, count);
}

auto segment_writer(const SwigluOp& op) {
  if (op.is_backward()) return op.is_coarse() ? write_segment_as<true, true> : write_segment_as<true, false>;
  return op.is_coarse() ? write_segment_as<false, true> : write_segment_as<false, false>;
}

// A tile's results and codes, which stay in L2.
struct TileBuffers {
  static constexpr int64_t kRows = TileBlocks::kTileSide, kColumns = kSegment;
  alignas(64) char results[2][2 * kRows * kColumns], codes[kRows * kColumns], transposed_codes[kRows * kColumns];
};

// The part of a matrix's grid that a tile covers.
BlockGrid tile_of(BlockGrid grid, int64_t row, int64_t column) {
  grid.scales = &grid.scale(0, row / grid.block_rows, column / grid.block_columns);
  grid.rows = min(grid.rows - row, TileBuffers::kRows);
  grid.columns = min(grid.columns - column, TileBuffers::kColumns);
  grid.block_rows = min(grid.block_rows, grid.rows);
  grid.block_columns = min(grid.block_columns, grid.columns);
  return grid;
}

void copy_rows(const char* from, int64_t rows, int64_t columns, char* to, int64_t pitch) {
  for (int64_t row = 0; row < rows; ++row) memcpy(to + row * pitch, from + row * columns, columns);
}

// Quantises one tile of `whole` as a matrix of its own, from `values`. That is a single task, so it stays on this
// thread.
void quantize_tile(const QuantizeWithTransposeOp& whole, int64_t row, int64_t column, char* values,
                   TileBuffers& buffers) {
  const BlockGrid& matrix = whole.direct.grid;
  QuantizeWithTransposeOp op = whole;
  op.direct.source.data = values;
  op.direct.codes.data = buffers.codes;
  op.direct.grid = tile_of(matrix, row, column);
  op.transposed_codes = buffers.transposed_codes;
  op.transposed_grid = tile_of(whole.transposed_grid, row, column);
  quantize_with_transpose(op);
  const int64_t rows = op.direct.grid.rows, columns = op.direct.grid.columns;
  copy_rows(buffers.codes, rows, columns, whole.direct.codes.data + row * matrix.columns + column, matrix.columns);
  copy_rows(buffers.transposed_codes, columns, rows, whole.transposed_codes + column * matrix.rows + row, matrix.rows);
}

}  // namespace

void swiglu(const SwigluOp& op) {
  const Output outputs[] = {{op.results[0], op.count}, {op.results[1], op.count}};
  const auto write_segment = segment_writer(op);
  parallel_for(op.count, kTaskElements, [&](int64_t begin, int64_t end) {
    for_each_run(op.results[0], begin, end, [&](int64_t run, int64_t run_count) {
      for (int64_t first = run; first < run + run_count; first += kSegment)
        write_segment(op, first, min<int64_t>(kSegment, run + run_count - first), kRun, outputs, first);
    });
  });
}

void quantize_swiglu(const QuantizeSwigluOp& op) {
  const BlockGrid& matrix = op.quantizers[0].direct.grid;
  const int64_t across = ceil_div(matrix.columns, TileBuffers::kColumns);
  const DType type = op.swiglu.gate.type;
  const auto write_segment = segment_writer(op.swiglu);
  parallel_for(ceil_div(matrix.rows, TileBuffers::kRows) * across, 1, [&](int64_t index, int64_t) {
    const int64_t row = index / across * TileBuffers::kRows, column = index % across * TileBuffers::kColumns;
    const BlockGrid tile = tile_of(matrix, row, column);
    const Scratch<TileBuffers> scratch;
    TileBuffers& buffers = *scratch;
    const Output outputs[] = {{{buffers.results[0], type}, tile.count()}, {{buffers.results[1], type}, tile.count()}};
    for (int64_t i = 0; i < tile.rows; ++i)
      write_segment(op.swiglu, matrix.position(0, row + i, column), tile.columns, 2 * matrix.columns, outputs,
                    i * tile.columns);
    for (int result = 0; result <= op.swiglu.is_backward(); ++result)
      quantize_tile(op.quantizers[result], row, column, buffers.results[result], buffers);
  });
}

}  // namespace mixprec::cpu::MIXPREC_ISA
