// Quantize and dequantize walk a BlockGrid in panels. A panel is one scale block high, and as many whole blocks wide as
// fit in kRun elements. If one block is wider than that, each row of its panel takes several runs.
#pragma once

#include "cpu/runtime/thread_pool.hpp"
#include "cpu/simd/vec_io.hpp"

namespace mixprec::cpu::MIXPREC_ISA {

struct Panel {
  int64_t batch, down, across;  // The coordinates of the panel's first block.
  int64_t blocks;
  int64_t position;  // The flat index of the panel's first element.
  int64_t rows, columns;
};

// Each task constructs a Worker from `op`, which owns that task's buffers, and calls it with each of the task's panels.
template <class Worker, class Op>
void parallel_panels(const Op& op) {
  const BlockGrid& grid = op.grid;
  const int64_t down = grid.blocks_down(), across = grid.blocks_across();
  const int64_t panel_blocks = min(max<int64_t>(kRun / grid.block_columns, 1), across);
  const int64_t panels_across = ceil_div(across, panel_blocks);
  const int64_t grain = ceil_div(kTaskElements, grid.block_rows * grid.block_columns * panel_blocks);
  parallel_for(grid.batches * down * panels_across, grain, [&](int64_t begin, int64_t end) {
    Worker worker(op);
    Panel panel{begin / panels_across / down, begin / panels_across % down, begin % panels_across * panel_blocks};
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = panel.down * grid.block_rows, column = panel.across * grid.block_columns;
      panel.blocks = min(panel_blocks, across - panel.across);
      panel.position = grid.position(panel.batch, row, column);
      panel.rows = min(grid.block_rows, grid.rows - row);
      panel.columns = min(panel.blocks * grid.block_columns, grid.columns - column);
      worker(panel);
      if ((panel.across += panel_blocks) < across) continue;
      panel.across = 0;
      if (++panel.down == down) panel.down = 0, ++panel.batch;
    }
    finish_streaming();
  });
}

// Expands one factor per block (a scale or a multiplier) to a factor for each element of a run.
class RunFactors {
 public:
  void spread(const float* factors, int64_t blocks, int64_t block_columns) {
    // A single block may be wider than a run, or end inside a quad.
    if (blocks == 1) block_columns = round_up(min<int64_t>(block_columns, kRun), kQuadElements);
    per_element_ = block_columns % kQuadElements != 0;
    const int64_t repeats = per_element_ ? block_columns : block_columns / kQuadElements;
    for (int64_t block = 0; block < blocks; ++block)
      for (int64_t i = 0; i < repeats; ++i) values_[block * repeats + i] = factors[block];
    if (per_element_) memset(values_ + blocks * repeats, 0, kQuadElements * sizeof(float));
  }

  // Loads the quad at element i and passes each vector, with its factors, through `apply`.
  template <DType kSource, class Apply>
  MIXPREC_INLINE void load_quad(const char* from, int64_t i, F32 (&values)[kQuadVectors], Apply apply) const {
    F32 factors[kQuadVectors];
    if (per_element_) {
      MIXPREC_UNROLL
      for (int v = 0; v < kQuadVectors; ++v) factors[v] = load<F32>(values_ + i + v * kLanes);
    } else {
      MIXPREC_UNROLL
      for (F32& factor : factors) factor = splat<F32>(values_[uint64_t(i) / kQuadElements]);
    }
    MIXPREC_UNROLL
    for (int v = 0; v < kQuadVectors; ++v)
      values[v] = apply(load_values<kSource>(from + v * kLanes * size_of(kSource)), factors[v]);
  }

 private:
  bool per_element_;
  alignas(64) float values_[kRun + kQuadElements];
};

// Calls body(position, count) for each run of a panel.
template <class Body>
MIXPREC_INLINE void for_each_run(const BlockGrid& grid, const Panel& panel, Body body) {
  for (int64_t row = 0, runs = 0; row < panel.rows; ++row)
    for (int64_t column = 0; column < panel.columns; column += kRun) {
      poll_interrupt_in_round(runs++);  // One block can be as large as the array.
      body(panel.position + row * grid.columns + column, min<int64_t>(kRun, panel.columns - column));
    }
}

}  // namespace mixprec::cpu::MIXPREC_ISA
